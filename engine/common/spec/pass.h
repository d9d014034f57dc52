#pragma once

// One batch for a target or a draft, with the settings of llama-tree.h.

#include "common.h"

struct common_tree_pass {
    llama_context * const ctx;

    common_batch         batch;
    std::vector<int32_t> parents;      // one per entry, or none for an ordinary batch
    int32_t              n_vocab = 0;  // see llama_batch_ext_cut_vocab()

    explicit common_tree_pass(llama_context * ctx) : ctx(ctx), batch(ctx) {}

    void clear();

    // Returns the status of llama_process(); after a failure the cache holds nothing of the batch.
    // n_kv_step > 0 keeps the graph, if there is memory for that. n_top > 0 reduces the logits on the device.
    int32_t run(uint32_t n_kv_step, int32_t n_top, bool allows_gaps);
};
