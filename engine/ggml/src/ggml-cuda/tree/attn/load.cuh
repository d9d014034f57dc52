#pragma once

// How a warp brings listed cells of an F16, Q8_0 or Q4_0 cache into shared memory, as F16.

#include "tile.cuh"
#include "../ptx.cuh"

static bool attn_tree_is_aligned(const ggml_tensor * t, size_t n_bytes) {
    return (t->view_offs | t->nb[1] | t->nb[2] | t->nb[3]) % n_bytes == 0;
}

// one of K and V
struct attn_tree_cache {
    const char * data;
    int64_t      nb_head;
    uint32_t     nb_cell;
    ggml_type    type;

    // i_head and i_cell say which of the tensor's dimensions those are
    static attn_tree_cache of(const ggml_tensor * t, int i_head, int i_cell) {
        return { (const char *) t->data, (int64_t) t->nb[i_head], (uint32_t) t->nb[i_cell], t->type };
    }

    static bool takes(const ggml_tensor * t, int i_cell) {
        const int64_t D            = t->ne[0];
        const bool    is_quantized = t->type == GGML_TYPE_Q8_0 || t->type == GGML_TYPE_Q4_0;

        return (D == 64 || D == 128 || D == 256) && (is_quantized || t->type == GGML_TYPE_F16) &&
               attn_tree_is_aligned(t, is_quantized ? D / 16 : 16) && t->nb[i_cell] <= UINT32_MAX;
    }
};

#ifdef AMPERE_MMA_AVAILABLE

// Eight lanes take a row. Each address is one of the lane's few plus a constant, since the loaders are bound by their instructions.
template <int N_KEYS, int ROW_BYTES, int COPY_BYTES, template <int> class row_t, int D>
static __device__ __forceinline__ void attn_tree_copy(row_t<D> *   rows,
                                                      const char * head,
                                                      uint32_t     nb_cell,
                                                      uint32_t     cell) {
    constexpr int  PER_ROW = ROW_BYTES / COPY_BYTES;
    constexpr bool IS_F16  = ROW_BYTES == D * sizeof(half);

    const uint32_t mine = threadIdx.x % 8;

#    pragma unroll
    for (int first = 0; first < N_KEYS; first += 4) {
        const uint32_t row = first % 8 + threadIdx.x % WARP_SIZE / 8;  // among eight

        const char * src =
            head + mine * COPY_BYTES + (uint64_t) __shfl_sync(0xffffffff, cell, first / 8 * 8 + row) * nb_cell;
        const uint32_t dst =
            __cvta_generic_to_shared(rows + first / 8 * 8) +
            (IS_F16 ? rows->piece_at(row, 0, mine) : rows->blocks_at(row, ROW_BYTES) + mine * COPY_BYTES);

#    pragma unroll
        for (int i = 0; i < PER_ROW; i += 8) {
            const uint32_t to = dst + (IS_F16 ? rows->piece_at(0, i / 8, 0) : i * COPY_BYTES);

            if (i + mine < PER_ROW) {
                if constexpr (COPY_BYTES == 16) {
                    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(src + i * COPY_BYTES)
                                 : "memory");
                } else {
                    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(src + i * COPY_BYTES),
                                 "n"(COPY_BYTES)
                                 : "memory");
                }
            }
        }
    }
}

// Starts to copy cells of one head, as they are. Lane i names the cell of row i.
template <int N_KEYS, template <int> class row_t, int D>
static __device__ __forceinline__ void attn_tree_fetch(row_t<D> *              rows,
                                                       const attn_tree_cache & cache,
                                                       int                     head_kv,
                                                       int                     cell) {
    const char * head = cache.data + head_kv * cache.nb_head;

    // a quantised head is aligned to D/16 bytes
    if (cache.type == GGML_TYPE_F16) {
        attn_tree_copy<N_KEYS, D * sizeof(half), 16>(rows, head, cache.nb_cell, cell);
    } else if (cache.type == GGML_TYPE_Q8_0) {
        attn_tree_copy<N_KEYS, D / QK8_0 * sizeof(block_q8_0), D / 16>(rows, head, cache.nb_cell, cell);
    } else {
        attn_tree_copy<N_KEYS, D / QK4_0 * sizeof(block_q4_0), D / 16>(rows, head, cache.nb_cell, cell);
    }
}

