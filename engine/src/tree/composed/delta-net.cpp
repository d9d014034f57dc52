#include "delta-net.h"

#include "llama-batch.h"
#include "llama-context.h"
#include "llama-graph.h"
#include "models/models.h"

#include <algorithm>
#include <cmath>
#include <cstring>

// A decay is 0 long before this. Larger terms would only cost precision in the differences of their sums.
static constexpr float G_MIN = -50.0f;

namespace {

ggml_tensor * new_input(ggml_context * ctx, ggml_type type, int64_t ne0, int64_t ne1 = 1, int64_t ne3 = 1) {
    ggml_tensor * t = ggml_new_tensor_4d(ctx, type, ne0, ne1, 1, ne3);
    ggml_set_input(t);
    return t;
}

template <typename T> void upload(ggml_tensor * t, const std::vector<T> & values) {
    ggml_backend_tensor_set(t, values.data(), 0, ggml_nbytes(t));
}

// The steps that the tree and the commit share. Tensors that are split by head are [S, n_nodes, n_heads, n_trees].
struct composer {
    ggml_context *              ctx;
    const ggml_gdn_tree_layer & layer;

    const int64_t K   = layer.conv_w->ne[0];
    const int64_t C   = layer.conv_w->ne[1];
    const int64_t H_k = layer.n_head_k;
    const int64_t H_v = layer.a->ne[0];
    const int64_t S   = C / (2 * H_k + H_v);

    const ggml_gdn_tree_layout layout = ggml_gdn_tree_get_layout(S, H_k, H_v);

    ggml_tensor * transposed(ggml_tensor * t) const { return ggml_cont(ctx, ggml_transpose(ctx, t)); }

    ggml_tensor * swap_nodes_and_heads(ggml_tensor * t) const {
        return ggml_cont(ctx, ggml_permute(ctx, t, 0, 2, 1, 3));
    }

    ggml_tensor * product(ggml_tensor * a, ggml_tensor * b) const {
        ggml_tensor * result = ggml_mul_mat(ctx, a, b);
        ggml_prec_set_acc(result, GGML_PREC_F32);
        return result;
    }

    // Per row of mask, the sum of the values that it marks. A matmul may round its inputs to F16.
    //   values [n, 1, H_v, n_trees], mask [n, n_rows, 1, n_trees] -> [1, n_rows, H_v, n_trees]
    ggml_tensor * masked_sums(ggml_tensor * values, ggml_tensor * mask) const {
        ggml_tensor * all = ggml_repeat_4d(ctx, values, mask->ne[0], mask->ne[1], H_v, mask->ne[3]);
        return ggml_sum_rows(ctx, ggml_mul(ctx, all, mask));
    }

    // n_heads heads of `size` values, from value `first` on of each row of t, a matrix with a row per node
    ggml_tensor * heads(ggml_tensor * t, int64_t first, int64_t size, int64_t n_heads, int64_t n_trees) const {
        const int64_t n_nodes = t->ne[1] / n_trees;

        return swap_nodes_and_heads(ggml_view_4d(ctx, t, size, n_heads, n_nodes, n_trees, size * sizeof(float),
                                                 t->nb[1], n_nodes * t->nb[1], first * sizeof(float)));
    }

    // the inverse of heads()
    ggml_tensor * rows(ggml_tensor * t) const {
        return ggml_reshape_2d(ctx, swap_nodes_and_heads(t), t->ne[0] * t->ne[2], t->ne[1] * t->ne[3]);
    }

    // gives each value head its key head's q or k
    ggml_tensor * per_value_head(ggml_tensor * t) const {
        const int64_t n_nodes = t->ne[1];
        const int64_t n_trees = t->ne[3];

        if (!layer.interleaved) {
            return ggml_repeat_4d(ctx, t, S, n_nodes, H_v, n_trees);
        }
        t = ggml_reshape_4d(ctx, t, S * n_nodes, 1, H_k, n_trees);
        t = ggml_repeat_4d(ctx, t, S * n_nodes, H_v / H_k, H_k, n_trees);
        return ggml_reshape_4d(ctx, t, S, n_nodes, H_v, n_trees);
    }

