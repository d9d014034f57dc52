// Gated DeltaNet over a tree, in closed form: the root's state is read once and no state per node exists.
// The formulas and a plain reference are in ggml-cpu/tree-ops.cpp.
//
// Indices: i is a node, j one of its ancestors, h a value head, c a column of the state (a value channel).

#include "gated-delta-net-tree.cuh"
#include "ggml-tree.h"

#include <cstring>

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

namespace {

constexpr int TILE    = 32;  // nodes at a time, and columns of the state per block
constexpr int PARTS   = 8;   // neighbouring lanes that share one column
constexpr int THREADS = TILE * PARTS;
constexpr int WARPS   = THREADS / WARP_SIZE;
constexpr int ROWS    = TILE / WARPS;  // of a tile, per warp
constexpr int PITCH =
    TILE + 4;  // the lanes of a warp store to every other row of 8, and 8 columns: each in its own bank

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

    __device__ const int32_t * parents() const { return (const int32_t *) (trees + p.n_trees); }

    __device__ float * record_of(const ggml_gdn_tree_span & tree, int i) const {
        return record + tree.slot * slot_stride + i * p.layout.size;
    }
};

static __device__ int key_head(const ggml_gdn_tree_params & p, int h) {
    return p.interleaved ? h / (p.H_v / p.H_k) : h % p.H_k;
}

// A warp takes one q, k or v head of one node: convolution, SiLU, and the L2 norm or the decay.
// v waits in the place of u.
template <int S> __global__ void __launch_bounds__(THREADS) gdn_tree_prologue(const tree_args args) {
    const ggml_gdn_tree_params & p = args.p;

    // in this order, so that everything older is complete when the next kernel starts and fetches the state
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const int lane  = threadIdx.x % WARP_SIZE;
    const int head  = blockIdx.x * WARPS + threadIdx.x / WARP_SIZE;
    const int token = blockIdx.y;

    if (head >= 2 * p.H_k + p.H_v) {
        return;
    }

    ggml_gdn_tree_span tree = args.trees[0];
    for (int t = 1; token < tree.first || token >= tree.first + tree.n_nodes; ++t) {
        tree = args.trees[t];
    }

    const int32_t * parent = args.parents() + tree.first;
    const int       node   = token - tree.first;

    // the window, newest first: nodes, then -1, -2, ... for the columns of the conv state
    int window[GGML_TREE_MAX_CONV] = { node };
#    pragma unroll
    for (int d = 1; d < GGML_TREE_MAX_CONV; ++d) {
        window[d] = window[d - 1] > 0 ? parent[window[d - 1]] : window[d - 1] - 1;
    }

    float * rec = args.record_of(tree, node);

    float x[S / WARP_SIZE];
    float y[S / WARP_SIZE];
    float norm = 0.0f;
#    pragma unroll
    for (int e = 0; e < S / WARP_SIZE; ++e) {
        const int c = head * S + e * WARP_SIZE + lane;

        float sum = 0.0f;
#    pragma unroll
        for (int d = GGML_TREE_MAX_CONV - 1; d >= 0; --d) {
            if (d < p.K) {
                x[e] = 0.0f;
                if (window[d] >= 0) {
                    x[e] = args.x[(tree.first + window[d]) * args.x_stride + c];
                } else if (tree.row >= 0) {
                    x[e] = args.conv_state[((int64_t) tree.row * p.layout.k + c + 1) * (p.K - 1) + window[d]];
                }
                sum += args.conv_w[c * p.K + p.K - 1 - d] * x[e];
            }
        }
        y[e] = sum / (1.0f + expf(-sum));
        norm += y[e] * y[e];
    }

    const int h = head - 2 * p.H_k;

    const float scale = h < 0 ? rsqrtf(warp_reduce_sum(norm) + p.eps) : 1.0f;

    float * out = head < p.H_k ? args.q + ((int64_t) token * p.H_k + head) * S :
                  h < 0        ? rec + p.layout.k + (head - p.H_k) * S :
                                 rec + p.layout.u + h * S;
#    pragma unroll
    for (int e = 0; e < S / WARP_SIZE; ++e) {
        rec[head * S + e * WARP_SIZE + lane] = x[e];
        out[e * WARP_SIZE + lane]            = y[e] * scale;
    }

    if (h >= 0 && lane == 0) {
        const float dt          = args.alpha[token * args.alpha_stride + h] + args.dt_bias[h];
        rec[p.layout.decay + h] = expf(args.a[h] * (dt > 20.0f ? dt : logf(1.0f + expf(dt))));
    }
}

