#pragma once

// A slot file is replaced in one step, and checked before it is used.
//
// Its three parts are the llama state with the prompt, the checkpoints and the draft. The prompt's words end in the state's
// origin as text, that text's size in 32 bits, and a seal, which holds where each part ends and its XXH3. All that stands in
// front, so a file that has lost its tail still has it. Files with the tag "slotsum1" have no origin, and older ones no seal.

#include "server-slot-sched.h"
#include "states/origin.h"

#include <array>

struct server_slot_seal {
    enum part { STATE, CHECKPOINTS, DRAFT, N_PARTS };

    std::array<char, 8>           tag    = { 's', 'l', 'o', 't', 's', 'u', 'm', '2' };
    std::array<uint64_t, N_PARTS> ends   = {};
    std::array<uint64_t, N_PARTS> hashes = {};  // without the seal itself
};

class server_slot_writer {
  public:
    // where the parts are to be written, which no other writer shares
    const std::string partial;

    // adds the origin to `packed`, and room for the seal
    server_slot_writer(const std::string &        path,
                       std::vector<char> &        packed,
                       const server_prompt &      prompt,
                       const common_state_namer & namer,
                       const common_params &      params);
    ~server_slot_writer();

    // Seals parts of these sizes and puts the file in place. Returns the reason if that fails, with the old file whole.
    std::string finish(const std::array<size_t, server_slot_seal::N_PARTS> & sizes);

  private:
    const std::string path;

    size_t n_packed;  // up to the seal
};

// Its calls come in this order. Those that return nothing throw, with the cause.
class server_slot_reader {
  public:
    // that the file is there, that its state is whole, and that this server could have made it
    void check(const std::string & path, const common_state_namer & namer, const common_params & params);

    // leaves the prompt's own words
    void strip_seal(std::vector<llama_token> & packed) const;

    // once the state and its tokens are in the slot; gives the prompt its adapters
    void check_state(llama_context *       ctx,
                     llama_seq_id          seq_id,
                     server_prompt &       prompt,
                     const common_params & params) const;

    // Where a later part starts: `unsealed` if the file has no seal, and past the end if that part is damaged.
    size_t start_of(server_slot_seal::part part, size_t unsealed) const;

    // Drops the checkpoints that cannot be trusted.
    void sift(llama_context * ctx, server_prompt & prompt) const;

  private:
    std::string path;

    std::optional<server_slot_seal> seal;
    size_t                          n_added  = 0;  // bytes, to the prompt's words
    bool                            is_named = false;

    common_adapter_list adapters;

    std::array<size_t, server_slot_seal::N_PARTS> starts = {};
};
