// Gated DeltaNet over a tree. The state stays in registers and goes from node to node, depth first, by the steps that a
// commit takes. The formulas and a plain reference are in ggml-cpu/tree-ops.cpp.
//
// Indices: i is a node, t a node's turn in the walk, h a value head, c a column of the state (a value channel).

#include "tree.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "state.cuh"

namespace {

constexpr int PROLOGUE_WARPS = 8;

constexpr int PARTS   = GDN_TREE_PARTS;
constexpr int COLUMNS = GDN_TREE_COLUMNS;
constexpr int PAIRS   = COLUMNS / 2;  // a thread has two columns, which halves its loads of keys and queries
constexpr int THREADS = PAIRS * PARTS;
constexpr int TILE    = 24;  // nodes in shared memory: three blocks fit an SM of a GeForce GPU

struct tree_args {
    ggml_gdn_tree_params p;

    const float * x;
    const float * alpha;
    const float * beta;
    const float * conv_w;
    const float * dt_bias;
    const float * a;
    const float * conv_state;
    const float * state;
    float *       record;

    const ggml_gdn_tree_span * trees;

    float * q;  // scratch, [S, H_k, n_tokens]
    float * dst;

    int64_t x_stride;
    int64_t alpha_stride;
    int64_t beta_stride;
    int64_t slot_stride;
    int     n_tokens;
    bool    constant;  // no kernel writes the weights or the topology

    __device__ const int32_t * parents() const { return (const int32_t *) (trees + p.n_trees); }

    __device__ float * record_of(const ggml_gdn_tree_span & tree, int i) const {
        return record + tree.slot * slot_stride + i * p.layout.size;
    }
};

// A warp takes one q, k or v head of one node: convolution, SiLU, and the L2 norm or the decay.
// v waits in the place of u.
template <int S> __global__ void __launch_bounds__(PROLOGUE_WARPS * WARP_SIZE) gdn_tree_prologue(const tree_args args) {
    constexpr int N = S / WARP_SIZE;

    const ggml_gdn_tree_params & p = args.p;

    const int lane  = threadIdx.x % WARP_SIZE;
    const int head  = blockIdx.x * PROLOGUE_WARPS + threadIdx.x / WARP_SIZE;
    const int token = blockIdx.y;
    const int h     = head - 2 * p.H_k;

    if (h >= p.H_v) {
        return;
    }
    if (!args.constant) {
        ggml_cuda_pdl_sync();
    }
    ggml_cuda_pdl_lc();

    ggml_gdn_tree_span tree = args.trees[0];
    for (int next = 1; token < tree.first || token >= tree.first + tree.n_nodes; ++next) {
        tree = args.trees[next];
    }

    const int32_t * parent = args.parents() + tree.first;
    const int       node   = token - tree.first;

    // the window, newest first: nodes, then -1, -2, ... for the columns of the conv state
    int window[GGML_TREE_MAX_CONV] = { node };
#    pragma unroll
    for (int d = 1; d < GGML_TREE_MAX_CONV; ++d) {
        window[d] = window[d - 1] > 0 ? parent[window[d - 1]] : window[d - 1] - 1;
    }

    const int  c0             = head * S + lane;
    const auto conv_state_end = [&](int e) {
        return args.conv_state + ((int64_t) tree.row * p.layout.k + c0 + e * WARP_SIZE + 1) * (p.K - 1);
    };

    // what comes from DRAM does so while the projections still run
    float w[N][GGML_TREE_MAX_CONV];
#    pragma unroll
    for (int e = 0; e < N; ++e) {
#    pragma unroll
        for (int d = 0; d < GGML_TREE_MAX_CONV; ++d) {
            w[e][d] = d < p.K ? args.conv_w[(c0 + e * WARP_SIZE + 1) * p.K - 1 - d] : 0.0f;
        }
        if (node == 0 && tree.row >= 0) {
            ggml_cuda_prefetch_l2(conv_state_end(e) - 1);
        }
    }
    const float dt_bias = h >= 0 ? args.dt_bias[h] : 0.0f;
    const float a       = h >= 0 ? args.a[h] : 0.0f;

    ggml_cuda_pdl_sync();

    const float alpha = h >= 0 ? args.alpha[token * args.alpha_stride + h] : 0.0f;

    float x[N][GGML_TREE_MAX_CONV];
#    pragma unroll
    for (int d = 0; d < GGML_TREE_MAX_CONV; ++d) {
        const bool is_node = window[d] >= 0;

        const float * src =
            is_node ? args.x + (tree.first + window[d]) * args.x_stride + c0 : conv_state_end(0) + window[d];
#    pragma unroll
        for (int e = 0; e < N; ++e) {
            x[e][d] = d < p.K && (is_node || tree.row >= 0) ? src[e * WARP_SIZE * (is_node ? 1 : p.K - 1)] : 0.0f;
        }
    }

    float y[N];
    float norm = 0.0f;
#    pragma unroll
    for (int e = 0; e < N; ++e) {
        float sum = 0.0f;
#    pragma unroll
        for (int d = GGML_TREE_MAX_CONV - 1; d >= 0; --d) {
            sum = __fmaf_rn(w[e][d], x[e][d], sum);
        }
        y[e] = sum / (1.0f + expf(-sum));
        norm = __fmaf_rn(y[e], y[e], norm);
    }

    const float scale = h < 0 ? rsqrtf(warp_reduce_sum(norm) + p.eps) : 1.0f;

    float * rec = args.record_of(tree, node);
    float * out = head < p.H_k ? args.q + ((int64_t) token * p.H_k + head) * S :
                  h < 0        ? rec + p.layout.k + (head - p.H_k) * S :
                                 rec + p.layout.u + h * S;
#    pragma unroll
    for (int e = 0; e < N; ++e) {
        rec[c0 + e * WARP_SIZE]   = x[e][0];
        out[e * WARP_SIZE + lane] = y[e] * scale;
    }

    if (h >= 0 && lane == 0) {
        const float dt          = alpha + dt_bias;
        rec[p.layout.decay + h] = expf(a * (dt > 20.0f ? dt : logf(1.0f + expf(dt))));
    }
}

struct alignas(8) tree_turn {
    int16_t node;
    int16_t parent;
    int16_t end;  // the first turn after the node's descendants
};

struct tree_order {
    int parent[GGML_TREE_MAX_NODES];
    int size[GGML_TREE_MAX_NODES];    // of the subtree
    int offset[GGML_TREE_MAX_NODES];  // from the parent's turn