    ggml_tensor * states(ggml_tensor * state_rows) const {
        return ggml_reshape_4d(ctx, ggml_get_rows(ctx, layer.state, state_rows), S, S, H_v, state_rows->ne[0]);
    }

    // the convolution's inputs in order of time: K - 1 columns of each state, then x
    ggml_tensor * conv_inputs(ggml_tensor * state_rows, ggml_tensor * keep, ggml_tensor * x) const {
        const int64_t n_trees = state_rows->ne[0];

        ggml_tensor * old =
            ggml_reshape_4d(ctx, ggml_get_rows(ctx, layer.conv_state, state_rows), K - 1, C, 1, n_trees);

        old = transposed(ggml_mul(ctx, old, keep));
        return ggml_concat(ctx, ggml_reshape_2d(ctx, old, C, (K - 1) * n_trees), x, 1);
    }

    ggml_tensor * all_records() const {
        return ggml_reshape_2d(ctx, layer.record, layout.size, ggml_nrows(layer.record));
    }
};

// The trees of a ubatch, each padded to the size P of the largest with copies of its root that see nothing else.
class llm_graph_input_forest : public llm_graph_input_i {
  public:
    llm_graph_input_forest(const llm_graph_context &   graph,
                           const ggml_gdn_tree_layer & layer,
                           llama_tree_spans_fn         spans) :
        P(largest_tree(graph.ubatch)),
        T(graph.ubatch.n_seqs_unq),
        K(layer.conv_w->ne[0]),
        spare_record(layer.record->ne[2] - 1),
        spans(std::move(spans)) {
        ggml_context * ctx = graph.ctx0;

        state_rows = new_input(ctx, GGML_TYPE_I32, T);
        keep       = new_input(ctx, GGML_TYPE_F32, 1, 1, T);
        taps       = new_input(ctx, GGML_TYPE_I32, K * P * T);
        records    = new_input(ctx, GGML_TYPE_I64, P * T);
        visible    = new_input(ctx, GGML_TYPE_F32, P, P, T);
        ancestors  = new_input(ctx, GGML_TYPE_F32, P, P, T);
        identity   = new_input(ctx, GGML_TYPE_F32, P, P);

        if (P * T != graph.n_tokens) {
            token_of = new_input(ctx, GGML_TYPE_I32, P * T);
            node_of  = new_input(ctx, GGML_TYPE_I32, graph.n_tokens);
        }
    }

    void set_input(const llama_ubatch * ubatch) override {
        const auto data = [](ggml_tensor * t) {
            GGML_ASSERT(ggml_backend_buffer_is_host(t->buffer));
            return memset(t->data, 0, ggml_nbytes(t));
        };

        auto * state_rows = (int32_t *) data(this->state_rows);
        auto * keep       = (float *) data(this->keep);
        auto * taps       = (int32_t *) data(this->taps);
        auto * records    = (int64_t *) data(this->records);
        auto * visible    = (float *) data(this->visible);
        auto * ancestors  = (float *) data(this->ancestors);
        auto * identity   = (float *) data(this->identity);

        const std::vector<ggml_gdn_tree_span> trees = spans(*ubatch);

        for (int64_t t = 0; t < T; ++t) {
            const ggml_gdn_tree_span & tree = trees[t];

            state_rows[t] = std::max(0, tree.row);
            keep[t]       = tree.row >= 0;

            for (int64_t i = 0; i < P; ++i) {
                const int64_t node   = t * P + i;
                const int32_t token  = tree.first + (i < tree.n_nodes ? i : 0);
                const int32_t parent = ubatch->data->parent[token];

                // a node's window is its parent's, moved on by one; before a root stand the columns of the state
                for (int64_t tap = 0; tap < K - 1; ++tap) {
                    taps[node * K + tap] = parent < 0 ? t * (K - 1) + tap : taps[(t * P + parent) * K + tap + 1];
                }
                taps[node * K + K - 1] = T * (K - 1) + token;

                if (parent >= 0) {
                    std::copy_n(visible + (t * P + parent) * P, P, visible + node * P);
                    std::copy_n(visible + (t * P + parent) * P, P, ancestors + node * P);
                }
                visible[node * P + i] = identity[i * P + i] = 1.0f;

                records[node] = i < tree.n_nodes ? tree.slot + i : spare_record;

                if (token_of) {
                    ((int32_t *) token_of->data)[node] = token;
                }
                if (node_of && i < tree.n_nodes) {
                    ((int32_t *) node_of->data)[token] = node;
                }
            }
        }
    }

