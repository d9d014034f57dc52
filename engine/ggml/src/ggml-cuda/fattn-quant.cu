// A block takes one KV head and a stretch of the cache. Its rows are all pairs of a query and a head that shares the
// KV head, 16 to a warp, so a tile of the cache is fetched and unpacked once for all of them. A second kernel merges
// the stretches in a fixed order.
//
// Lane (g, t) = (lane/4, lane%4) holds rows g and g + 8 and columns 2t and 2t + 1 of each MMA fragment.

#include "fattn-quant.cuh"

#include <climits>
#include <cstring>

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && defined(FLASH_ATTN_AVAILABLE)

namespace {

constexpr int KEYS        = 32;  // per tile
constexpr int WARPS       = 12;  // leaves 168 registers, for Q and the output of a head of 256
constexpr int QUERIES_MAX = 64;

struct cache_view {
    const char * data;
    int64_t      nb_row;
    int64_t      nb_head;
    int64_t      nb_seq;
};

struct attn_args {
    cache_view q;
    cache_view k;
    cache_view v;
    cache_view mask;

    const int32_t * rows;  // of the cache for each column of the mask, or null
    int64_t         rows_stride;

    half2 *  partial;  // [D/2, n_out_rows, n_splits], not normalised
    float2 * stats;    // the maximum and the sum of each partial row

    float scale;
    int   n_kv;
    int   n_queries;
    int   n_heads;
    int   n_seqs;
    int   n_seqs_kv;
    int   n_seqs_mask;
    int   group;  // query heads per KV head
    int   n_chunks;
    int   chunk_warps;
};

// The threads that fetch and unpack: those without rows, beside the others' MMAs, unless they are too few.
struct crew {
    int index;  // past any task for a thread that is not one of them
    int size;

    __device__ explicit crew(int busy_warps) {
        const int first = busy_warps <= WARPS - 3 ? busy_warps * WARP_SIZE : 0;

        index = (int) threadIdx.x < first ? INT_MAX : threadIdx.x - first;
        size  = WARPS * WARP_SIZE - first;
    }
};

// One of K and V on its way from global memory to F16.
template <int D, ggml_type TYPE> struct operand {
    static constexpr int BLOCK_BYTES = TYPE == GGML_TYPE_Q4_0 ? sizeof(block_q4_0) : sizeof(block_q8_0);
    static constexpr int ROW_BYTES   = D / 32 * BLOCK_BYTES;
    static constexpr int PITCH       = D + 8;  // halves; the 8 rows of an ldmatrix fall in different banks

    alignas(16) half tile[KEYS][PITCH];
    alignas(16) char raw[2][KEYS * ROW_BYTES];

#    ifdef AMPERE_MMA_AVAILABLE
    // always ends a copy group, so that the waits can count them
    __device__ void
    fetch(const crew & by, const char * base, int64_t nb_row, const int32_t * rows, int n_kv, int t, int t_end) {
        constexpr int COPY_BYTES = D / 16;  // the alignment that a row has
        constexpr int PER_ROW    = ROW_BYTES / COPY_BYTES;

        for (int i = by.index; t < t_end && i < KEYS * PER_ROW; i += by.size) {
            // a key past the end, or padding, is masked: any row will do
            const int key = min(t * KEYS + i / PER_ROW, n_kv - 1);
            const int row = rows ? max(rows[key], 0) : key;

            const char *   src = base + row * nb_row + i % PER_ROW * COPY_BYTES;
            const uint32_t dst = __cvta_generic_to_shared(raw[t % 2] + i * COPY_BYTES);

            if constexpr (COPY_BYTES == 16) {
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(dst), "l"(src) : "memory");
            } else {
                asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(dst), "l"(src) : "memory");
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    // A thread takes values 8h to 8h + 7 of both halves of a block. A byte ORed into 0x6400 is the half 1024 + byte.
    __device__ void unpack(const crew & by, int t) {
        for (int i = by.index; i < KEYS * D / 16; i += by.size) {
            const int block = i / 2;
            const int h     = i % 2;

            const uint16_t * src  = (const uint16_t *) (raw[t % 2] + block * BLOCK_BYTES);
            const half2      d    = __half2half2(__ushort_as_half(src[0]));
            const half2      bias = __float2half2_rn(TYPE == GGML_TYPE_Q4_0 ? 1032.0f : 1152.0f);

            uint32_t bytes[4];
#        pragma unroll
            for (int step = 0; step < 2; ++step) {
                const int side = step ^ (block / 2 % 2);  // neighbours start on opposite sides, to use all banks

                union {
                    uint32_t u[4];
                    half2    h[4];
                    uint4    all;
                } out;
#        pragma unroll
                for (int e = 0; e < 4; ++e) {
                    if constexpr (TYPE == GGML_TYPE_Q4_0) {
                        bytes[e] = step == 0 ? __byte_perm(src[1 + 4 * h + e], 0, 0x4140) : bytes[e];
                        out.u[e] = (bytes[e] >> 4 * side & 0x000f000f) | 0x64006400;
                    } else {
                        out.u[e] = __byte_perm(src[1 + 8 * side + 4 * h + e], 0, 0x4140) ^ 0x64806480;
                    }
                    out.h[e] = (out.h[e] - bias) * d;
                }
                *(uint4 *) &tile[block / (D / 32)][block % (D / 32) * 32 + 16 * side + 8 * h] = out.all;
            }
        }
    }
#    endif  // AMPERE_MMA_AVAILABLE
};

template <int D, ggml_type TYPE_K, ggml_type TYPE_V> struct attn_shared {
    operand<D, TYPE_K> k;
    operand<D, TYPE_V> v;
};

#    ifdef AMPERE_MMA_AVAILABLE
template <bool TRANSPOSE> __device__ void load_fragments(uint32_t (&b)[4], const half * src) {
    const uint32_t address = __cvta_generic_to_shared(src);
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                     : "r"(address));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                     : "r"(address));
    }
}

