// The reference for the ops of ggml-tree.h, where the shapes are documented.

#include "ops.h"

#include "ggml-cpu-impl.h"
#include "ggml-impl.h"
#include "ggml-tree.h"
#include "vec.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

static ggml_gdn_tree_params get_params(const ggml_tensor * dst) {
    ggml_gdn_tree_params p;
    memcpy(&p, dst->op_params, sizeof(p));
    return p;
}

static float * row_of(const ggml_tensor * t, int64_t i1, int64_t i2 = 0) {
    return (float *) ((char *) t->data + i1 * t->nb[1] + i2 * t->nb[2]);
}

static int key_head(const ggml_gdn_tree_params & p, int h) {
    return p.interleaved ? h / (p.H_v / p.H_k) : h % p.H_k;
}

static float dot(int n, const float * a, const float * b) {
    float sum;
    ggml_vec_dot_f32(n, &sum, 0, a, 0, b, 0, 1);
    return sum;
}

#if defined(GGML_SIMD) && !defined(__ARM_FEATURE_SVE) && !defined(__riscv_v_intrinsic)
#    define GGML_TREE_FIXED_VECTORS
#endif

// A column times k, and times q. On vectors this short, a call of ggml_vec_dot_f32 is mostly its overhead.
static std::pair<float, float> dots(int n, const float * column, const float * k, const float * q) {
#ifdef GGML_TREE_FIXED_VECTORS
    if (n % GGML_F32_STEP == 0) {
        GGML_F32_VEC with_k[GGML_F32_ARR] = { GGML_F32_VEC_ZERO };
        GGML_F32_VEC with_q[GGML_F32_ARR] = { GGML_F32_VEC_ZERO };

        for (int i = 0; i < n; i += GGML_F32_STEP) {
            for (int j = 0; j < GGML_F32_ARR; ++j) {
                const GGML_F32_VEC x = GGML_F32_VEC_LOAD(column + i + j * GGML_F32_EPR);

                with_k[j] = GGML_F32_VEC_FMA(with_k[j], GGML_F32_VEC_LOAD(k + i + j * GGML_F32_EPR), x);
                with_q[j] = GGML_F32_VEC_FMA(with_q[j], GGML_F32_VEC_LOAD(q + i + j * GGML_F32_EPR), x);
            }
        }

        std::pair<float, float> sums;
        GGML_F32_VEC_REDUCE(sums.first, with_k);
        GGML_F32_VEC_REDUCE(sums.second, with_q);
        return sums;
    }
#endif
    return { dot(n, k, column), dot(n, q, column) };
}

// Of a state, that go through a tree together: a column's step must wait for the one before it.
static constexpr int N_COLUMNS = 8;

size_t ggml_gated_delta_net_tree_work_size(const ggml_tensor * dst) {
    // for each node: q, those columns of its state, beta, q.k, and whether it has children
    return std::min<int64_t>(dst->ne[2], GGML_TREE_MAX_NODES) * ((1 + N_COLUMNS) * dst->ne[0] + 3) * sizeof(float);
}

// One column of a state, one node further. The tree and the commit share this, and so their bits.
static void advance(int S, float * column, const float * before, float decay, const float * k, float u) {
#ifdef GGML_TREE_FIXED_VECTORS
    if (S % GGML_F32_STEP == 0) {
        const GGML_F32_VEC decays = GGML_F32_VEC_SET1(decay);
        const GGML_F32_VEC us     = GGML_F32_VEC_SET1(u);

        for (int i = 0; i < S; i += GGML_F32_STEP) {
            for (int j = i; j < i + GGML_F32_STEP; j += GGML_F32_EPR) {
                const GGML_F32_VEC kept = GGML_F32_VEC_MUL(GGML_F32_VEC_LOAD(before + j), decays);

                GGML_F32_VEC_STORE(column + j, GGML_F32_VEC_FMA(kept, GGML_F32_VEC_LOAD(k + j), us));
            }
        }
        return;
    }
#endif
    ggml_vec_mad1_f32(S, column, before, decay, 0.0f);
    ggml_vec_mad_f32(S, column, k, u);
}