static __device__ float dot(const float4 a, const float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// To XOR the index of a group of four floats with, so that two neighbouring rows of keys use different banks.
static __device__ int swizzle(int row) {
    return row % 2 * 4;
}

#    ifdef AMPERE_MMA_AVAILABLE
// TF32 reads the first 10 bits of a mantissa. Two more products with what it leaves come close to F32.
static __device__ void mma_f32(float (&c)[4], const float4 a, const float b0, const float b1) {
    const auto rest = [](float x) {
        return x - __uint_as_float(__float_as_uint(x) & 0xFFFFE000);
    };
    const auto mma = [&](float a0, float a1, float a2, float a3, float b0, float b1) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)), "r"(__float_as_uint(a3)),
              "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
    };
    mma(rest(a.x), rest(a.y), rest(a.z), rest(a.w), b0, b1);
    mma(a.x, a.y, a.z, a.w, rest(b0), rest(b1));
    mma(a.x, a.y, a.z, a.w, b0, b1);
}
#    endif  // AMPERE_MMA_AVAILABLE

// One thread's share of a vector of S floats: every PARTS-th group of four, so that a warp reads whole lines.
template <int S> struct slice {
    static constexpr int N = S / (4 * PARTS);

    float4 v[N];

    // zeros for a null pointer
    __device__ void load(const float * src) {
#    pragma unroll
        for (int e = 0; e < N; ++e) {
            v[e] = src ? ((const float4 *) src)[e * PARTS + threadIdx.x % PARTS] : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        }
    }

    __device__ void store(float * dst, int flip = 0) const {
#    pragma unroll
        for (int e = 0; e < N; ++e) {
            ((float4 *) dst)[(e * PARTS + threadIdx.x % PARTS) ^ flip] = v[e];
        }
    }
};

// 16 vectors of S floats in a warp's registers. Lane 4*g + t has every fourth group of four of vectors g and g + 8.
template <int S> struct vectors_16 {
    static constexpr int N = S / 16;

    float4 v[2][N];

    // vector_at(r) is where vector r lies, or null for zeros
    template <typename F> __device__ void load(F vector_at) {
#    pragma unroll
        for (int r = 0; r < 2; ++r) {
            const float4 * src = (const float4 *) vector_at(threadIdx.x % WARP_SIZE / 4 + 8 * r);
#    pragma unroll
            for (int e = 0; e < N; ++e) {
                v[r][e] = src ? src[4 * e + threadIdx.x % 4] : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
            }
        }
    }

    // c[b][2*r + x] += vector g + 8*r times row 8*b + 2*t + x.
    __device__ void multiply(const float (&rows)[TILE][S], float (&c)[TILE / 8][4]) const {
        const int g = threadIdx.x % WARP_SIZE / 4;
        const int t = threadIdx.x % 4;

#    pragma unroll
        for (int e = 0; e < N; ++e) {
#    pragma unroll
            for (int b = 0; b < TILE / 8; ++b) {
#    ifdef AMPERE_MMA_AVAILABLE
                const float4 y = ((const float4 *) rows[8 * b + g])[(4 * e + t) ^ swizzle(g)];

                mma_f32(c[b], { v[0][e].x, v[1][e].x, v[0][e].y, v[1][e].y }, y.x, y.y);
                mma_f32(c[b], { v[0][e].z, v[1][e].z, v[0][e].w, v[1][e].w }, y.z, y.w);
#    else
                GGML_UNUSED(g);
#        pragma unroll
                for (int i = 0; i < 16; ++i) {
                    const float4 x = v[i / 8][e];
                    const float4 y = ((const float4 *) rows[8 * b + i % 8])[(4 * e + t) ^ swizzle(i)];

                    const float sum = warp_reduce_sum<4>(dot(x, y));
                    c[b][i / 8 * 2 + i % 2] += i % 8 / 2 == t ? sum : 0.0f;
                }
#    endif  // AMPERE_MMA_AVAILABLE
            }
        }
    }
};