// Asks L2 for one head of the lane's cell.
template <int D>
static __device__ __forceinline__ void attn_tree_prefetch(const attn_tree_cache & cache, int head_kv, uint32_t cell) {
    const char * row     = cache.data + head_kv * cache.nb_head + (uint64_t) cell * cache.nb_cell;
    const int    n_bytes = cache.type == GGML_TYPE_F16  ? D * sizeof(half) :
                           cache.type == GGML_TYPE_Q8_0 ? D / QK8_0 * sizeof(block_q8_0) :
                                                          D / QK4_0 * sizeof(block_q4_0);

#    pragma unroll
    for (int i = 0; i < D * (int) sizeof(half); i += 128) {
        if (i < n_bytes) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(row + i));
        }
    }
}

// In place. A lane takes two blocks, which are an odd number of whole words, and eight neighbours take eight keys: that
// spreads both the loads and the stores over the banks.
template <typename block, int N_KEYS, template <int> class row_t, int D>
static __device__ __forceinline__ void attn_tree_unpack(row_t<D> * rows) {
    constexpr int N_PAIRS = D / 64;
    constexpr int N_WORDS = 2 * sizeof(block) / sizeof(uint32_t);

    static_assert(N_KEYS * N_PAIRS % WARP_SIZE == 0);

    const uint32_t key  = threadIdx.x % WARP_SIZE / (8 * N_PAIRS) * 8 + threadIdx.x % 8;
    const uint32_t pair = threadIdx.x / 8 % N_PAIRS;

#    pragma unroll
    for (int first = 0; first < N_KEYS; first += WARP_SIZE / N_PAIRS, rows += WARP_SIZE / N_PAIRS) {
        const auto * blocks = (const uint32_t *) ((char *) rows + rows->blocks_at(key, 2 * N_PAIRS * sizeof(block)));

        uint32_t words[N_WORDS];
#    pragma unroll
        for (int w = 0; w < N_WORDS; ++w) {
            words[w] = blocks[pair * N_WORDS + w];
        }
        __syncwarp();

#    pragma unroll
        for (int b = 0; b < 2; ++b) {
            const int   start = b * N_WORDS;  // in units of two bytes
            const half2 d     = attn_tree_half2(__byte_perm(words[start / 2], 0, start % 2 ? 0x3232 : 0x1010));

            uint32_t values[16];
#    pragma unroll
            for (int j = 0; j < N_WORDS - 1; ++j) {
                // a byte under 0x64 is the half 1024 + byte
                const int      at  = start + 1 + j;
                const uint32_t two = __byte_perm(words[at / 2], 0, at % 2 ? 0x4342 : 0x4140);

                if constexpr (std::is_same_v<block, block_q8_0>) {
                    values[j] = attn_tree_bits((attn_tree_half2(two ^ 0x64806480) - __float2half2_rn(1152.0f)) * d);
                } else {
                    const half2 low =
                        attn_tree_half2(mmq_batch_and_or(two, 0x000f000f, 0x64006400)) - __float2half2_rn(1032.0f);
                    const half2 high = __hfma2(attn_tree_half2(mmq_batch_and_or(two, 0x00f000f0, 0x64006400)),
                                               __float2half2_rn(1.0f / 16), __float2half2_rn(-72.0f));

                    values[j]     = attn_tree_bits(low * d);
                    values[j + 8] = attn_tree_bits(high * d);
                }
            }

#    pragma unroll
            for (int j = 0; j < 4; ++j) {
                *(uint4 *) ((char *) rows + rows->piece_at(key, pair, 4 * b + j)) =
                    make_uint4(values[4 * j], values[4 * j + 1], values[4 * j + 2], values[4 * j + 3]);
            }
        }
    }
}

// Waits for all that the warp has fetched, and leaves F16 in `rows`.
template <int N_KEYS, template <int> class row_t, int D>
static __device__ __forceinline__ void attn_tree_widen(row_t<D> * rows, ggml_type type) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();

    if (type == GGML_TYPE_Q8_0) {
        attn_tree_unpack<block_q8_0, N_KEYS>(rows);
    } else if (type == GGML_TYPE_Q4_0) {
        attn_tree_unpack<block_q4_0, N_KEYS>(rows);
    }
}

#endif  // AMPERE_MMA_AVAILABLE