    // Depth first, and small subtrees first: leaves then share their parent's state, and the walk returns from a
    // subtree only if that is not the largest.
    __device__ void make(const int32_t * parents, const int n, tree_turn * turns) {
        for (int i = threadIdx.x; i < n; i += THREADS) {
            parent[i] = parents[i];
            size[i]   = 1;
        }
        __syncthreads();
        for (int i = threadIdx.x; i < n; i += THREADS) {
            for (int j = parent[i]; j >= 0; j = parent[j]) {
                atomicAdd(&size[j], 1);
            }
        }
        __syncthreads();
        for (int i = threadIdx.x; i < n; i += THREADS) {
            const int own_parent = parent[i];
            const int own_size   = size[i];

            int sum = 1;
#    pragma unroll 8
            for (int j = 1; j < n; ++j) {
                const int other_size = size[j];
                sum += parent[j] == own_parent && other_size < own_size + (j < i) ? other_size : 0;
            }
            offset[i] = sum;
        }
        __syncthreads();
        for (int i = threadIdx.x; i < n; i += THREADS) {
            int t = 0;
            for (int j = i; j > 0; j = parent[j]) {
                t += offset[j];
            }
            turns[t] = { int16_t(i), int16_t(parent[i]), int16_t(t + size[i]) };
        }
        __syncthreads();
    }
};

// All that a turn needs besides its vectors, so that one load brings it.
struct alignas(16) turn_plan {
    float    decay;
    float    beta;
    float    qk;
    uint32_t bits;  // these, and the node above them