// SiLU of the convolution of one head's channels, starting at c0, over a node and its nearest ancestors
static void conv_head(const ggml_tensor *          dst,
                      const ggml_gdn_tree_params & p,
                      const ggml_gdn_tree_span &   tree,
                      const int32_t *              parent,
                      int                          node,
                      int                          c0,
                      float *                      out) {
    const float * w = row_of(dst->src[3], c0);

    std::fill_n(out, p.S, 0.0f);

    // one loop for nodes and for the state's columns, so that a compiler rounds both alike
    for (int tap = p.K - 1, col = p.K - 2; tap >= 0 && (node >= 0 || tree.row >= 0); --tap) {
        const int     stride = node >= 0 ? 1 : p.K - 1;
        const float * x = node >= 0 ? row_of(dst->src[0], tree.first + node) : row_of(dst->src[6], tree.row) + col--;

        for (int c = 0; c < p.S; ++c) {
            out[c] += w[c * p.K + tap] * x[(c0 + c) * stride];
        }
        node = node >= 0 ? parent[node] : node;
    }

    ggml_vec_silu_f32(p.S, out, out);
}

static void l2_norm(const ggml_gdn_tree_params & p, float * x) {
    ggml_vec_scale_f32(p.S, x, 1.0f / sqrtf(dot(p.S, x, x) + p.eps));
}

// With P the state of a node's parent:
//   u = beta*(v - decay*P^T k)
//   o = scale*(decay*P^T q + (q.k)*u)
// and the node's own state is decay*P + k*u^T. Its columns do not mix, so a few at a time go through the tree.
void ggml_compute_forward_gated_delta_net_tree(const ggml_compute_params * params, ggml_tensor * dst) {
    const ggml_gdn_tree_params p = get_params(dst);

    const auto *  trees   = (const ggml_gdn_tree_span *) dst->src[9]->data;
    const auto *  parents = (const int32_t *) (trees + p.n_trees);
    const float * dt_bias = (const float *) dst->src[4]->data;
    const float * a       = (const float *) dst->src[5]->data;

    const int S = p.S;

    // the value heads that share a key head read each other's keys, so those come first
    for (int t = 0; t < p.n_trees; ++t) {
        const ggml_gdn_tree_span & tree = trees[t];
        for (int i = params->ith; i < tree.n_nodes; i += params->nth) {
            float * rec = row_of(dst->src[8], i, tree.slot);
            memcpy(rec, row_of(dst->src[0], tree.first + i), p.layout.k * sizeof(float));
            for (int h = 0; h < p.H_k; ++h) {
                conv_head(dst, p, tree, parents + tree.first, i, (p.H_k + h) * S, rec + p.layout.k + h * S);
                l2_norm(p, rec + p.layout.k + h * S);
            }
        }
    }

    ggml_barrier(params->threadpool);

    float * work = (float *) ((char *) params->wdata + params->ith * ggml_gated_delta_net_tree_work_size(dst));

    for (int task = params->ith; task < p.n_trees * p.H_v; task += params->nth) {
        const ggml_gdn_tree_span & tree   = trees[task / p.H_v];
        const int32_t *            parent = parents + tree.first;

        const int h  = task % p.H_v;
        const int hk = key_head(p, h);

        float * q         = work;
        float * columns   = q + tree.n_nodes * S;
        float * beta      = columns + tree.n_nodes * N_COLUMNS * S;
        float * qk        = beta + tree.n_nodes;
        float * is_parent = qk + tree.n_nodes;

        for (int i = 0; i < tree.n_nodes; ++i) {
            float * rec = row_of(dst->src[8], i, tree.slot);

            conv_head(dst, p, tree, parent, i, hk * S, q + i * S);
            l2_norm(p, q + i * S);
            conv_head(dst, p, tree, parent, i, (2 * p.H_k + h) * S, rec + p.layout.u + h * S);

            const float dt = row_of(dst->src[1], tree.first + i)[h] + dt_bias[h];

            rec[p.layout.decay + h] = expf(a[h] * ggml_compute_softplus_f32(dt));

            beta[i]      = 1.0f / (1.0f + expf(-row_of(dst->src[2], tree.first + i)[h]));
            qk[i]        = dot(S, q + i * S, rec + p.layout.k + hk * S);
            is_parent[i] = false;
            if (i > 0) {
                is_parent[parent[i]] = true;
            }
        }

        const float scale = 1.0f / sqrtf((float) S);

        for (int c0 = 0; c0 < S; c0 += N_COLUMNS) {
            const int n_columns = std::min(N_COLUMNS, S - c0);

            if (tree.row < 0) {
                std::fill_n(columns, n_columns * S, 0.0f);
            }
            const float * before_root = tree.row < 0 ? columns : row_of(dst->src[7], tree.row) + (h * S + c0) * S;

            for (int i = 0; i < tree.n_nodes; ++i) {
                float *       rec    = row_of(dst->src[8], i, tree.slot);
                float *       u      = rec + p.layout.u + h * S + c0;
                float *       out    = row_of(dst, h, tree.first + i) + c0;
                const float * k      = rec + p.layout.k + hk * S;
                const float * before = i == 0 ? before_root : columns + parent[i] * N_COLUMNS * S;
                const float   decay  = rec[p.layout.decay + h];

                for (int c = 0; c < n_columns; ++c) {
                    const auto [with_k, with_q] = dots(S, before + c * S, k, q + i * S);

                    u[c]   = beta[i] * (u[c] - decay * with_k);
                    out[c] = scale * (decay * with_q + qk[i] * u[c]);
                }
                for (int c = 0; is_parent[i] && c < n_columns; ++c) {
                    advance(S, columns + (i * N_COLUMNS + c) * S, before + c * S, decay, k, u[c]);
                }
            }
        }
    }
}