static __device__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// F16 sums, as in the other kernels: half the registers, and twice the rate on GeForce cards
static __device__ void mma(uint32_t (&c)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
        : "+r"(c[0]), "+r"(c[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

static __device__ uint32_t pack(float a, float b) {
    const half2 h = __floats2half2_rn(a, b);
    return *(const uint32_t *) &h;
}

static __device__ void prefetch_l1(const void * p) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p));
}

static __device__ void wait_for_older_copies() {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
}
#    endif  // AMPERE_MMA_AVAILABLE

template <int D, ggml_type TYPE_K, ggml_type TYPE_V>
__global__ void __launch_bounds__(WARPS * WARP_SIZE, 1) attn_stretch(const attn_args args) {
#    ifdef AMPERE_MMA_AVAILABLE
    extern __shared__ uint4 shared_bytes[];

    auto & sh = *(attn_shared<D, TYPE_K, TYPE_V> *) shared_bytes;

    const int lane    = threadIdx.x % WARP_SIZE;
    const int warp    = threadIdx.x / WARP_SIZE;
    const int head_kv = blockIdx.y / args.n_chunks;
    const int seq     = blockIdx.z;
    const int seq_kv  = seq / (args.n_seqs / args.n_seqs_kv);
    const int n_rows  = args.n_queries * args.group;
    const int row0    = (blockIdx.y % args.n_chunks * args.chunk_warps + warp) * 16;
    const int n_tiles = (args.n_kv + KEYS - 1) / KEYS;
    const int t_begin = (int64_t) n_tiles * blockIdx.x / gridDim.x;
    const int t_end   = (int64_t) n_tiles * (blockIdx.x + 1) / gridDim.x;

    const bool has_rows = warp < args.chunk_warps && row0 < n_rows;
    const crew movers(args.chunk_warps);

    const char *    k_base = args.k.data + head_kv * args.k.nb_head + seq_kv * args.k.nb_seq;
    const char *    v_base = args.v.data + head_kv * args.v.nb_head + seq_kv * args.v.nb_seq;
    const int32_t * rows   = args.rows ? args.rows + seq * args.rows_stride : nullptr;
    const half *    mask   = (const half *) (args.mask.data + seq % args.n_seqs_mask * args.mask.nb_seq);

    ggml_cuda_pdl_sync();

    sh.k.fetch(movers, k_base, args.k.nb_row, rows, args.n_kv, t_begin, t_end);
    sh.v.fetch(movers, v_base, args.v.nb_row, rows, args.n_kv, t_begin, t_end);
    sh.k.fetch(movers, k_base, args.k.nb_row, rows, args.n_kv, t_begin + 1, t_end);

    uint32_t q[D / 16][4];
    int      mask_row[2];
#        pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row   = min(row0 + lane / 4 + 8 * r, n_rows - 1);
        const int query = row / args.group;
        const int head  = head_kv * args.group + row % args.group;

        const float2 * src =
            (const float2 *) (args.q.data + query * args.q.nb_row + head * args.q.nb_head + seq * args.q.nb_seq);

        mask_row[r] = query * (args.mask.nb_row / sizeof(half));
#        pragma unroll
        for (int d = 0; d < D / 8; ++d) {
            const float2 x = src[4 * d + lane % 4];

            q[d / 2][2 * (d % 2) + r] = pack(x.x * args.scale, x.y * args.scale);
        }
    }

    uint32_t out[D / 8][2] = {};
    float    top[2]        = { -1e30f, -1e30f };  // finite, so that a masked tile gives zeros
    float    sum[2]        = {};

    asm volatile("cp.async.wait_group 2;" ::: "memory");
    __syncthreads();
    sh.k.unpack(movers, t_begin);

    // Each F16 tile is single: V is unpacked while K is used, and the next K while V is used.
    for (int t = t_begin; t < t_end; ++t) {
        float s[KEYS / 8][4];
#        pragma unroll
        for (int n = 0; n < KEYS / 8; ++n) {
#        pragma unroll
            for (int e = 0; e < 4; ++e) {
                const int key = t * KEYS + 8 * n + 2 * (lane % 4) + e % 2;

                s[n][e] = has_rows && key < args.n_kv ? __half2float(mask[mask_row[e / 2] + key]) : -INFINITY;
            }
        }

        wait_for_older_copies();
        sh.v.fetch(movers, v_base, args.v.nb_row, rows, args.n_kv, t + 1, t_end);
        sh.v.unpack(movers, t);

        if (has_rows) {
            prefetch_l1(mask + mask_row[0] + min((t + 1) * KEYS + lane % 4 * 8, args.n_kv - 1));
            prefetch_l1(mask + mask_row[1] + min((t + 1) * KEYS + lane % 4 * 8, args.n_kv - 1));
        }
        if (rows && warp == WARPS - 1) {
            prefetch_l1(rows + min((t + 3) * KEYS + lane, args.n_kv - 1));
        }

        uint32_t p[KEYS / 16][4];
        if (has_rows) {
#        pragma unroll
            for (int d = 0; d < D / 32; ++d) {
#        pragma unroll
                for (int n = 0; n < KEYS / 8; ++n) {
                    uint32_t b[4];
                    load_fragments<false>(b, &sh.k.tile[8 * n + lane % 8][32 * d + lane / 8 * 8]);
                    mma(s[n], q[2 * d], b[0], b[1]);
                    mma(s[n], q[2 * d + 1], b[2], b[3]);
                }
            }

#        pragma unroll
            for (int r = 0; r < 2; ++r) {
                // weights stay under 1/8, which keeps the F16 sums of thousands of keys in range
                float now = top[r];
#        pragma unroll
                for (int n = 0; n < KEYS / 8; ++n) {
                    now = fmaxf(now, fmaxf(s[n][2 * r], s[n][2 * r + 1]) + 2.08f);
                }
                now = warp_reduce_max<4>(now);

                if (__any_sync(0xffffffff, now > top[r])) {
                    const half2 shrink = __float2half2_rn(__expf(top[r] - now));
#        pragma unroll
                    for (int d = 0; d < D / 8; ++d) {
                        *(half2 *) &out[d][r] *= shrink;
                    }
                    sum[r] *= __low2float(shrink);
                    top[r] = now;
                }

#        pragma unroll
                for (int n = 0; n < KEYS / 8; ++n) {
                    const float a = __expf(s[n][2 * r] - now);
                    const float b = __expf(s[n][2 * r + 1] - now);

                    sum[r] += a + b;
                    p[n / 2][2 * (n % 2) + r] = pack(a, b);
                }
            }
        }

        wait_for_older_copies();
        sh.k.fetch(movers, k_base, args.k.nb_row, rows, args.n_kv, t + 2, t_end);
        if (t + 1 < t_end) {
            sh.k.unpack(movers, t + 1);
        }

        if (has_rows) {
#        pragma unroll
            for (int n = 0; n < KEYS / 16; ++n) {
#        pragma unroll
                for (int d = 0; d < D / 16; ++d) {
                    uint32_t b[4];
                    load_fragments<true>(b, &sh.v.tile[16 * n + lane % 16][16 * d + lane / 16 * 8]);
                    mma(out[2 * d], p[n], b[0], b[1]);
                    mma(out[2 * d + 1], p[n], b[2], b[3]);
                }
            }
        }
    }

    ggml_cuda_pdl_lc();