    static constexpr uint32_t RETURNS  = 1;  // the state is not its parent's
    static constexpr uint32_t ADVANCES = 2;  // it has children
    static constexpr uint32_t SAVES    = 4;  // all later nodes descend from it, and the walk will return to one of them
    static constexpr int      N_FLAGS  = 3;

    static __device__ uint32_t bits_of(const tree_turn * turns, const int t, const int n) {
        const tree_turn turn   = turns[t];
        const tree_turn before = turns[max(t - 1, 0)];

        const bool returns  = t > 0 && turn.parent != (before.end > t ? before.node : before.parent);
        const bool advances = turn.end > t + 1;
        const bool saves    = advances && turn.end == n && turns[t + 1].end < n;
        return turn.node << N_FLAGS | returns * RETURNS | advances * ADVANCES | saves * SAVES;
    }
};

template <int S> struct alignas(16) tree_tile {
    float     k[TILE][S];
    float     q[TILE][S];
    float     v[TILE][COLUMNS];  // u, for the nodes with children that the walk has passed
    turn_plan plans[TILE];
};

// Neighbouring lanes have the same two columns in opposite order, so one chain of shuffles adds up the products of both.
template <int S> struct column_pair {
    gdn_tree_slice<S> own;
    gdn_tree_slice<S> other;

    // The own column times k, and times q.
    __device__ float2 dot(const gdn_tree_slice<S> & k, const gdn_tree_slice<S> & q) const {
        float2 sums   = { own.dot(k), own.dot(q) };
        float2 passed = { other.dot(k), other.dot(q) };
#    pragma unroll
        for (int offset = 1; offset < PARTS; offset *= 2) {
            sums.x = __fadd_rn(sums.x, __shfl_xor_sync(0xFFFFFFFF, passed.x, offset));
            sums.y = __fadd_rn(sums.y, __shfl_xor_sync(0xFFFFFFFF, passed.y, offset));
            passed = sums;
        }
        return sums;
    }
};

// A block takes COLUMNS columns of one head of one tree.
template <int S> __global__ void __launch_bounds__(THREADS, 3) gdn_tree_walk(const tree_args args) {
    __shared__ tree_turn turns[GGML_TREE_MAX_NODES];

    __shared__ union {
        tree_order   order;
        tree_tile<S> tile;
    } sh;

    const ggml_gdn_tree_params & p    = args.p;
    const ggml_gdn_tree_span     tree = args.trees[blockIdx.z];

    const int n    = tree.n_nodes;
    const int h    = blockIdx.y;
    const int h_k  = gdn_tree_key_head(p, h);
    const int pair = threadIdx.x / PARTS;
    const int part = threadIdx.x % PARTS;
    const int c0   = blockIdx.x * COLUMNS;
    const int c    = c0 + 2 * pair + part % 2;

    const float * columns = args.state + ((int64_t) max(tree.row, 0) * p.H_v + h) * S * S;

    // the only trip to DRAM overlaps the kernels before
    if (tree.row >= 0 && threadIdx.x * 32 < COLUMNS * S) {
        ggml_cuda_prefetch_l2(columns + c0 * S + threadIdx.x * 32);
    }
    sh.order.make(args.parents() + tree.first, n, turns);

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    column_pair<S> state;
    if (tree.row >= 0) {
        state.own.load(columns + c * S);
        state.other.load(columns + (c ^ 1) * S);
    }

    // the first two lanes of a pair store outputs, and the others u
    float *   out        = part < 2 ? args.dst + ((int64_t) tree.first * p.H_v + h) * S + c :
                                      args.record_of(tree, 0) + p.layout.u + h * S + c;
    const int out_stride = part < 2 ? p.H_v * S : p.layout.size;

    // `saved` is the state of the latest node that all later ones descend from
    column_pair<S> saved;
    int            saved_turn = 0;

    for (int t0 = 0; t0 < n; t0 += TILE) {
        const int n_tile = min(TILE, n - t0);

        // All loads are in flight together. A thread reads back only what it has copied itself.
        constexpr int PASSES = (TILE + PAIRS - 1) / PAIRS;

        turn_plan plans[PASSES];
#    pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int     j   = pass * PAIRS + pair;
            const int     i   = turns[t0 + min(j, n_tile - 1)].node;
            const float * rec = args.record_of(tree, i);

            plans[pass].decay = rec[p.layout.decay + h];
            plans[pass].beta  = args.beta[(tree.first + i) * args.beta_stride + h];
            if (j < n_tile) {
                gdn_tree_slice<S>::fetch(sh.tile.k[j], rec + p.layout.k + h_k * S);
                gdn_tree_slice<S>::fetch(sh.tile.q[j], args.q + ((int64_t) (tree.first + i) * p.H_k + h_k) * S);
                gdn_tree_slice<COLUMNS>::fetch(sh.tile.v[j], rec + p.layout.u + h * S + c0);
            }
        }
        __pipeline_commit();
        __pipeline_wait_prior(0);

        gdn_tree_slice<S> k;
        gdn_tree_slice<S> q;
#    pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int j = pass * PAIRS + pair;
            if (j < n_tile) {
                k.load(sh.tile.k[j]);
                q.load(sh.tile.q[j]);
            }
            plans[pass].qk = warp_reduce_sum<PARTS>(q.dot(k));
            if (j < n_tile && part == 0) {
                plans[pass].beta = __frcp_rn(__fadd_rn(1.0f, expf(-plans[pass].beta)));
                plans[pass].bits = turn_plan::bits_of(turns, t0 + j, n);
                sh.tile.plans[j] = plans[pass];
            }
        }
        __syncthreads();

