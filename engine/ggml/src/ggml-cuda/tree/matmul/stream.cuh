#pragma once

// The pipeline that takes one CUDA block's run of units through shared memory, for matrices and for experts alike.

#include "dot.cuh"
#include "stages.cuh"

// On an SM 8 warps multiply. On an H100 they are two blocks that also load, and a warp's two MMA tiles share each load of
// activations. Elsewhere they are one block, with one tile a warp and with loaders of their own.
static constexpr __host__ __device__ int mmq_batch_nwarps(const int arch) {
    return arch == GGML_CUDA_CC_HOPPER ? MMQ_BATCH_LOAD_WARPS : 8 + MMQ_BATCH_LOAD_WARPS;
}

#ifdef __CUDA_ARCH__
static constexpr int MMQ_BATCH_NTHREADS = mmq_batch_nwarps(__CUDA_ARCH__) * WARP_SIZE;
#else
static constexpr int MMQ_BATCH_NTHREADS = WARP_SIZE;  // the host asks mmq_batch_block_dims
#endif  // __CUDA_ARCH__

static constexpr bool MMQ_BATCH_HAS_LOADERS = MMQ_BATCH_NTHREADS > MMQ_BATCH_LOAD_THREADS;
static constexpr int  MMQ_BATCH_NWORKERS    = MMQ_BATCH_NTHREADS - MMQ_BATCH_HAS_LOADERS * MMQ_BATCH_LOAD_THREADS;

static dim3 mmq_batch_block_dims(const int device) {
    return dim3(WARP_SIZE, mmq_batch_nwarps(ggml_cuda_highest_compiled_arch(ggml_cuda_info().devices[device].cc)), 1);
}

#ifdef AMPERE_MMA_AVAILABLE

static constexpr int MMQ_BATCH_WARP_TILES = MMQ_BATCH_TILE_ROWS / (16 * MMQ_BATCH_NWORKERS / WARP_SIZE);

// The units from unit k0 of tile0 on. A tile has nk.
struct mmq_batch_span {
    int nk;
    int tile0;
    int k0;
    int nunits;
};

// A unit of a span.
struct mmq_batch_position {
    int tile;
    int k;

    __device__ void advance(const int nk) {
        if (++k == nk) {
            k = 0;
            ++tile;
        }
    }
};

// The first of the lane's rows in a tile; with acc[m], the next row is its second.
template <int warp_tiles = MMQ_BATCH_WARP_TILES> static __device__ __forceinline__ int mmq_batch_lane_row(const int m) {
    return 16 * (warp_tiles * threadIdx.y + m) + threadIdx.x / 4 * 2;
}