#        pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int   row   = row0 + lane / 4 + 8 * r;
        const float total = warp_reduce_sum<4>(sum[r]);
        if (!has_rows || row >= n_rows) {
            continue;
        }

        const int64_t query = ((int64_t) blockIdx.x * args.n_seqs + seq) * args.n_queries + row / args.group;
        const int64_t index = query * args.n_heads + head_kv * args.group + row % args.group;

        if (lane % 4 == 0) {
            args.stats[index] = make_float2(top[r], total);
        }
#        pragma unroll
        for (int d = 0; d < D / 8; ++d) {
            args.partial[index * (D / 2) + 4 * d + lane % 4] = *(const half2 *) &out[d][r];
        }
    }
#    else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

// a block per row of the result, a thread per pair of its values
__global__ void attn_merge(const half2 * partial, const float2 * stats, int n_splits, float2 * dst) {
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    float top = -INFINITY;
    for (int s = threadIdx.x % WARP_SIZE; s < n_splits; s += WARP_SIZE) {
        top = fmaxf(top, stats[(int64_t) s * gridDim.x + blockIdx.x].x);
    }
    top = warp_reduce_max(top);

    float2 out = make_float2(0.0f, 0.0f);
    float  sum = 0.0f;
#    pragma unroll 8
    for (int s = 0; s < n_splits; ++s) {
        const int64_t index  = (int64_t) s * gridDim.x + blockIdx.x;
        const float2  x      = __half22float2(partial[index * blockDim.x + threadIdx.x]);
        const float   weight = __expf(stats[index].x - top);

        sum += weight * stats[index].y;
        out.x += weight * x.x;
        out.y += weight * x.y;
    }

    const float norm = sum > 0.0f ? 1.0f / sum : 0.0f;

    dst[(int64_t) blockIdx.x * blockDim.x + threadIdx.x] = make_float2(out.x * norm, out.y * norm);
}

