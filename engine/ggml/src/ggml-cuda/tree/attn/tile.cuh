#pragma once

// What a warp does with one tile of keys and 16 rows, a row being one head of one token. Every kernel must get the same
// bits from this: no row affects another, and no product is left for the compiler to fuse.
//
// Lane (g, t) = (lane/4, lane%4) holds rows g and g + 8 and columns 2t and 2t + 1 of each MMA fragment.

#include "ggml-cuda/common.cuh"

static constexpr int ATTN_TREE_KEYS = 32;  // of a tile

static constexpr float ATTN_TREE_LOG2_E = 1.44269504f;

// a key or a value in shared memory, two halves to a word, padded so that the 8 rows of an ldmatrix fall in different banks
template <int D> struct attn_tree_row {
    alignas(16) uint32_t words[D / 2 + 4];

#ifdef AMPERE_MMA_AVAILABLE
    // In bytes from the first row: the i-th 8 columns of a row's panel of 64.
    static __device__ uint32_t piece_at(uint32_t row, uint32_t panel, uint32_t i) {
        return row * sizeof(words) + 128 * panel + 16 * i;
    }

    // where a row's n_bytes of quantised blocks wait to be unpacked
    static __device__ uint32_t blocks_at(uint32_t row, uint32_t /*n_bytes*/) { return row * sizeof(words); }
#endif  // AMPERE_MMA_AVAILABLE
};

// of one row, over some of its keys: a key's weight is 2^(score - top)
struct alignas(8) attn_tree_stats {
    float top;
    float sum;  // of the weights
};

#ifdef AMPERE_MMA_AVAILABLE

static __device__ __forceinline__ half2 attn_tree_half2(uint32_t bits) {
    half2 x;
    memcpy((void *) &x, &bits, sizeof(x));
    return x;
}

static __device__ __forceinline__ uint32_t attn_tree_bits(half2 x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof(bits));
    return bits;
}

template <bool TRANSPOSE>
static __device__ __forceinline__ void attn_tree_ldmatrix(uint32_t (&b)[4], uint32_t address) {
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                     : "r"(address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                     : "r"(address)
                     : "memory");
    }
}