    // the numbers of tokens and of sequences are compared already
    bool can_reuse(const llm_graph_params & params) override { return largest_tree(params.ubatch) == P; }

    const int64_t P;
    const int64_t T;

    ggml_tensor * state_rows;          // I32 [T]
    ggml_tensor * keep;                // [1, 1, 1, T], 0 for an empty state
    ggml_tensor * taps;                // I32 [K*P*T], each node's window in composer::conv_inputs()
    ggml_tensor * records;             // I64 [P*T]
    ggml_tensor * visible;             // [P, P, 1, T], row i marks node i and its ancestors
    ggml_tensor * ancestors;           // the same without node i
    ggml_tensor * identity;            // [P, P]
    ggml_tensor * token_of = nullptr;  // I32 [P*T]; both are null where no tree is padded
    ggml_tensor * node_of  = nullptr;  // I32 [n_tokens]

  private:
    static int64_t largest_tree(const llama_ubatch & ubatch) {
        int64_t largest = 0;
        int64_t size    = 0;
        for (const int32_t parent : ubatch.data->parent) {
            size    = parent < 0 ? 1 : size + 1;
            largest = std::max(largest, size);
        }
        return largest;
    }

    const int64_t K;
    const int64_t spare_record;

    const llama_tree_spans_fn spans;
};

// all layers share one
const llm_graph_input_forest & forest_of(const llm_graph_context &   graph,
                                         const ggml_gdn_tree_layer & layer,
                                         const llama_tree_spans_fn & spans) {
    for (const auto & input : graph.res->inputs) {
        if (const auto * forest = dynamic_cast<const llm_graph_input_forest *>(input.get())) {
            return *forest;
        }
    }
    return *(llm_graph_input_forest *) graph.res->add_input(
        std::make_unique<llm_graph_input_forest>(graph, layer, spans));
}

}  // namespace

