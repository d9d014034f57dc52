#pragma once

// Tree speculation: the engine behind the server, the example and the C interface.
// It is a common_tree_round over the sources that the settings ask for, with synthetic acceptance around it if they do.

#include "round.h"
#include "synth.h"

class common_tree_engine : public common_tree_round {
  public:
    // The settings have their plan. ctx_dft runs its drafter, and may be null.
    common_tree_engine(const common_params_speculative & params, llama_context * ctx_tgt, llama_context * ctx_dft);

    // As in common_tree_round. Synthetic acceptance replaces the sampled tokens.

    // A request that names a seed repeats. One that does not gets noise, if its sampler chain is given.
    void begin(llama_seq_id seq_id, uint32_t seed, llama_sampler * chain = nullptr);

    bool round(const std::vector<common_tree_request> & requests,
               const sample_fn &                        sample,
               const emit_fn &                          emit,
               const wait_fn &                          wait = nullptr);

    bool verify(const std::vector<common_tree_request> & requests) { return round(requests, nullptr, nullptr); }

    void finish(const sample_fn & sample, const emit_fn & emit);

    int32_t step(size_t i, llama_token & token);

  private:
    explicit common_tree_engine(const common_tree_env & env);

    sample_fn steered(const sample_fn & sample);

    std::optional<common_tree_synth_sampler> synth;
};
