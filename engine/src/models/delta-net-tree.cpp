#include "tree/memory.h"
#include "tree/record.h"
#include "models.h"

// a tensor whose leading dimensions hold n values per token, as [n, n_tokens]; copies only if those have gaps
static ggml_tensor * per_token_rows(ggml_context * ctx, ggml_tensor * t, int64_t n) {
    const int64_t n_tokens = ggml_nelements(t) / n;

    int dim = 0;
    for (int64_t n_dense = 1; n_dense < n; n_dense *= t->ne[dim++]) {
        if (t->nb[dim] != n_dense * sizeof(float)) {
            return ggml_cont_2d(ctx, t, n, n_tokens);
        }
    }
    return ggml_is_contiguous(t) ? ggml_reshape_2d(ctx, t, n, n_tokens) :
                                   ggml_view_2d(ctx, t, n, n_tokens, t->nb[dim], 0);
}

ggml_tensor * llm_build_delta_net_base::build_tree_layer(llm_graph_input_rs * inp,
                                                         ggml_tensor *        qkv,
                                                         ggml_tensor *        z,
                                                         ggml_tensor *        alpha,
                                                         ggml_tensor *        beta,
                                                         int                  il) {
    const llama_layer & weights = model.layers[il];

    const int64_t S   = hparams.ssm_d_state;
    const int64_t H_v = hparams.ssm_dt_rank;

    // the projections share their input: side by side, a backend can run them as one
    for (ggml_tensor * t : { qkv, z, beta, alpha }) {
        ggml_build_forward_expand(gf, t);
    }

    ggml_tensor * cur = cparams.tree->get_record()->build_layer(
        *this, inp->topology, il, per_token_rows(ctx0, qkv, weights.ssm_conv1d->ne[1]),
        per_token_rows(ctx0, alpha, H_v), per_token_rows(ctx0, beta, H_v));
    cb(cur, "attn_output", il);

    z = per_token_rows(ctx0, z, S * H_v);
    z = ggml_view_3d(ctx0, z, S, H_v, n_tokens, S * sizeof(float), z->nb[1], 0);

    cur = ggml_mul(ctx0, build_norm(cur, weights.ssm_norm, nullptr, LLM_NORM_RMS, il), ggml_silu(ctx0, z));
    cur = build_lora_mm(weights.ssm_out, ggml_reshape_2d(ctx0, cur, S * H_v, n_tokens), weights.ssm_out_s);
    cb(cur, "linear_attn_out", il);

    return cur;
}