// The formulas are those of the CPU op. With G the sum of g from the root down, D_i = exp(G_i), M_ij = exp(G_i - G_j).
ggml_tensor * llama_tree_compose_layer(const llm_graph_context &   graph,
                                       const llama_tree_spans_fn & spans,
                                       const ggml_gdn_tree_layer & layer,
                                       ggml_tensor *               x,
                                       ggml_tensor *               alpha,
                                       ggml_tensor *               beta) {
    ggml_context * ctx = graph.ctx0;

    const composer c   = { ctx, layer };
    const auto &   inp = forest_of(graph, layer, spans);
    const int64_t  P   = inp.P;
    const int64_t  T   = inp.T;

    const auto padded = [&](ggml_tensor * t) {
        return inp.token_of ? ggml_get_rows(ctx, t, inp.token_of) : ggml_is_contiguous(t) ? t : ggml_cont(ctx, t);
    };

    ggml_tensor * windows = ggml_get_rows(ctx, c.conv_inputs(inp.state_rows, inp.keep, x), inp.taps);
    ggml_tensor * qkv = ggml_ssm_conv(ctx, c.transposed(ggml_reshape_3d(ctx, windows, c.C, c.K, P * T)), layer.conv_w);

    qkv = ggml_reshape_2d(ctx, ggml_silu(ctx, qkv), c.C, P * T);

    ggml_tensor * keys = build_gdn_l2_norm(ctx, c.heads(qkv, c.H_k * c.S, c.S, c.H_k, T), layer.eps);

    ggml_tensor * q = c.per_value_head(build_gdn_l2_norm(ctx, c.heads(qkv, 0, c.S, c.H_k, T), layer.eps));
    ggml_tensor * k = c.per_value_head(keys);
    ggml_tensor * v = c.heads(qkv, 2 * c.H_k * c.S, c.S, c.H_v, T);
    ggml_tensor * b = c.heads(ggml_sigmoid(ctx, padded(beta)), 0, 1, c.H_v, T);
    ggml_tensor * g = ggml_mul(ctx, ggml_softplus(ctx, ggml_add(ctx, padded(alpha), layer.dt_bias)), layer.a);

    g = ggml_clamp(ctx, g, G_MIN, 0.0f);

    ggml_tensor * G = c.masked_sums(ggml_reshape_4d(ctx, c.heads(g, 0, 1, c.H_v, T), P, 1, c.H_v, T), inp.visible);
    ggml_tensor * D = ggml_mul(ctx, ggml_exp(ctx, G), inp.keep);
    ggml_tensor * M = ggml_sub(ctx, ggml_repeat_4d(ctx, G, P, P, c.H_v, T), ggml_reshape_4d(ctx, G, P, 1, c.H_v, T));

    // between branches the difference can be large and positive, so it is masked before the exp too
    M = ggml_mul(ctx, ggml_exp(ctx, ggml_mul(ctx, M, inp.visible)), inp.visible);

    ggml_tensor * s0 = c.states(inp.state_rows);

    // a parent comes before its children, so the system for u is lower triangular
    ggml_tensor * lhs = ggml_mul(ctx, ggml_mul(ctx, ggml_mul(ctx, c.product(k, k), M), b), inp.ancestors);
    ggml_tensor * rhs = ggml_mul(ctx, ggml_sub(ctx, v, ggml_mul(ctx, c.product(s0, k), D)), b);
    ggml_tensor * u   = ggml_solve_tri(ctx, ggml_add(ctx, lhs, inp.identity), rhs, true, true, false);

    ggml_tensor * record = padded(x);
    for (ggml_tensor * part : { c.rows(keys), c.rows(u), g }) {
        record = ggml_concat(ctx, record, part, 0);
    }
    if (record->ne[0] < c.layout.size) {
        record = ggml_pad(ctx, record, c.layout.size - record->ne[0], 0, 0, 0);
    }
    ggml_build_forward_expand(graph.gf, ggml_set_rows(ctx, c.all_records(), record, inp.records));

    ggml_tensor * out = ggml_add(ctx, ggml_mul(ctx, c.product(s0, q), D),
                                 c.product(c.transposed(u), ggml_mul(ctx, c.product(k, q), M)));

    out = c.rows(ggml_scale(ctx, out, 1.0f / sqrtf(c.S)));
    out = inp.node_of ? ggml_get_rows(ctx, out, inp.node_of) : out;

    return ggml_reshape_3d(ctx, out, c.S, c.H_v, graph.n_tokens);
}

llama_tree_composed_commit::llama_tree_composed_commit(llama_context &                          lctx,
                                                       const std::vector<ggml_gdn_tree_layer> & layers) {
    const size_t n_tensors = 96 * (layers.size() + 1);
    const size_t size      = n_tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(n_tensors, false);

    ctx.reset(ggml_init({ size, nullptr, /*.no_alloc =*/true }));
    gf = ggml_new_graph_custom(ctx.get(), n_tensors, false);

    row_src = new_input(ctx.get(), GGML_TYPE_I32, 1);
    row_dst = new_input(ctx.get(), GGML_TYPE_I64, 1);
    keep    = new_input(ctx.get(), GGML_TYPE_F32, 1);
    records = new_input(ctx.get(), GGML_TYPE_I32, N_STEP);
    on_path = new_input(ctx.get(), GGML_TYPE_F32, N_STEP);
    below   = new_input(ctx.get(), GGML_TYPE_F32, N_STEP, N_STEP);
    columns = new_input(ctx.get(), GGML_TYPE_I32, layers[0].conv_w->ne[0] - 1);

    for (const ggml_gdn_tree_layer & layer : layers) {
        build(layer);
    }

    std::vector<ggml_backend_t> backends;
    for (int i = 0; i < ggml_backend_sched_get_n_backends(lctx.get_sched()); ++i) {
        backends.push_back(ggml_backend_sched_get_backend(lctx.get_sched(), i));
    }
    sched.reset(ggml_backend_sched_new(backends.data(), nullptr, backends.size(), n_tensors, /*parallel =*/false,
                                       /*op_offload =*/false));
}