static __device__ __forceinline__ void attn_tree_mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// F16 sums, as in flash attention's kernels: half the registers, and twice the rate on GeForce cards
static __device__ __forceinline__ void attn_tree_mma(uint32_t (&c)[2],
                                                     const uint32_t (&a)[4],
                                                     uint32_t b0,
                                                     uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
                 : "+r"(c[0]), "+r"(c[1])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The loads stay a fixed number of steps ahead. Left to itself, the compiler hoists them until it spills.
template <int N_STEPS, typename load_t, typename use_t>
static __device__ __forceinline__ void attn_tree_pipeline(load_t load, use_t use) {
    constexpr int AHEAD = 3;

    uint32_t b[N_STEPS][4];
#    pragma unroll
    for (int i = -AHEAD; i < N_STEPS; ++i) {
        if (i + AHEAD < N_STEPS) {
            load(i + AHEAD, b[i + AHEAD]);
        }
        if (i >= 0) {
            use(i, b[i]);
        }
    }
}

using attn_tree_scores = float[ATTN_TREE_KEYS / 8][4];

#endif  // AMPERE_MMA_AVAILABLE

// Some columns of a warp's queries, scaled. They come through shared memory, since a warp that read its fragments from
// global memory would ask for a quarter of a cache line at a time.
template <template <int> class row_t, int N_COLUMNS = 64> struct attn_tree_queries {
    row_t<N_COLUMNS> rows[16];

#ifdef AMPERE_MMA_AVAILABLE
    using floats = float4[8];

    // N times 64 columns. Lane i < 16 names row i, or null.
    template <int N> static __device__ __forceinline__ void fetch(floats (&x)[N], const float * row) {
        const int lane = threadIdx.x % WARP_SIZE;
#    pragma unroll
        for (int i = 0; i < 8; ++i) {
            const auto * src = (const float4 *) __shfl_sync(0xffffffff, (uint64_t) row, 2 * i + lane / 16);
#    pragma unroll
            for (int n = 0; n < N; ++n) {
                x[n][i] = src ? __ldcg(src + 16 * n + lane % 16) : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
            }
        }
    }

    __device__ __forceinline__ void put(const floats & x, float scale, int panel = 0) {
        const int lane = threadIdx.x % WARP_SIZE;
#    pragma unroll
        for (int i = 0; i < 8; ++i) {
            ((uint2 *) ((char *) rows + rows->piece_at(2 * i + lane / 16, panel, lane % 16 / 2)))[lane % 2] =
                make_uint2(attn_tree_bits(__floats2half2_rn(x[i].x * scale, x[i].y * scale)),
                           attn_tree_bits(__floats2half2_rn(x[i].z * scale, x[i].w * scale)));
        }
    }

    // columns 16d to 16d + 15
    __device__ __forceinline__ void get(uint32_t (&a)[4], int d) const {
        const int lane = threadIdx.x % WARP_SIZE;

        attn_tree_ldmatrix<false>(a, __cvta_generic_to_shared(rows) +
                                         rows->piece_at(lane % 16, d / 4, d % 4 * 2 + lane / 16));
    }

    // Passes D columns through here, and takes the first N steps of 16 into q. The last N_COLUMNS stay.
    template <int D, int N> __device__ __forceinline__ void pass(uint32_t (&q)[N][4], const float * row, float scale) {
        floats x[D / 64];
        fetch(x, row);

#    pragma unroll
        for (int i = 0; i < D / 64; ++i) {
            __syncwarp();
            put(x[i], scale, i % (N_COLUMNS / 64));
            __syncwarp();
#    pragma unroll
            for (int d = 4 * i; d < 4 * i + 4 && d < N; ++d) {
                get(q[d], d % (N_COLUMNS / 16));
            }
        }
    }
#endif  // AMPERE_MMA_AVAILABLE
};

#ifdef AMPERE_MMA_AVAILABLE

// Adds the scores to s. before(d) is called a few steps before q[d] is read.
template <int D, typename before_t>
static __device__ __forceinline__ void attn_tree_score(attn_tree_scores & s,
                                                       const uint32_t (&q)[D / 16][4],
                                                       const attn_tree_row<D> * keys,
                                                       before_t                 before) {
    const int      lane = threadIdx.x % WARP_SIZE;
    const uint32_t mine =
        __cvta_generic_to_shared(keys) + (lane / 16 * 8 + lane % 8) * sizeof(*keys) + lane / 8 % 2 * 16;

    // a step takes 16 columns of one half of the keys
    attn_tree_pipeline<D / 8>(
        [&](int i, uint32_t (&b)[4]) {
            if (i % 2 == 0) {
                before(i / 2);
            }
            attn_tree_ldmatrix<false>(b, mine + i % 2 * 16 * sizeof(*keys) + i / 2 * 32);
        },
        [&](int i, const uint32_t (&b)[4]) {
            attn_tree_mma(s[i % 2 * 2], q[i / 2], b[0], b[1]);
            attn_tree_mma(s[i % 2 * 2 + 1], q[i / 2], b[2], b[3]);
        });
}

// Keys from n_keys on get no weight, but their values must be finite.
static __device__ __forceinline__ void attn_tree_cut(attn_tree_scores & s, int n_keys) {
#    pragma unroll
    for (int n = 0; n < ATTN_TREE_KEYS / 8; ++n) {
#    pragma unroll
        for (int e = 0; e < 4; ++e) {
            s[n][e] = 8 * n + e % 2 < n_keys - 2 * (int) (threadIdx.x % 4) ? s[n][e] : -INFINITY;
        }
    }
}

// The weighted sums of N_COLUMNS of the values, not normalised.
template <int N_COLUMNS> struct attn_tree_sums {
    uint32_t        out[N_COLUMNS / 8][2] = {};
    attn_tree_stats stats[2]              = { { -1e30f, 0.0f }, { -1e30f, 0.0f } };

    uint32_t p[ATTN_TREE_KEYS / 16][4];  // the weights, from weigh() to add()

    // Weights stay under 1/8, which keeps the F16 sums of thousands of keys in range. top is a whole number, so it
    // seldom rises, and then the sums shrink without rounding.
    __device__ __forceinline__ void weigh(const attn_tree_scores & s) {
        float best[2];
#    pragma unroll
        for (int r = 0; r < 2; ++r) {
            best[r] = fmaxf(s[0][2 * r], s[0][2 * r + 1]);
#    pragma unroll
            for (int n = 1; n < ATTN_TREE_KEYS / 8; ++n) {
                best[r] = fmaxf(best[r], fmaxf(s[n][2 * r], s[n][2 * r + 1]));
            }
            best[r] += 3.0f;
        }

        if (__any_sync(0xffffffff, best[0] > stats[0].top || best[1] > stats[1].top)) {
#    pragma unroll
            for (int r = 0; r < 2; ++r) {
                const float top    = fmaxf(stats[r].top, ceilf(warp_reduce_max<4>(best[r])));
                const float shrink = exp2f(stats[r].top - top);
#    pragma unroll
                for (int d = 0; d < N_COLUMNS / 8; ++d) {
                    out[d][r] = attn_tree_bits(attn_tree_half2(out[d][r]) * __float2half2_rn(shrink));
                }
                stats[r] = { top, stats[r].sum * shrink };
            }
        }

#    pragma unroll
        for (int n = 0; n < ATTN_TREE_KEYS / 8; ++n) {
#    pragma unroll
            for (int r = 0; r < 2; ++r) {
                p[n / 2][2 * (n % 2) + r] = attn_tree_bits(
                    __floats2half2_rn(exp2f(s[n][2 * r] - stats[r].top), exp2f(s[n][2 * r + 1] - stats[r].top)));
            }
        }

        // a product with ones sums the weights as they were rounded
        float sum[4] = { stats[0].sum, 0.0f, stats[1].sum, 0.0f };
#    pragma unroll
        for (int n = 0; n < ATTN_TREE_KEYS / 16; ++n) {
            attn_tree_mma(sum, p[n], 0x3c003c00, 0x3c003c00);
        }
        stats[0].sum = sum[0];
        stats[1].sum = sum[2];
    }

    template <int D> __device__ __forceinline__ void add(const attn_tree_row<D> * values, int column) {
        const int      lane = threadIdx.x % WARP_SIZE;
        const uint32_t mine =
            __cvta_generic_to_shared(values) + lane % 16 * sizeof(*values) + lane / 16 * 16 + 2 * column;

        constexpr int ACROSS = N_COLUMNS / 16;

        attn_tree_pipeline<2 * ACROSS>(
            [&](int i, uint32_t (&b)[4]) {
                attn_tree_ldmatrix<true>(b, mine + i / ACROSS * 16 * sizeof(*values) + i % ACROSS * 32);
            },
            [&](int i, const uint32_t (&b)[4]) {
                attn_tree_mma(out[i % ACROSS * 2], p[i / ACROSS], b[0], b[1]);
                attn_tree_mma(out[i % ACROSS * 2 + 1], p[i / ACROSS], b[2], b[3]);
            });
    }

    // In memory, word w of piece i of a row has the columns 32*(i/4) + 8*w + 2*(i%4) and the next.
    __device__ __forceinline__ void store(int r, uint4 * pieces) const {
#    pragma unroll
        for (int j = 0; j < N_COLUMNS / 32; ++j) {
            pieces[4 * j + threadIdx.x % 4] =
                make_uint4(out[4 * j][r], out[4 * j + 1][r], out[4 * j + 2][r], out[4 * j + 3][r]);
        }
    }

    __device__ __forceinline__ void load(int r, const uint4 * pieces) {
#    pragma unroll
        for (int j = 0; j < N_COLUMNS / 32; ++j) {
            const uint4 piece = pieces[4 * j + threadIdx.x % 4];

            out[4 * j][r]     = piece.x;
            out[4 * j + 1][r] = piece.y;
            out[4 * j + 2][r] = piece.z;
            out[4 * j + 3][r] = piece.w;
        }
    }
};

#endif  // AMPERE_MMA_AVAILABLE
