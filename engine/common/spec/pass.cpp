#include "pass.h"

#include "llama-tree.h"

void common_tree_pass::clear() {
    batch.clear();
    parents.clear();
}

int32_t common_tree_pass::run(uint32_t n_kv_step, int32_t n_top, bool allows_gaps) {
    llama_batch_ext * ext = batch.get();

    for (size_t i = 0; i < parents.size(); ++i) {
        llama_batch_ext_set_parent(ext, i, parents[i]);
    }
    if (n_kv_step > 0) {
        llama_batch_ext_keep_graph(ext, n_kv_step);
    }
    if (allows_gaps) {
        llama_batch_ext_allow_gaps(ext);
    }
    llama_batch_ext_set_top_logits(ext, n_top);
    llama_batch_ext_cut_vocab(ext, n_vocab);

    const int32_t status = llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, ext);
    if (status == 0 || status == 1 || status == -1) {
        return status;
    }

    // earlier ubatches have gone through
    for (int32_t i = 0; i < batch.size(); ++i) {
        const auto & entry = batch.tokens[i];
        if (i == 0 || entry.seq_id != batch.tokens[i - 1].seq_id) {
            llama_memory_seq_rm(llama_get_memory(ctx), entry.seq_id, entry.pos[0], -1);
        }
    }

    // the context's own compute buffers are reserved from the start
    return status == -2 && n_kv_step > 0 ? run(0, n_top, allows_gaps) : status;
}