        // An SM has too few warps here to hide a latency, so each turn loads for the next.
        turn_plan         plan_next = sh.tile.plans[0];
        gdn_tree_slice<S> k_next;
        k_next.load(sh.tile.k[0]);
        q.load(sh.tile.q[0]);

#    pragma unroll 2
        for (int j = 0; j < n_tile; ++j) {
            const int       t    = t0 + j;
            const turn_plan plan = plan_next;

            if (plan.bits & turn_plan::RETURNS) {
                __syncwarp();  // other lanes stored u
                state = saved;
                for (int past = saved_turn + 1; past < t;) {
                    if (turns[past].end <= t) {
                        past = turns[past].end;
                        continue;
                    }
                    if (const int i = past - t0; i >= 0) {
                        k.load(sh.tile.k[i]);
                        state.own.advance(sh.tile.plans[i].decay, k, sh.tile.v[i][c - c0]);
                        state.other.advance(sh.tile.plans[i].decay, k, sh.tile.v[i][(c ^ 1) - c0]);
                    } else {
                        const float * rec = args.record_of(tree, turns[past].node);
                        state.own.advance(p, rec, h, h_k, c);
                        state.other.advance(p, rec, h, h_k, c ^ 1);
                    }
                    ++past;
                }
            }

            const int   j_next = min(j + 1, n_tile - 1);
            const float v      = sh.tile.v[j][c - c0];

            k         = k_next;
            plan_next = sh.tile.plans[j_next];
            k_next.load(sh.tile.k[j_next]);

            const float2 dots = state.dot(k, q);

            const float u = __fmul_rn(plan.beta, __fmaf_rn(-plan.decay, dots.x, v));
            const float o = __fmul_rn(__fmaf_rn(plan.qk, u, __fmul_rn(plan.decay, dots.y)), rsqrtf(S));

            // the lanes that share a value all store it, which takes no branch
            const float u_other                                 = __shfl_xor_sync(0xFFFFFFFF, u, 1);
            out[(plan.bits >> turn_plan::N_FLAGS) * out_stride] = part < 2 ? o : u;

            q.load(sh.tile.q[j_next]);

            if (plan.bits & turn_plan::ADVANCES) {
                __syncwarp();  // all have read v
                if (part < 2) {
                    sh.tile.v[j][c - c0] = u;
                }
                state.own.advance(plan.decay, k, u);
                state.other.advance(plan.decay, k, u_other);
                if (plan.bits & turn_plan::SAVES) {
                    __syncwarp();  // keeps this a branch, where the compiler would select each register in every turn
                    saved      = state;
                    saved_turn = t;
                }
            }
        }
        __syncthreads();
    }
}

