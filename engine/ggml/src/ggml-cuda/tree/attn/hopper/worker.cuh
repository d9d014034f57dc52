#pragma once

// Workers that multiply in groups of four, with Hopper's warpgroup MMAs. Those read a tile once for 64 rows, and have
// nearly twice the rate. They round as a warp's MMAs do, so both kinds of worker give the same bits.

#include "../tile.cuh"
#include "../../hopper/ptx.cuh"

// The attn_tree_row of those MMAs. Eight rows lie together, in panels of 64 columns with the swizzle of 128
// bytes. The first is aligned to 1024 bytes.
template <int D> struct attn_tree_swizzled_row {
    alignas(16) uint32_t words[D / 2];

#ifdef AMPERE_MMA_AVAILABLE
    static __device__ uint32_t piece_at(uint32_t row, uint32_t panel, uint32_t i) {
        return row / 8 * 8 * sizeof(words) + 1024 * panel + row % 8 * 128 + (i ^ row % 8) * 16;
    }

    static __device__ uint32_t blocks_at(uint32_t row, uint32_t n_bytes) {
        return row / 8 * 8 * sizeof(words) + row % 8 * n_bytes;
    }
#endif  // AMPERE_MMA_AVAILABLE
};

// See attn_tree_worker for what the members mean.
struct attn_tree_group_worker {
    static constexpr int D = 256;

    using row_t     = attn_tree_swizzled_row<D>;
    using queries_t = attn_tree_queries<attn_tree_swizzled_row, D / 2>;

    static constexpr int WARPS       = 16;
    static constexpr int WORKERS_MAX = 12;
    static constexpr int GANG        = 4;
    static constexpr int SLOTS       = 8;
    static constexpr int SHARED_MAX  = 224 * 1024;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    static constexpr bool HAS_CODE = true;
#else
    static constexpr bool HAS_CODE = false;
#endif  // __CUDA_ARCH_FEAT_SM90_ALL

    static constexpr int THREADS_MAX = HAS_CODE ? WARPS * WARP_SIZE : WARP_SIZE;  // see hopper_has_code

    static __host__ __device__ int n_warps(int n_rows) { return (n_rows + 63) / 64 * GANG; }

    // Whether to take a kernel with these workers. Over a few keys, the other kind is as fast.
    template <auto kernel> static bool serves(int device, int64_t head_size, int64_t n_keys) {
        if (head_size != D || n_keys <= 512 || !hopper_has_code<kernel>(device)) {
            return false;
        }
        static std::once_flag once;
        std::call_once(once, [] { GGML_LOG_DEBUG("attention uses warpgroup MMAs\n"); });
        return true;
    }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // Three groups of workers leave the loaders 56 registers. An MMA's operands start at the 25th, which leaves room for
    // 11 of the queries' 16 steps. The MMAs read the others where they were staged.
    static constexpr int REGISTERS = 152;
    static constexpr int HELD      = 11;

    uint32_t          q[HELD][4];
    const queries_t * q_staged;  // of the group

    // of the rows, from a step of 16 columns on
    template <int N> static __device__ uint64_t descriptor(const attn_tree_swizzled_row<N> * rows, int step = 0) {
        return hopper_descriptor<8 * sizeof(*rows)>(rows) + rows->piece_at(0, step / 4, step % 4 * 2) / 16;
    }

    static __device__ void become_loader() { hopper_registers_down_to<512 - 3 * REGISTERS>(); }

    static __device__ void become_worker() { hopper_registers_up_to<REGISTERS>(); }

    static __device__ void publish() { hopper_fence_shared(); }

    __device__ __forceinline__ attn_tree_group_worker(queries_t * staged, int warp, const float * query, float scale) :
        q_staged(staged + warp / GANG * GANG) {
        staged[warp].pass<D>(q, query, scale);
        publish();
        asm volatile("bar.sync %0, %1;" : : "r"(1 + warp / GANG), "n"(GANG * WARP_SIZE) : "memory");
    }

    __device__ __forceinline__ void score(attn_tree_scores & s, const row_t * keys) const {
        auto & c = (float (&)[ATTN_TREE_KEYS / 2]) s;

        hopper_mma_begin();
#    pragma unroll
        for (int d = 0; d < D / 16; ++d) {
            if (d < HELD) {
                hopper_mma(c, make_uint4(q[d][0], q[d][1], q[d][2], q[d][3]), descriptor(keys, d), d > 0);
            } else {
                hopper_mma(c, descriptor(q_staged->rows, d - D / 32), descriptor(keys, d));
            }
        }
        hopper_mma_commit();
        hopper_mma_wait<0>();
        hopper_pin(c);
    }

    __device__ __forceinline__ void add(attn_tree_sums<D> & sums, const row_t * values) const {
        auto & c = (uint32_t (&)[D / 4]) sums.out;

        hopper_pin(c);
        hopper_pin(sums.p[0]);
        hopper_pin(sums.p[1]);
        hopper_mma_begin();
#    pragma unroll
        for (int n = 0; n < ATTN_TREE_KEYS / 16; ++n) {
            hopper_mma_transposed(c, sums.p[n], descriptor(values) + 16 * n * sizeof(row_t) / 16);
        }
        hopper_mma_commit();
        hopper_mma_wait<0>();
        hopper_pin(c);
    }
#endif  // __CUDA_ARCH_FEAT_SM90_ALL
};
