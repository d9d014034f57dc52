#pragma once

// Copies from global to shared memory. In every kernel four warps start them.

#include "ggml-cuda/cp-async.cuh"
#include "unit.cuh"

static constexpr int MMQ_BATCH_LOAD_WARPS   = 4;
static constexpr int MMQ_BATCH_LOAD_THREADS = MMQ_BATCH_LOAD_WARPS * WARP_SIZE;

// All that a block can have on GeForce GPUs.
static constexpr int MMQ_BATCH_NBYTES_SHARED = 99 * 1024;

#ifdef AMPERE_MMA_AVAILABLE

// Fetching whole lines reads 3% more, as some leave L2 before the next unit's turn. Only Hopper has that to spare.
#    if __CUDA_ARCH__ == GGML_CUDA_CC_HOPPER
#        define MMQ_BATCH_PREFETCH ".L2::128B"
#    else
#        define MMQ_BATCH_PREFETCH ""
#    endif

// The rows of a tile in global memory.
struct mmq_batch_tile {
    const char * x;
    int          nrows;  // those that exist; may be more than a tile's
};

static __device__ __forceinline__ int mmq_batch_thread() {
    return threadIdx.y * WARP_SIZE + threadIdx.x;
}

// The loaders are whole warps in a row, anywhere in their block.
static __device__ __forceinline__ int mmq_batch_loader() {
    return mmq_batch_thread() % MMQ_BATCH_LOAD_THREADS;
}

// The factors of the RMS norm for ncols columns from col0, by whole warps in a row. ncols is a multiple of 8.
template <int nthreads>
static __device__ __forceinline__ void mmq_batch_norm_factors(float *             factors,
                                                              const mmq_batch_y & y,
                                                              const int           col0,
                                                              const int           ncols) {
    const int t = threadIdx.x % 4;
    for (int col = mmq_batch_thread() % nthreads / 4; col < ncols; col += nthreads / 4) {
        float factor = 1.0f;
        if (y.squares) {
            const int n   = y.nvalues / QK_K;
            float     sum = 0.0f;
#    pragma unroll 8
            for (int i = t; i < n; i += 4) {
                sum += y.squares[(col0 + col) * n + i];
            }
            factor = rsqrtf(warp_reduce_sum<4>(sum) / y.nvalues + y.eps);
        }
        if (t == 0) {
            factors[col] = factor;
        }
    }
}

// A thread copies the same chunk of every rows_per_copy-th row of a unit, and no row is shared between warps.
template <ggml_type type> struct mmq_batch_chunk_of {
    using unit = mmq_batch_unit<type>;

    static constexpr int rows_per_warp = WARP_SIZE / unit::nchunks & (unit::period == 8 ? ~1 : ~0);
    static constexpr int rows_per_copy = rows_per_warp * MMQ_BATCH_LOAD_WARPS;
    static_assert(rows_per_copy % unit::period == 0, "a thread's rows are placed alike");

    const int       row0  = threadIdx.y % MMQ_BATCH_LOAD_WARPS * rows_per_warp + threadIdx.x / unit::nchunks;
    const int       chunk = threadIdx.x % unit::nchunks;
    const uintptr_t start;  // of the unit in that row

    __device__ mmq_batch_chunk_of(const mmq_batch_tile & tile, const int k, const int stride) :
        start(uintptr_t(tile.x + row0 * stride + k * unit::nbytes)) {}

    __device__ uintptr_t address() const { return (start & ~uintptr_t(15)) + 16 * chunk; }

    // Whether its cache line goes on into the next unit.
    __device__ bool is_in_last_line() const { return uint32_t(address() | 127) - uint32_t(start) >= unit::nbytes; }
};

// Starts the copy of unit k of a tile to the stage at the shared address dst.
template <int nrows = MMQ_BATCH_TILE_ROWS, ggml_type type>
static __device__ __forceinline__ void mmq_batch_load_x(const uint32_t               dst,
                                                        const mmq_batch_tile &       tile,
                                                        const int                    k,
                                                        const mmq_batch_unit<type> & x) {
    using unit = mmq_batch_unit<type>;

    const mmq_batch_chunk_of<type> mine(tile, k, x.stride);

    constexpr int rows_per_warp = mmq_batch_chunk_of<type>::rows_per_warp;
    constexpr int rows_per_copy = mmq_batch_chunk_of<type>::rows_per_copy;

    const int      row0 = mine.row0;
    const char *   src  = (const char *) mine.address();
    const uint32_t to   = dst + (x.offset(row0) & ~15) + 16 * mine.chunk;

    // Each weight is read once: it should not push the activations and the partial sums out of L2.
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));

    const auto copy = [&](const int row) {
        asm volatile("cp.async.cg.shared.global.L2::cache_hint" MMQ_BATCH_PREFETCH " [%0], [%1], 16, %2;"
                     :
                     : "r"((to ^ x.swizzle(row0 + row % 16)) + row / 2 * unit::stride_pair),
                       "l"(src + int64_t(row) * int(x.stride)), "l"(policy));
    };

    // A row that starts early in its first chunk may end before the last.
    if (threadIdx.x >= rows_per_warp * unit::nchunks ||
        (unit::skewed && 16 * mine.chunk >= int(mine.start % 16) + unit::nbytes)) {
        return;
    }
    if (tile.nrows >= nrows) {
#    pragma unroll
        for (int row = 0; row < nrows; row += rows_per_copy) {
            if (row + rows_per_copy <= nrows || row0 + row < nrows) {
                copy(row);
            }
        }
    } else {
        // The missing rows keep whatever shared memory held: their results go nowhere.
#    pragma unroll 1
        for (int row = 0; row0 + row < tile.nrows; row += rows_per_copy) {
            copy(row);
        }
    }
}

// Starts the copy of contiguous bytes to the shared address dst.
template <int nbytes> static __device__ __forceinline__ void mmq_batch_load_run(const uint32_t dst, const void * src) {
    const int offset = 16 * mmq_batch_loader();
#    pragma unroll
    for (int i = 0; i < nbytes; i += 16 * MMQ_BATCH_LOAD_THREADS) {
        if (i + 16 * MMQ_BATCH_LOAD_THREADS <= nbytes || i + offset < nbytes) {
            cp_async_cg_16<0>(dst + offset + i, (const char *) src + offset + i);
        }
    }
}

#endif  // AMPERE_MMA_AVAILABLE