// The GPU fills an SM that is free early with as many blocks as it holds, and the walk is as slow as its fullest SM.
// Shared memory that no one uses keeps them spread out.
template <int S> size_t padding_to_spread(const int n_blocks) {
    const auto & info   = ggml_cuda_info().devices[ggml_cuda_get_device()];
    const size_t n_each = (n_blocks + info.nsm - 1) / info.nsm;
    const size_t n_used = sizeof(tree_tile<S>);

    CUDA_SET_SHARED_MEMORY_LIMIT(gdn_tree_walk<S>, info.smpbo / 2);
    return n_each < 3 ? std::max(info.smpbo / (n_each + 1), n_used) - n_used : 0;
}

template <int S> void launch_tree(const tree_args & args, cudaStream_t stream) {
    const ggml_gdn_tree_params & p = args.p;

    const dim3 heads((2 * p.H_k + p.H_v + PROLOGUE_WARPS - 1) / PROLOGUE_WARPS, args.n_tokens);
    ggml_cuda_kernel_launch(gdn_tree_prologue<S>, { heads, PROLOGUE_WARPS * WARP_SIZE, 0, stream }, args);

    const dim3 columns(S / COLUMNS, p.H_v, p.n_trees);
    ggml_cuda_kernel_launch(
        gdn_tree_walk<S>, { columns, THREADS, padding_to_spread<S>(columns.x * columns.y * columns.z), stream }, args);
}

}  // namespace

bool ggml_cuda_gated_delta_net_tree_supported(int, const ggml_tensor * op) {
    const int S = gdn_tree_params(op).S;

    return S == 32 || S == 64 || S == 128;
}

void ggml_cuda_op_gated_delta_net_tree(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_gdn_tree_params p = gdn_tree_params(dst);

    ggml_cuda_pool_alloc<float> q(ctx.pool(), dst->ne[2] * p.H_k * p.S);

    const auto is_leaf = [&](int src) {
        return dst->src[src]->op == GGML_OP_NONE;
    };

    const tree_args args = {
        /*.p            =*/p,
        /*.x            =*/(const float *) dst->src[0]->data,
        /*.alpha        =*/(const float *) dst->src[1]->data,
        /*.beta         =*/(const float *) dst->src[2]->data,
        /*.conv_w       =*/(const float *) dst->src[3]->data,
        /*.dt_bias      =*/(const float *) dst->src[4]->data,
        /*.a            =*/(const float *) dst->src[5]->data,
        /*.conv_state   =*/(const float *) dst->src[6]->data,
        /*.state        =*/(const float *) dst->src[7]->data,
        /*.record       =*/(float *) dst->src[8]->data,
        /*.trees        =*/(const ggml_gdn_tree_span *) dst->src[9]->data,
        /*.q            =*/q.get(),
        /*.dst          =*/(float *) dst->data,
        /*.x_stride     =*/(int64_t) (dst->src[0]->nb[1] / sizeof(float)),
        /*.alpha_stride =*/(int64_t) (dst->src[1]->nb[1] / sizeof(float)),
        /*.beta_stride  =*/(int64_t) (dst->src[2]->nb[1] / sizeof(float)),
        /*.slot_stride  =*/(int64_t) (dst->src[8]->nb[2] / sizeof(float)),
        /*.n_tokens     =*/(int) dst->ne[2],
        /*.constant     =*/is_leaf(3) && is_leaf(4) && is_leaf(5) && is_leaf(9),
    };

    const auto launch = p.S == 128 ? launch_tree<128> : p.S == 64 ? launch_tree<64> : launch_tree<32>;
    launch(args, ctx.stream());
}

#else

bool ggml_cuda_gated_delta_net_tree_supported(int, const ggml_tensor *) {
    return false;
}

void ggml_cuda_op_gated_delta_net_tree(ggml_backend_cuda_context &, ggml_tensor *) {
    GGML_ABORT("not supported on HIP and MUSA");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
