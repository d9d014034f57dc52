#pragma once

// Speculation's part in the memory fit.

#include "common.h"

// A draft may borrow from its target, and adds to the target's context. So it is measured beside an unallocated target.
class common_tree_fit {
  public:
    // Throws std::runtime_error if the target cannot be measured.
    common_tree_fit(const common_params &        params,
                    llama_model_params           mparams_tgt,
                    const llama_context_params & cparams_tgt,
                    const llama_model_params &   mparams_dft);

    // to load the draft with
    const llama_model_params * model_params() const { return &mparams_dft; }

    // adjusts the parameters of the loaded draft's context
    void prepare(const llama_model * model_dft, llama_context_params & cparams_dft);

    // All that is not the draft with its context, for each of the target's devices. The trees' record lies with the
    // layers, in proportion to these sizes of their caches, and the rest with the output.
    std::vector<size_t> n_bytes_beside(const std::vector<size_t> & n_bytes_cache) const;

  private:
    const common_params & params;

    llama_model_ptr   model;
    llama_context_ptr ctx;

    llama_model_params                   mparams_dft;
    std::vector<llama_model_kv_override> overrides;

    size_t n_bytes = 0;
};
