#pragma once

// Tells drafts from models, and pairs them, by the files' headers. Reads each header once.

#include <filesystem>
#include <map>
#include <string>

class common_draft_finder {
  public:
    // whether the file can run only beside a target
    bool is_draft(const std::filesystem::path & file);

    // Whether the file is a draft, or no model at all: an adapter, or one that is cut short. Logs the latter kinds.
    bool is_no_model(const std::filesystem::path & file);

    // The best draft in the model's folder that suits it: DFlash before others, then by name. Empty for none.
    // `named` is one that its name marks as this model's, or empty; only its header can rule it out.
    std::string draft_of(const std::filesystem::path & model, const std::filesystem::path & named);

  private:
    // a size that the header leaves out is 0
    struct facts {
        std::string defect;  // why it cannot be loaded as a model or a draft

        bool    is_draft  = false;
        bool    is_dflash = false;
        int64_t n_embd    = 0;  // a draft's are those of its target
        int64_t n_vocab   = 0;
        int64_t n_layer   = 0;  // for a draft, the highest layer that it reads
    };

    const facts & facts_of(const std::filesystem::path & file);

    std::map<std::filesystem::path, facts> known;
};
