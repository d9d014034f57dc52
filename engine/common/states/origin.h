#pragma once

// All that has made a state, besides its tokens. A state of another origin would load, and give wrong text.

#include "common.h"

#include <map>
#include <optional>

using common_adapter_list = std::vector<common_adapter_lora_info>;

struct common_state_origin {
    std::map<std::string, std::string> fields;

    // a line for each field
    std::string text() const;

    static common_state_origin parse(std::string_view text);

    // Why a state of this origin cannot go into a context of that one, as "saved with ..."; empty if it can.
    // Fields that either lacks do not count.
    std::string conflict(const common_state_origin & here) const;
};

// Names the states of one context. Make it right after the load, before a file can be replaced.
class common_state_namer {
  public:
    // Reads the header of each file and samples of each tensor. Throws if one cannot be read.
    common_state_namer(const common_params & params, const llama_context * ctx);

    // `adapters` are those of the params, at any scales
    common_state_origin origin(const common_adapter_list & adapters, bool has_media = false) const;

    // `loaded` at the scales that the origin names, if those are all that it names
    std::optional<common_adapter_list> adapters_of(const common_state_origin & saved, common_adapter_list loaded) const;

  private:
    common_state_origin base;
    std::string         projector;

    std::map<std::string, std::string> adapter_hashes;  // by path
};