template <int S> struct alignas(16) tree_shared {
    float kq[2][TILE][S];              // the tile's keys and queries
    float with_state[2][TILE][PITCH];  // times the block's columns of the root's state
    float with_keys[2][TILE][PITCH];   // times the keys of a tile of possible ancestors, and M_ij
    float m[TILE][PITCH];              // M_ij, 0 where j is neither i nor its ancestor
    float u[TILE][TILE];
    float d[TILE];  // D_i
    float beta[TILE];
    float decay[GGML_TREE_MAX_NODES];
    int   parent[GGML_TREE_MAX_NODES];
};

// GeForce GPUs have shared memory for only one block with S = 128, which may then have all the registers.
constexpr int solve_blocks([[maybe_unused]] int S) {
#    if __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= GGML_CUDA_CC_BLACKWELL
    return S == 128 ? 1 : 2;
#    else
    return 2;
#    endif
}

// A block takes TILE columns of one head of one tree. Nodes come in tiles; a usual tree is a single one.
template <int S> __global__ void __launch_bounds__(THREADS, solve_blocks(S)) gdn_tree_solve(const tree_args args) {
    extern __shared__ float4 shared_bytes[];

    tree_shared<S> &             sh   = *(tree_shared<S> *) shared_bytes;
    const ggml_gdn_tree_params & p    = args.p;
    const ggml_gdn_tree_span     tree = args.trees[blockIdx.z];

    const int h    = blockIdx.y;
    const int hk   = key_head(p, h);
    const int c0   = blockIdx.x * TILE;
    const int col  = threadIdx.x / PARTS;
    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    const int n    = tree.n_nodes;

    const auto k_of = [&](int i) {
        return i < n ? args.record_of(tree, i) + p.layout.k + hk * S : nullptr;
    };
    const auto u_of = [&](int i) -> float & {
        return args.record_of(tree, i)[p.layout.u + h * S + c0 + lane];
    };

    // A warp multiplies the tile's keys or its queries with 16 columns of the state, or with 16 possible ancestors.
    static_assert(WARPS == 8 && TILE == 32, "a warp for each of those");
    const int  which    = warp % 2;
    const int  first    = warp / 2 % 2 * 16;
    const bool of_state = warp >= 4;

    const auto column_of = [&](int c) {
        return tree.row < 0 ? nullptr : args.state + (((int64_t) tree.row * p.H_v + h) * S + c0 + c) * S;
    };

    // the only trip to DRAM overlaps the prologue
    vectors_16<S> others;
    others.load([&](int r) { return of_state ? column_of(first + r) : nullptr; });

    static_assert(THREADS >= GGML_TREE_MAX_NODES, "a thread per node");
    if (threadIdx.x < n) {
        sh.parent[threadIdx.x] = args.parents()[tree.first + threadIdx.x];
    }

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    if (threadIdx.x < n) {
        sh.decay[threadIdx.x] = args.record_of(tree, threadIdx.x)[p.layout.decay + h];
    }
    if (!of_state) {
        others.load([&](int r) { return k_of(first + r); });
    }

    for (int i0 = 0; i0 < n; i0 += TILE) {
        const int n_i = min(TILE, n - i0);

        // thread (warp, lane) sums for the nodes warp + WARPS*r and the column c0 + lane
        float u[ROWS];
        float o[ROWS];
        {
            slice<S> k;
            slice<S> q;
            k.load(k_of(i0 + col));
            q.load(col < n_i ? args.q + ((int64_t) (tree.first + i0 + col) * p.H_k + hk) * S : nullptr);
#    pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                u[r] = warp + WARPS * r < n_i ? u_of(i0 + warp + WARPS * r) : 0.0f;
                o[r] = 0.0f;
            }
            if (threadIdx.x < n_i) {
                const float beta     = args.beta[(tree.first + i0 + threadIdx.x) * args.beta_stride + h];
                sh.beta[threadIdx.x] = 1.0f / (1.0f + expf(-beta));
            }
            k.store(sh.kq[0][col], swizzle(col));
            q.store(sh.kq[1][col], swizzle(col));
        }

        for (int j0 = 0; j0 <= i0; j0 += TILE) {
#    pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                sh.m[warp + WARPS * r][lane] = 0.0f;
                if (j0 < i0) {
                    sh.u[warp + WARPS * r][lane] = u_of(j0 + warp + WARPS * r);
                }
            }
            __syncthreads();

            float products[TILE / 8][4] = {};
            if (!of_state || j0 == i0) {
                others.multiply(sh.kq[which], products);
            }

            // products of decays, not exp of a difference of sums: strong decay then gives 0 and never NaN
            if (const int i = threadIdx.x; i < n_i) {
                float m = 1.0f;
                for (int j = i0 + i; j >= 0; j = sh.parent[j]) {
                    if (j >= j0 && j < j0 + TILE) {
                        sh.m[i][j - j0] = m;
                    }
                    m *= sh.decay[j];
                }
                sh.d[i] = m;
            }
            __syncthreads();

#    pragma unroll
            for (int e = 0; e < TILE / 2; ++e) {
                const int i = e / 4 * 8 + lane % 4 * 2 + e % 2;
                const int j = first + lane / 4 + e / 2 % 2 * 8;

                (of_state ? sh.with_state : sh.with_keys)[which][i][j] =
                    products[e / 4][e % 4] * (of_state ? 1.0f : sh.m[i][j]);
            }
            __syncthreads();

            if (j0 == i0) {
#    pragma unroll
                for (int r = 0; r < ROWS; ++r) {
                    const int i = warp + WARPS * r;
                    if (i < n_i) {
                        sh.u[i][lane] = u[r] - sh.d[i] * sh.with_state[0][i][lane];
                        o[r] += sh.d[i] * sh.with_state[1][i][lane];
                    }
                }
                __syncthreads();

                // forward substitution, the one serial step: a lane keeps its column in registers
                if (warp == 0) {
                    float done[TILE];
#    pragma unroll
                    for (int i = 0; i < TILE; ++i) {
                        if (i % 8 == 0 && i >= n_i) {
                            break;  // rarely, so that the rows overlap; nothing reads those past the end
                        }
                        float sum = i < n_i ? sh.u[i][lane] : 0.0f;
#    pragma unroll
                        for (int j = 0; j < i; ++j) {
                            sum -= sh.with_keys[0][i][j] * done[j];
                        }
                        sh.u[i][lane] = done[i] = i < n_i ? sh.beta[i] * sum : 0.0f;
                    }
                }
                __syncthreads();
            }

            // for the next pair of tiles
            const int j1 = j0 < i0 ? j0 + TILE : 0;
            others.load([&](int r) -> const float * {
                if (j0 == i0 && i0 + TILE >= n) {
                    return nullptr;
                }
                return !of_state ? k_of(j1 + first + r) : j1 == i0 && j0 < i0 ? column_of(first + r) : nullptr;
            });

            // past the last node, both factors are 0
#    pragma unroll 2
            for (int j = 0; j < min(TILE, n - j0); j += 4) {
                const float4 u_j = { sh.u[j][lane], sh.u[j + 1][lane], sh.u[j + 2][lane], sh.u[j + 3][lane] };
#    pragma unroll
                for (int r = 0; r < ROWS; ++r) {
                    o[r] += dot(*(const float4 *) &sh.with_keys[1][warp + WARPS * r][j], u_j);
                    if (j0 < i0) {
                        u[r] -= dot(*(const float4 *) &sh.with_keys[0][warp + WARPS * r][j], u_j);
                    }
                }
            }

            if (j0 == i0) {
#    pragma unroll
                for (int r = 0; r < ROWS; ++r) {
                    const int i = warp + WARPS * r;
                    if (i < n_i) {
                        u_of(i0 + i)                                                            = sh.u[i][lane];
                        args.dst[((int64_t) (tree.first + i0 + i) * p.H_v + h) * S + c0 + lane] = o[r] * rsqrtf(S);
                    }
                }
            }
            __syncthreads();
        }
    }
}

