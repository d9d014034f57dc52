#pragma once

// A slot file is replaced in one step, and checked before it is used.
//
// Its three parts are the llama state with the prompt, the checkpoints and the draft. A seal at the end of the prompt's
// words holds where each part ends, and its XXH3. It stands in front, so a file that has lost its tail still has it.

#include "llama.h"

#include <array>
#include <string>
#include <vector>

struct server_slot_seal {
    enum part { STATE, CHECKPOINTS, DRAFT, N_PARTS };

    std::array<char, 8>           tag    = { 's', 'l', 'o', 't', 's', 'u', 'm', '1' };
    std::array<uint64_t, N_PARTS> ends   = {};
    std::array<uint64_t, N_PARTS> hashes = {};  // without the seal itself
};

class server_slot_writer {
  public:
    // where the parts are to be written; whatever a killed run has left there is overwritten
    const std::string partial;

    // makes room for the seal in `packed`
    server_slot_writer(const std::string & path, std::vector<char> & packed);
    ~server_slot_writer();

    // Seals parts of these sizes and puts the file in place. Returns the reason if that fails, with the old file whole.
    std::string finish(const std::array<size_t, server_slot_seal::N_PARTS> & sizes);

  private:
    const std::string path;
    const size_t      n_packed;
};

class server_slot_reader {
  public:
    // Throws if the state is damaged. A file without a seal passes.
    void check(const std::string & path);

    void strip_seal(std::vector<llama_token> & packed) const;

    // Where a later part starts: `unsealed` if the file has no seal, and past the end if that part is damaged.
    size_t start_of(server_slot_seal::part part, size_t unsealed) const;

  private:
    bool is_sealed = false;

    std::array<size_t, server_slot_seal::N_PARTS> starts = {};
};

// Throws if a restored sequence lacks some of the positions of its prompt.
void server_slot_check_length(llama_context * ctx, llama_seq_id seq_id, size_t n_tokens);
