#pragma once

// A worker is a warp with 16 rows. This kind multiplies by itself, on any GPU from sm_80.

#include "tile.cuh"

template <int D_> struct attn_tree_worker {
    static constexpr int D = D_;

    using row_t     = attn_tree_row<D>;
    using queries_t = attn_tree_queries<attn_tree_row>;

    // 12 warps leave 168 registers each, for the queries and the sums of a head of 256. Nine hold a tree of 24 nodes with
    // six heads to a KV head, and three loaders then run on the schedulers that have only two of those.
    static constexpr int WARPS       = 12;  // of a block
    static constexpr int WORKERS_MAX = 9;
    static constexpr int GANG        = 1;  // workers that multiply together
    static constexpr int SLOTS       = 4;
    static constexpr int SHARED_MAX  = 98 * 1024;  // what a block gets on a GeForce card

    static constexpr bool HAS_CODE    = true;
    static constexpr int  THREADS_MAX = WARPS * WARP_SIZE;

    static __host__ __device__ int n_warps(int n_rows) { return (n_rows + 15) / 16; }

#ifdef AMPERE_MMA_AVAILABLE
    uint32_t q[D / 16][4];

    static __device__ void become_loader() {}

    static __device__ void become_worker() {}

    // comes between a thread's writes to shared memory and the barrier behind which workers read them
    static __device__ void publish() {}

    // Lane i < 16 names the query of row i, or null.
    __device__ __forceinline__ attn_tree_worker(queries_t * staged, int warp, const float * query, float scale) {
        staged[warp].template pass<D>(q, query, scale);
    }

    __device__ __forceinline__ void score(attn_tree_scores & s, const row_t * keys) const {
        memset(s, 0, sizeof(s));
        attn_tree_score(s, q, keys, [](int) {});
    }

    __device__ __forceinline__ void add(attn_tree_sums<D> & sums, const row_t * values) const { sums.add(values, 0); }
#endif  // AMPERE_MMA_AVAILABLE
};