template <int D, ggml_type TYPE_K, ggml_type TYPE_V>
void launch(const attn_args & args, dim3 blocks, cudaStream_t stream) {
    constexpr size_t n_bytes = sizeof(attn_shared<D, TYPE_K, TYPE_V>);
    const auto       kernel  = attn_stretch<D, TYPE_K, TYPE_V>;

    CUDA_SET_SHARED_MEMORY_LIMIT(kernel, n_bytes);
    ggml_cuda_kernel_launch(kernel, { blocks, WARPS * WARP_SIZE, n_bytes, stream }, args);
}

template <int D> auto launcher(ggml_type k, ggml_type v) {
    constexpr ggml_type Q4 = GGML_TYPE_Q4_0;
    constexpr ggml_type Q8 = GGML_TYPE_Q8_0;

    return k == Q4 ? (v == Q4 ? launch<D, Q4, Q4> : launch<D, Q4, Q8>) :
                     (v == Q4 ? launch<D, Q8, Q4> : launch<D, Q8, Q8>);
}

static cache_view view_of(const ggml_tensor * t) {
    return { (const char *) t->data, (int64_t) t->nb[1], (int64_t) t->nb[2], (int64_t) t->nb[3] };
}

static bool is_aligned(const ggml_tensor * t, size_t n_bytes) {
    return (t->view_offs | t->nb[1] | t->nb[2] | t->nb[3]) % n_bytes == 0;
}

static float param(const ggml_tensor * dst, int i) {
    float value;
    memcpy(&value, dst->op_params + i, sizeof(value));
    return value;
}

}  // namespace

