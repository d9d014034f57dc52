#include "mask.h"

#include "ggml-tree.h"
#include "llama-batch.h"

#include <algorithm>
#include <bitset>
#include <cmath>

// up to here, filling the whole mask costs less than the device's extra inputs and kernels
static constexpr int64_t N_KV_HOST_MAX = 2048;

void llama_tree_mask_build(const llm_graph_context & graph, llm_attn_mask & attn_mask) {
    ggml_context *      ctx  = graph.ctx0;
    const ggml_tensor * like = attn_mask.raw;

    const int64_t n_kv    = like->ne[0];
    const int64_t n_pairs = graph.n_tokens * like->ne[1];

    if (!graph.ubatch.is_tree() || n_kv <= N_KV_HOST_MAX || graph.hparams.use_alibi) {
        return;
    }

    const auto input = [&](ggml_type type, int64_t ne0, int64_t ne1, const char * name) {
        ggml_tensor * t = ggml_new_tensor_2d(ctx, type, ne0, ne1);
        ggml_set_input(t);
        return ggml_set_name(t, name);
    };

    attn_mask.tree_context = input(GGML_TYPE_F16, n_kv, graph.ubatch.n_seqs_unq, "tree_mask_context");
    attn_mask.tree_of      = input(GGML_TYPE_I32, graph.n_tokens, 1, "tree_mask_tree_of");
    attn_mask.tree_at      = input(GGML_TYPE_I64, n_pairs, 1, "tree_mask_at");
    attn_mask.tree_pairs   = input(GGML_TYPE_F32, 1, n_pairs, "tree_mask_pairs");

    ggml_tensor * cur = ggml_get_rows(ctx, attn_mask.tree_context, attn_mask.tree_of);

    cur =
        ggml_set_rows(ctx, ggml_reshape_2d(ctx, cur, 1, ggml_nelements(cur)), attn_mask.tree_pairs, attn_mask.tree_at);
    cur = ggml_reshape_4d(ctx, cur, n_kv, like->ne[1], 1, like->ne[3]);

    attn_mask.raw = like->type == GGML_TYPE_F32 ? cur : ggml_cast(ctx, cur, like->type);
}

// Calls f(index in the mask, visible) for every pair of nodes that share a slice of the mask.
template <typename F>
static void for_each_pair(const llama_kv_cache::slot_info & sinfo,
                          const llm_attn_mask &             attn_mask,
                          const llama_ubatch &              ubatch,
                          F                                 f) {
    const auto &  parent  = ubatch.data->parent;
    const int64_t n_kv    = attn_mask.raw->ne[0];
    const int64_t n_slice = attn_mask.raw->ne[1];

    // where the mask lists its cells, in order and padded with -1, a column is not a cell index
    std::vector<int64_t> column(ubatch.n_tokens);
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        const uint32_t cell = sinfo.idxs[i / sinfo.size()][i % sinfo.size()];

        column[i] = cell;
        if (attn_mask.rows) {
            const auto * cells = (const uint32_t *) attn_mask.rows->data + i / n_slice * n_kv;

            column[i] = std::lower_bound(cells, cells + n_kv, cell) - cells;
        }
    }

    std::vector<std::bitset<GGML_TREE_MAX_NODES>> visible(ubatch.n_tokens);

    for (int64_t i = 0, root = 0; i < ubatch.n_tokens; ++i) {
        if (parent[i] < 0) {
            root = i;
        } else {
            visible[i] = visible[root + parent[i]];
        }
        visible[i].set(i - root);

        for (int64_t j = i - i % n_slice; j < i - i % n_slice + n_slice; ++j) {
            f(i * n_kv + column[j], j >= root && j <= i && visible[i][j - root]);
        }
    }
}

static void set_context_rows(const llama_kv_cache & kv, const llm_attn_mask & attn_mask, const llama_ubatch & ubatch) {
    const int64_t     n_kv   = attn_mask.raw->ne[0];
    const ggml_fp16_t hidden = ggml_fp32_to_fp16(-INFINITY);

    int32_t tree = -1;
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        if (ubatch.data->parent[i] < 0) {
            const llama_seq_id     seq_id = ubatch.seq_id[i][0];
            const llama_kv_cells & cells  = kv.get_cells(seq_id);

            const int32_t * rows =
                attn_mask.rows ? (const int32_t *) attn_mask.rows->data + i / attn_mask.raw->ne[1] * n_kv : nullptr;
            ggml_fp16_t * dst = (ggml_fp16_t *) attn_mask.tree_context->data + ++tree * n_kv;

            // a sequence that is alone in its cache spares the host a walk over 32 bytes a cell
            const bool alone = cells.seq_n_cells(seq_id) == cells.get_used();

            for (int64_t c = 0; c < n_kv; ++c) {
                const int32_t cell = rows ? rows[c] : c;

                dst[c] = cell >= 0 && (alone ? !cells.is_empty(cell) : cells.seq_has(cell, seq_id)) ? 0 : hidden;
            }
        }
        ((int32_t *) attn_mask.tree_of->data)[i] = tree;
    }
}

void llama_tree_mask_set_input(const llama_kv_cache &            kv,
                               const llama_kv_cache::slot_info & sinfo,
                               const llm_attn_mask &             attn_mask,
                               const llama_ubatch &              ubatch) {
    ggml_tensor * dst = attn_mask.raw;

    llm_attn_mask on_host = attn_mask;
    on_host.raw           = attn_mask.tree_context ? nullptr : dst;

    kv.set_input_attn_mask(on_host, &ubatch, /*causal_attn =*/true);

    if (!dst || !dst->buffer) {
        return;
    }

    if (attn_mask.tree_context) {
        auto * at    = (int64_t *) attn_mask.tree_at->data;
        auto * pairs = (float *) attn_mask.tree_pairs->data;

        set_context_rows(kv, attn_mask, ubatch);
        for_each_pair(sinfo, attn_mask, ubatch, [&](int64_t index, bool visible) {
            *at++    = index;
            *pairs++ = visible ? 0.0f : -INFINITY;
        });
        return;
    }

    const ggml_fp16_t hidden = ggml_fp32_to_fp16(-INFINITY);

    for_each_pair(sinfo, attn_mask, ubatch, [&](int64_t index, bool visible) {
        if (!visible && dst->type == GGML_TYPE_F16) {
            ((ggml_fp16_t *) dst->data)[index] = hidden;
        } else if (!visible) {
            ((float *) dst->data)[index] = -INFINITY;
        }
    });
}
