#include "attn.h"

#include "ggml-cpp.h"
#include "ggml-tree.h"
#include "llama-batch.h"
#include "memory.h"
#include "llama-model.h"

#include <algorithm>

static constexpr int64_t N_SPAN = sizeof(ggml_attn_tree_span) / sizeof(int32_t);

bool llama_tree_attn_runs(const llama_model & model, const ggml_tensor * k, const ggml_tensor * v, int32_t il) {
    const llama_hparams & hparams = model.hparams;

    const bool is_transposed = v->nb[1] > v->nb[2];

    if (is_transposed || !ggml_are_same_shape(k, v) || hparams.attn_soft_cap || hparams.use_alibi ||
        k->type == GGML_TYPE_F8_E4M3 || v->type == GGML_TYPE_F8_E4M3) {
        return false;
    }

    const ggml_context_ptr ctx(ggml_init({ 6 * ggml_tensor_overhead(), nullptr, /*.no_alloc =*/true }));

    const auto tensor = [&](ggml_type type, int64_t ne0, int64_t ne1) {
        return ggml_new_tensor_2d(ctx.get(), type, ne0, ne1);
    };

    const ggml_tensor * op = ggml_attn_tree(ctx.get(), tensor(GGML_TYPE_F32, k->ne[0], hparams.n_head(il)),
                                            tensor(k->type, k->ne[0], k->ne[1]), tensor(v->type, v->ne[0], v->ne[1]),
                                            tensor(GGML_TYPE_I32, 256, 1), tensor(GGML_TYPE_I32, N_SPAN + 1, 1), 1.0f);

    return ggml_backend_dev_supports_op(model.dev_layer(il), op);
}

// the streams of a view of the cache, end to end
static ggml_tensor * all_cells(ggml_context * ctx, ggml_tensor * t) {
    const int64_t n_cells = (t->ne[3] - 1) * (t->nb[3] / t->nb[2]) + t->ne[2];

    return ggml_view_3d(ctx, t, t->ne[0], t->ne[1], n_cells, t->nb[1], t->nb[2], 0);
}

ggml_tensor * llama_tree_attn_build(const llm_graph_context & graph,
                                    llm_attn_mask &           attn_mask,
                                    ggml_tensor *             q,
                                    ggml_tensor *             k,
                                    ggml_tensor *             v,
                                    float                     scale,
                                    int32_t                   il) {
    ggml_context * ctx = graph.ctx0;

    if (!graph.ubatch.is_tree() || !graph.cparams.tree->fused || q->type != GGML_TYPE_F32 ||
        !ggml_is_contiguous_rows(q) || !llama_tree_attn_runs(graph.model, k, v, il)) {
        return nullptr;
    }

    // The mask is never filled, but its shape still says when the graph has to change.
    if (!attn_mask.tree_cells) {
        const int64_t n_trees = graph.ubatch.n_seqs_unq;

        attn_mask.tree       = graph.cparams.tree;
        attn_mask.tree_cells = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, attn_mask.raw->ne[0], n_trees);
        attn_mask.tree_spans = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, n_trees * N_SPAN + graph.n_tokens);

        ggml_set_input(ggml_set_name(attn_mask.tree_cells, "tree_attn_cells"));
        ggml_set_input(ggml_set_name(attn_mask.tree_spans, "tree_attn_spans"));
    }

    ggml_tensor * cur =
        ggml_attn_tree(ctx, q, all_cells(ctx, k), all_cells(ctx, v), attn_mask.tree_cells, attn_mask.tree_spans, scale);

    cur = ggml_reshape_2d(ctx, cur, cur->ne[0] * cur->ne[1], cur->ne[2]);
    ggml_build_forward_expand(graph.gf, cur);

    return cur;
}

void llama_tree_attn_set_input(const llama_kv_cache &            kv,
                               const llama_kv_cache::slot_info & sinfo,
                               const llm_attn_mask &             attn_mask,
                               const llama_ubatch &              ubatch) {
    if (!attn_mask.tree_cells) {
        return;
    }

    const auto & parent = ubatch.data->parent;

    auto *    span   = (ggml_attn_tree_span *) attn_mask.tree_spans->data - 1;
    int32_t * dst    = nullptr;
    int32_t   offset = 0;

    for (int32_t i = 0, tree = 0; i < (int32_t) ubatch.n_tokens; ++i) {
        if (parent[i] < 0) {
            const llama_seq_id           seq_id  = ubatch.seq_id[i][0];
            const std::vector<int32_t> & context = attn_mask.tree->context_cells(seq_id);

            offset  = (kv.get_stream(seq_id) - sinfo.s0) * kv.get_size();
            *++span = { i, 0, (int32_t) context.size() };

            dst = (int32_t *) attn_mask.tree_cells->data + tree++ * attn_mask.tree_cells->ne[0];
            dst = std::transform(context.begin(), context.end(), dst, [=](int32_t cell) { return offset + cell; });
        }
        *dst++ = offset + sinfo.idxs[i / sinfo.size()][i % sinfo.size()];
        span->n_nodes++;
    }
    std::copy(parent.begin(), parent.end(), (int32_t *) (span + 1));
}

bool llama_tree_attn_list_cells(const llama_kv_cache & kv, ggml_tensor * rows, const llama_ubatch & ubatch) {
    if (ubatch.is_tree() || rows->ne[1] != ubatch.n_seqs_unq) {
        return false;
    }

    for (int64_t s = 0; s < rows->ne[1]; ++s) {
        const llama_seq_id seq_id = ubatch.seq_id[s * (ubatch.n_tokens / rows->ne[1])][0];
        const auto &       cells  = kv.get_cells(seq_id).seq_pos_get(seq_id);

        int32_t * dst = (int32_t *) rows->data + s * rows->ne[0];

        std::fill(std::transform(cells.begin(), cells.end(), dst, [](const auto & c) { return c.second; }),
                  dst + rows->ne[0], -1);
    }
    return true;
}