// Shared memory holds a factor for each column, the type's code book, and a ring of stages with one unit of x and of y
// each. What differs between matrices and experts comes from `work`:
//
//   ngroups, nfactors                       constants
//   tile(i)                                 an mmq_batch_tile
//   load_y<unit>(dst, i, k)                 starts the copy of [run][group] for unit k of tile i
//   load_factors(factors)
//   store(acc, factors, i, is_whole)        takes the sums of tile i, or of the block's part of it
template <ggml_type type, typename work_t>
static __device__ __forceinline__ void mmq_batch_stream(const mmq_batch_matrix & mat,
                                                        const mmq_batch_span &   span,
                                                        const work_t &           work) {
    extern __shared__ __align__(128) int4 mmq_batch_smem[];

    using unit = mmq_batch_unit<type>;
    using grid = mmq_batch_grid<type>;
    using y_t  = typename unit::y_t;

    using handover_t = mmq_batch_handover<MMQ_BATCH_NWORKERS>;

    constexpr int nbytes_fixed = GGML_PAD(sizeof(handover_t) + sizeof(float) * (work_t::nfactors + grid::size), 128);
    constexpr int nbytes_stage = unit::nbytes_tile + unit::nruns * work_t::ngroups * sizeof(y_t);
    constexpr int nfit         = (MMQ_BATCH_NBYTES_SHARED - nbytes_fixed) / nbytes_stage;
    constexpr int nstages      = nfit < handover_t::max_stages ? nfit : handover_t::max_stages;
    static_assert(nstages >= 2, "one stage loads while another is in use");

    handover_t &   handover  = *(handover_t *) mmq_batch_smem;
    float *        factors   = (float *) (&handover + 1);
    uint32_t *     code_book = (uint32_t *) (factors + work_t::nfactors);
    char *         stages    = (char *) mmq_batch_smem + nbytes_fixed;
    const uint32_t ring_32   = ggml_cuda_cvta_generic_to_shared(stages);

    const auto load_x = [&](const int stage, const mmq_batch_position & p) {
        mmq_batch_load_x(ring_32 + stage * nbytes_stage, work.tile(p.tile), p.k, unit::of(mat, p.k));
    };
    const auto load_y = [&](const int stage, const mmq_batch_position & p) {
        work.template load_y<unit>(ring_32 + stage * nbytes_stage + unit::nbytes_tile, p.tile, p.k);
    };

    // With programmatic dependent launch, the weights load while the kernels that make y still run.
    const int nearly = __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && mat.constant ? min(nstages, span.nunits) : 0;

    mmq_batch_position next = { span.tile0, span.k0 };

    const auto load_early = [&] {
        mmq_batch_position early = next;
#    pragma unroll 1
        for (int stage = 0; stage < nearly; ++stage) {
            load_x(stage, early);
            early.advance(span.nk);
        }
    };
    const auto load_next = [&](const int stage, const int i) {
        if (i >= nearly) {
            load_x(stage, next);
        }
        load_y(stage, next);
        next.advance(span.nk);
    };

    mmq_batch_ring<nstages> ring;
    if constexpr (!MMQ_BATCH_HAS_LOADERS) {
        load_early();
    } else if (handover.begin_and_is_loader()) {
        load_early();
        ggml_cuda_pdl_sync();
        ggml_cuda_pdl_lc();
#    pragma unroll 1
        for (int i = 0; i < span.nunits; ++i, ring.advance()) {
            handover.wait_until_free(ring);
            load_next(ring.index, i);
            handover.fill(ring.index);
        }
        cp_async_wait_all();
        return;
    }

    if constexpr (grid::size > 0) {
        for (int i = mmq_batch_thread(); i < grid::size; i += MMQ_BATCH_NWORKERS) {
            code_book[i] = grid::entry(i);
        }
    }
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    if constexpr (!MMQ_BATCH_HAS_LOADERS) {
#    pragma unroll 1
        for (int i = 0; i < nstages; ++i) {
            if (i < span.nunits) {
                load_next(i, i);
            }
            cp_async_commit_group();
        }
    }
    work.load_factors(factors);
    if constexpr (MMQ_BATCH_HAS_LOADERS) {
        handover.sync_workers();
    }

    float acc[MMQ_BATCH_WARP_TILES][work_t::ngroups][4] = {};

    mmq_batch_position now = { span.tile0, span.k0 };
#    pragma unroll 1
    for (int i = 0; i < span.nunits; ++i, ring.advance()) {
        if constexpr (MMQ_BATCH_HAS_LOADERS) {
            handover.wait_until_full(ring);
        } else if (i == 0) {
            cp_async_wait_group<nstages - 1>();
            __syncthreads();
        } else {
            // The barrier says both that this unit has arrived and that the stage of the last one is free.
            cp_async_wait_group<nstages - 2>();
            __syncthreads();
            if (i - 1 + nstages < span.nunits) {
                load_next(ring.before(), i - 1 + nstages);
            }
            cp_async_commit_group();
        }

        const char * data = stages + ring.index * nbytes_stage;

        mmq_batch_row<type> rows[MMQ_BATCH_WARP_TILES][2];
#    pragma unroll
        for (int m = 0; m < MMQ_BATCH_WARP_TILES; ++m) {
            const char * tile = data + 8 * (MMQ_BATCH_WARP_TILES * threadIdx.y + m) * unit::stride_pair;

            rows[m][0] = { tile, code_book, unit::of(mat, now.k), 0 };
            rows[m][1] = { tile, code_book, unit::of(mat, now.k), 1 };
        }
        mmq_batch_dot(acc, rows, (const y_t *) (data + unit::nbytes_tile));
        if constexpr (MMQ_BATCH_HAS_LOADERS) {
            handover.release(ring.index);
        }

        const bool ends_tile = now.k + 1 == span.nk;
        if (ends_tile || i + 1 == span.nunits) {
            float sums[MMQ_BATCH_WARP_TILES][work_t::ngroups][4];
#    pragma unroll
            for (int m = 0; m < MMQ_BATCH_WARP_TILES; ++m) {
#    pragma unroll
                for (int j = 0; j < 4 * work_t::ngroups; ++j) {
                    sums[m][j / 4][j % 4] = acc[m][j / 4][j % 4] * mmq_batch_dot_factor<type>();
                    acc[m][j / 4][j % 4]  = 0.0f;
                }
            }
            work.store(sums, factors, now.tile, ends_tile && i + 1 >= span.nk);
        }
        now.advance(span.nk);
    }
}

#endif  // AMPERE_MMA_AVAILABLE