bool ggml_cuda_fattn_quant_applies(int device, const ggml_tensor * dst) {
    const ggml_tensor * Q    = dst->src[0];
    const ggml_tensor * mask = dst->src[3];
    const int64_t       D    = Q->ne[0];

    for (const ggml_tensor * t : { dst->src[1], dst->src[2] }) {
        if ((t->type != GGML_TYPE_Q4_0 && t->type != GGML_TYPE_Q8_0) || t->ne[0] != D || (D != 128 && D != 256) ||
            !is_aligned(t, D / 16) || t->ne[2] != dst->src[1]->ne[2] || t->ne[3] != dst->src[1]->ne[3]) {
            return false;
        }
    }

    // no sinks, no scales of the cache, no ALiBi, no soft cap
    for (int i = 4; i < GGML_MAX_SRC; ++i) {
        if (dst->src[i] && i != 5) {
            return false;
        }
    }
    if (param(dst, 1) != 0.0f || param(dst, 2) != 0.0f) {
        return false;
    }

    if (!mask || mask->type != GGML_TYPE_F16 || mask->ne[2] != 1 || mask->nb[1] * QUERIES_MAX > INT32_MAX) {
        return false;
    }

    // one query on a short cache is a single kernel's work, which the vector kernel does
    return ampere_mma_available(ggml_cuda_info().devices[device].cc) && Q->type == GGML_TYPE_F32 &&
           is_aligned(Q, sizeof(float2)) && Q->ne[1] <= QUERIES_MAX && (Q->ne[1] > 1 || mask->ne[0] > 2048);
}

void ggml_cuda_fattn_quant(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * Q    = dst->src[0];
    const ggml_tensor * K    = dst->src[1];
    const ggml_tensor * V    = dst->src[2];
    const ggml_tensor * mask = dst->src[3];
    const ggml_tensor * rows = dst->src[5];

    const int D        = Q->ne[0];
    const int n_kv     = rows ? rows->ne[0] : K->ne[1];
    const int group    = Q->ne[2] / K->ne[2];
    const int n_warps  = (Q->ne[1] * group + 15) / 16;
    const int n_chunks = (n_warps + WARPS - 1) / WARPS;

    // One wave that fills the SMs, but two tiles a block at least. No stretch is longer than its F16 sums can bear.
    const int n_tiles  = (n_kv + KEYS - 1) / KEYS;
    const int n_wave   = std::max<int>(1, ggml_cuda_info().devices[ctx.device].nsm / (K->ne[2] * n_chunks * Q->ne[3]));
    const int n_splits = std::max(1, std::min(n_tiles / 2, n_wave * ((n_tiles + 256 * n_wave - 1) / (256 * n_wave))));

    ggml_cuda_pool_alloc<half2>  partial(ctx.pool(), n_splits * ggml_nelements(dst) / 2);
    ggml_cuda_pool_alloc<float2> stats(ctx.pool(), n_splits * ggml_nrows(dst));

    const attn_args args = {
        /*.q           =*/view_of(Q),
        /*.k           =*/view_of(K),
        /*.v           =*/view_of(V),
        /*.mask        =*/view_of(mask),
        /*.rows        =*/rows ? (const int32_t *) rows->data : nullptr,
        /*.rows_stride =*/rows ? (int64_t) (rows->nb[1] / sizeof(int32_t)) : 0,
        /*.partial     =*/partial.get(),
        /*.stats       =*/stats.get(),
        /*.scale       =*/param(dst, 0),
        /*.n_kv        =*/n_kv,
        /*.n_queries   =*/(int) Q->ne[1],
        /*.n_heads     =*/(int) Q->ne[2],
        /*.n_seqs      =*/(int) Q->ne[3],
        /*.n_seqs_kv   =*/(int) K->ne[3],
        /*.n_seqs_mask =*/(int) mask->ne[3],
        /*.group       =*/group,
        /*.n_chunks    =*/n_chunks,
        /*.chunk_warps =*/(n_warps + n_chunks - 1) / n_chunks,
    };

    const auto run = D == 256 ? launcher<256>(K->type, V->type) : launcher<128>(K->type, V->type);
    run(args, dim3(n_splits, K->ne[2] * n_chunks, Q->ne[3]), ctx.stream());

    ggml_cuda_kernel_launch(attn_merge, { (unsigned) ggml_nrows(dst), (unsigned) D / 2, 0, ctx.stream() },
                            (const half2 *) partial.get(), (const float2 *) stats.get(), n_splits,
                            (float2 *) dst->data);
}

#else

bool ggml_cuda_fattn_quant_applies(int, const ggml_tensor *) {
    return false;
}

void ggml_cuda_fattn_quant(ggml_backend_cuda_context &, ggml_tensor *) {
    GGML_ABORT("not compiled in");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && defined(FLASH_ATTN_AVAILABLE)
