#pragma once

// The prefixes of prompts on disk. A file is named by a hash of the origin and of all tokens up to its end, so each is written
// once, serves every prompt that starts so, and needs no index that two processes would have to share.
//
//   END-HASH.cells   the cells of the 256 tokens before END
//   END-HASH.state   the cells since the last multiple of 256, the rest of the target's state at END, and the sources'

#include "folder.h"
#include "origin.h"

#include <list>

using common_checkpoint_ptr = std::shared_ptr<const common_prompt_checkpoint>;

// the names of one text's files, up to its first image or sound
class common_prefix_names {
  public:
    static constexpr int32_t N_BLOCK = 256;

    const llama_tokens tokens;

    common_prefix_names(const common_state_origin & origin, const llama_context * ctx, const llama_tokens & tokens);

    std::string cells(int32_t end) const;
    std::string state(int32_t end) const;

  private:
    using digest = std::array<uint8_t, 32>;

    digest next(int32_t first, int32_t end) const;

    std::vector<digest> chain;  // up to each multiple of N_BLOCK
};

class common_prefix_disk {
  public:
    struct match {
        int32_t n_shared  = 0;  // in whole blocks
        int32_t n_tokens  = 0;  // that can be restored
        bool    has_state = false;
    };

    // Throws if the folder cannot be used, or the context's memory cannot be saved in parts.
    common_prefix_disk(const std::string & path, size_t n_bytes_max, llama_context * ctx);

    // the longest prefix of at most n_max tokens
    match find(const common_prefix_names & text, int32_t n_max);

    // The sequence has the cells of the text's first n_held tokens. Returns null, with the sequence in no valid state, if a file
    // has gone bad or there is no room. The result's data_spec is for the sources; it has no data without a state.
    common_checkpoint_ptr restore(const common_prefix_names & text,
                                  const match &               found,
                                  llama_seq_id                seq_id,
                                  int32_t                     n_held);

    // Writes what is missing of the checkpoints, and of the sequence's cells up to them.
    void keep(const common_prefix_names &              text,
              llama_seq_id                             seq_id,
              const std::list<common_checkpoint_ptr> & checkpoints);

    // those states are the first to go
    void give_up(const common_prefix_names & text, const std::vector<int64_t> & ends);

  private:
    llama_context * ctx;

    const bool   needs_state;  // or else the cells are all
    const size_t cell_size;

    common_state_folder folder;
};