void ggml_compute_forward_gated_delta_net_commit(const ggml_compute_params * params, ggml_tensor * dst) {
    const ggml_gdn_tree_params p = get_params(dst);

    const auto &    path  = *(const ggml_gdn_tree_path *) dst->src[3]->data;
    const int32_t * nodes = (const int32_t *) (&path + 1);

    const int S = p.S;

    const auto record = [&](int i) {
        return row_of(dst->src[2], nodes[i], path.slot);
    };

    for (int h = params->ith; h < p.H_v; h += params->nth) {
        const int hk = key_head(p, h);

        for (int c0 = 0; c0 < S; c0 += N_COLUMNS) {
            const int n_columns = std::min(N_COLUMNS, S - c0);

            float * s = row_of(dst, path.row_dst) + (h * S + c0) * S;
            if (path.row_src < 0) {
                std::fill_n(s, n_columns * S, 0.0f);
            } else if (path.row_src != path.row_dst) {
                std::copy_n(row_of(dst, path.row_src) + (h * S + c0) * S, n_columns * S, s);
            }
            for (int i = 0; i < path.n_nodes; ++i) {
                const float * rec = record(i);

                for (int c = 0; c < n_columns; ++c) {
                    advance(S, s + c * S, s + c * S, rec[p.layout.decay + h], rec + p.layout.k + hk * S,
                            rec[p.layout.u + h * S + c0 + c]);
                }
            }
        }
    }

    // a path shorter than the window keeps the newest of the old columns
    const int W = p.K - 1;
    const int C = p.layout.k;

    for (int c = C * params->ith / params->nth; c < C * (params->ith + 1) / params->nth; ++c) {
        for (int col = 0; col < W; ++col) {
            const int i = path.n_nodes - W + col;

            float & x = row_of(dst->src[1], path.row_dst)[c * W + col];
            if (i >= 0) {
                x = record(i)[c];
            } else {
                x = path.row_src < 0 ? 0.0f : row_of(dst->src[1], path.row_src)[c * W + W + i];
            }
        }
    }
}

void ggml_compute_forward_top_logits(const ggml_compute_params * params, ggml_tensor * dst) {
    const int n = dst->src[0]->ne[0];
    const int k = dst->ne[0] / 2;

    for (int64_t row = params->ith; row < dst->ne[1]; row += params->nth) {
        const float * x   = row_of(dst->src[0], row);
        float *       out = row_of(dst, row);

        using entry = std::pair<float, int>;

        const auto before = [](const entry & a, const entry & b) {
            return a.first > b.first || (a.first == b.first && a.second < b.second);
        };

        // collect what beats the k-th best so far, and cut back to k whenever the buffer fills
        entry best[4 * GGML_TOP_LOGITS_MAX];
        int   n_best = 0;
        float bar    = -INFINITY;
        for (int i = 0; i < n; ++i) {
            if (x[i] > bar || i < k) {
                best[n_best++] = { std::isnan(x[i]) ? -INFINITY : x[i], i };
                if (n_best == 4 * k) {
                    std::nth_element(best, best + k - 1, best + n_best, before);
                    bar    = best[k - 1].first;
                    n_best = k;
                }
            }
        }
        std::nth_element(best, best + k - 1, best + n_best, before);
        std::sort(best, best + k, before);

        for (int i = 0; i < k; ++i) {
            out[i]     = best[i].first;
            out[k + i] = (float) best[i].second;
        }

        constexpr int n_chunk = 256;

        float      unused[n_chunk];
        ggml_float sum = 0.0;
        for (int i = 0; i < n; i += n_chunk) {
            sum += ggml_vec_soft_max_f32(std::min(n_chunk, n - i), unused, x + i, out[0]);
        }
        out[2 * k] = out[0] + (float) log(sum);
    }
}