// S = exp(sum of all g)*S0 + sum over the nodes i of exp(sum of g below i)*k_i*u_i^T
void llama_tree_composed_commit::build(const ggml_gdn_tree_layer & layer) {
    ggml_context * ctx = this->ctx.get();

    const composer c = { ctx, layer };

    ggml_tensor * path = ggml_get_rows(ctx, c.all_records(), records);

    ggml_tensor * k = c.per_value_head(c.heads(path, c.layout.k, c.S, c.H_k, 1));
    ggml_tensor * u = c.heads(path, c.layout.u, c.S, c.H_v, 1);
    ggml_tensor * g = ggml_reshape_3d(ctx, c.heads(path, c.layout.decay, 1, c.H_v, 1), N_STEP, 1, c.H_v);

    u = ggml_mul(ctx, c.transposed(ggml_mul(ctx, u, ggml_exp(ctx, c.masked_sums(g, below)))), on_path);

    ggml_tensor * decay = ggml_mul(ctx, ggml_exp(ctx, c.masked_sums(g, on_path)), keep);
    ggml_tensor * state = ggml_add(ctx, ggml_mul(ctx, c.states(row_src), decay), c.product(c.transposed(k), u));

    ggml_tensor * x      = ggml_cont(ctx, ggml_view_2d(ctx, path, c.C, N_STEP, path->nb[1], 0));
    ggml_tensor * window = c.transposed(ggml_get_rows(ctx, c.conv_inputs(row_src, keep, x), columns));

    for (const auto & [dst, src] : { std::pair(layer.state, state), std::pair(layer.conv_state, window) }) {
        ggml_build_forward_expand(gf, ggml_set_rows(ctx, dst, ggml_reshape_1d(ctx, src, dst->ne[0]), row_dst));
    }
}

ggml_status llama_tree_composed_commit::run(ggml_gdn_tree_path header, const std::vector<int32_t> & path) {
    // not before the first use: a context that only measures its memory has no buffers
    if (!allocated && !(allocated = ggml_backend_sched_alloc_graph(sched.get(), gf))) {
        return GGML_STATUS_ALLOC_FAILED;
    }

    ggml_status status = GGML_STATUS_SUCCESS;
    for (size_t done = 0; done < path.size() && status == GGML_STATUS_SUCCESS; done += N_STEP) {
        header.n_nodes = std::min<size_t>(N_STEP, path.size() - done);
        status         = step(header, path.data() + done);
        header.row_src = header.row_dst;
    }
    return status;
}

ggml_status llama_tree_composed_commit::step(const ggml_gdn_tree_path & header, const int32_t * nodes) {
    std::vector<int32_t> record_of(N_STEP);
    std::vector<float>   is_on_path(N_STEP);
    std::vector<float>   is_below(N_STEP * N_STEP);
    std::vector<int32_t> window(columns->ne[0]);

    for (int32_t i = 0; i < N_STEP; ++i) {
        record_of[i]  = header.slot + nodes[std::min(i, header.n_nodes - 1)];
        is_on_path[i] = i < header.n_nodes;
        for (int32_t j = i + 1; j < header.n_nodes; ++j) {
            is_below[i * N_STEP + j] = 1.0f;
        }
    }
    for (size_t col = 0; col < window.size(); ++col) {
        window[col] = header.n_nodes + col;
    }

    ggml_backend_sched_synchronize(sched.get());  // the last step may still read the inputs

    upload<int32_t>(row_src, { std::max(0, header.row_src) });
    upload<int64_t>(row_dst, { header.row_dst });
    upload<float>(keep, { header.row_src >= 0 ? 1.0f : 0.0f });
    upload(records, record_of);
    upload(on_path, is_on_path);
    upload(below, is_below);
    upload(columns, window);

    return ggml_backend_sched_graph_compute_async(sched.get(), gf);
}