// Blocks with y < H_v take TILE columns of a head's state; the others take the conv state.
template <int S>
__global__ void __launch_bounds__(THREADS) gdn_tree_commit(const ggml_gdn_tree_params p,
                                                           float *                    state,
                                                           float *                    conv_state,
                                                           const float *              record,
                                                           const int64_t              slot_stride,
                                                           const ggml_gdn_tree_path * header) {
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const ggml_gdn_tree_path path  = *header;
    const int32_t *          nodes = (const int32_t *) (header + 1);

    const auto record_of = [&](int i) {
        return record + path.slot * slot_stride + nodes[i] * p.layout.size;
    };

    const int h = blockIdx.y;

    if (h >= p.H_v) {
        const int W = p.K - 1;
        const int C = p.layout.k;
        const int c = ((h - p.H_v) * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;

        for (int col = 0; c < C && col < W; ++col) {
            const int i = path.n_nodes - W + col;

            conv_state[((int64_t) path.row_dst * C + c) * W + col] =
                i >= 0           ? record_of(i)[c] :
                path.row_src < 0 ? 0.0f :
                                   conv_state[((int64_t) path.row_src * C + c) * W + W + i];
        }
        return;
    }

    const int c = blockIdx.x * TILE + threadIdx.x / PARTS;

    const auto column = [&](int row) {
        return row < 0 ? nullptr : state + (((int64_t) row * p.H_v + h) * S + c) * S;
    };

    slice<S> s;
    s.load(column(path.row_src));

#    pragma unroll 4
    for (int i = 0; i < path.n_nodes; ++i) {
        const float * rec   = record_of(i);
        const float   decay = rec[p.layout.decay + h];
        const float   u     = rec[p.layout.u + h * S + c];

        slice<S> k;
        k.load(rec + p.layout.k + key_head(p, h) * S);
#    pragma unroll
        for (int e = 0; e < slice<S>::N; ++e) {
            s.v[e].x = decay * s.v[e].x + k.v[e].x * u;
            s.v[e].y = decay * s.v[e].y + k.v[e].y * u;
            s.v[e].z = decay * s.v[e].z + k.v[e].z * u;
            s.v[e].w = decay * s.v[e].w + k.v[e].w * u;
        }
    }

    s.store(column(path.row_dst));
}

static ggml_gdn_tree_params get_params(const ggml_tensor * op) {
    ggml_gdn_tree_params p;
    memcpy(&p, op->op_params, sizeof(p));
    return p;
}

template <int S> void launch_tree(const tree_args & args, cudaStream_t stream) {
    const ggml_gdn_tree_params & p = args.p;

    const dim3 heads((2 * p.H_k + p.H_v + WARPS - 1) / WARPS, args.n_tokens);
    ggml_cuda_kernel_launch(gdn_tree_prologue<S>, { heads, THREADS, 0, stream }, args);

    const dim3 columns(S / TILE, p.H_v, p.n_trees);
    CUDA_SET_SHARED_MEMORY_LIMIT(gdn_tree_solve<S>, sizeof(tree_shared<S>));
    ggml_cuda_kernel_launch(gdn_tree_solve<S>, { columns, THREADS, sizeof(tree_shared<S>), stream }, args);
}

}  // namespace

bool ggml_cuda_gated_delta_net_tree_supported(int device, const ggml_tensor * op) {
    const int S = get_params(op).S;

    return (S == 32 || S == 64 || S == 128) && ggml_cuda_info().devices[device].smpbo >= sizeof(tree_shared<128>);
}

void ggml_cuda_op_gated_delta_net_tree(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_gdn_tree_params p = get_params(dst);

    ggml_cuda_pool_alloc<float> q(ctx.pool(), dst->ne[2] * p.H_k * p.S);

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
    };

    const auto launch = p.S == 128 ? launch_tree<128> : p.S == 64 ? launch_tree<64> : launch_tree<32>;
    launch(args, ctx.stream());
}

void ggml_cuda_op_gated_delta_net_commit(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_gdn_tree_params p = get_params(dst);

    const int  n_x = p.S / TILE;
    const dim3 blocks(n_x, p.H_v + (p.layout.k + n_x * THREADS - 1) / (n_x * THREADS));

    const auto kernel = p.S == 128 ? gdn_tree_commit<128> : p.S == 64 ? gdn_tree_commit<64> : gdn_tree_commit<32>;

    ggml_cuda_kernel_launch(kernel, { blocks, THREADS, 0, ctx.stream() }, p, (float *) dst->data,
                            (float *) dst->src[1]->data, (const float *) dst->src[2]->data,
                            (int64_t) (dst->src[2]->nb[2] / sizeof(float)),
                            (const ggml_gdn_tree_path *) dst->src[3]->data);
}

#else

bool ggml_cuda_gated_delta_net_tree_supported(int, const ggml_tensor *) {
    return false;
}

void ggml_cuda_op_gated_delta_net_tree(ggml_backend_cuda_context &, ggml_tensor *) {
    GGML_ABORT("not supported on HIP and MUSA");
}

void ggml_cuda_op_gated_delta_net_commit(ggml_backend_cuda_context &, ggml_tensor *) {
    GGML_ABORT("not supported on HIP and MUSA");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
