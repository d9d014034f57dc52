// Wide products on Hopper. Each of 8 warps widens 16 rows of weights to F16 in its registers, from where warpgroup MMAs
// multiply them with up to 256 columns of activations in shared memory, into F32 sums. These consumers have few cycles to
// spare, so 4 more warps fetch both operands for them.

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "../stream.cuh"
#    include "../../hopper/ptx.cuh"
#    include "wide-schedule.cuh"
#    include "widen.cuh"

#    include <mutex>
#    include <tuple>

static_assert(MMQ_BATCH_LOAD_WARPS % 4 == 0, "the producers give up registers, which move by whole warpgroups");

static constexpr int MMQ_WIDE_NWARPS   = MMQ_BATCH_TILE_ROWS / 16;
static constexpr int MMQ_WIDE_NTHREADS = (MMQ_BATCH_LOAD_WARPS + MMQ_WIDE_NWARPS) * WARP_SIZE;
static constexpr int MMQ_WIDE_NSTAGES  = 5;
static constexpr int MMQ_WIDE_NSUMS    = 16 * MMQ_WIDE_TILE_COLS / WARP_SIZE;  // per thread, at most

template <ggml_type type> struct mmq_wide_shared {
    using unit = mmq_batch_unit<type>;

    static constexpr int stages_per_unit = unit::nvalues / mmq_wide_y_stage::nvalues;

    // As many units as the stages reach into.
    static constexpr int nbuffers = 1 + (MMQ_WIDE_NSTAGES - 1) / stages_per_unit;

    mmq_wide_y_stage y[MMQ_WIDE_NSTAGES];
    char             x[nbuffers][unit::nbytes_tile];
    uint32_t         grid[type == GGML_TYPE_Q8_0 ? 4 : 512];  // the type's code book

    uint64_t y_full[MMQ_WIDE_NSTAGES];
    uint64_t y_empty[MMQ_WIDE_NSTAGES];
    uint64_t x_full[nbuffers];
    uint64_t x_empty[nbuffers];
};

// What one warp leaves of a tile that the next worker continues.
struct mmq_wide_partial {
    float4 sums[MMQ_WIDE_NSUMS / 4][WARP_SIZE];
};

struct mmq_wide_f16_args {
    mmq_batch_matrix   matrices[MMQ_BATCH_MAX_MATRICES];  // first_block counts tiles of 128 rows
    int                nmatrices;
    int                ncols;
    int                tile_cols;  // what the kernel is compiled for
    mmq_wide_y_f16     y;
    mmq_wide_schedule  schedule;
    mmq_wide_partial * partials;  // [block][warp], like the flags that say that they are written
    int                mark;      // what this launch sets a flag to
};

#    ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Where a producer or a consumer is.
template <ggml_type type> struct mmq_wide_pipeline {
    using unit = mmq_batch_unit<type>;

    static constexpr int stages_per_unit = mmq_wide_shared<type>::stages_per_unit;
    static constexpr int nparts          = QK_K / unit::nvalues;  // the type's units in one of the schedule's

    mmq_wide_shared<type> &                         shared;
    mmq_batch_ring<mmq_wide_shared<type>::nbuffers> x = {};
    mmq_batch_ring<MMQ_WIDE_NSTAGES>                y = {};

    // Tells all blocks of the cluster that the warp is done with the stage before this one.
    __device__ void release_last(const bool condition) const {
        hopper_barrier_arrive(shared.y_empty[y.before()], threadIdx.x % MMQ_WIDE_CLUSTER_SIZE,
                              condition && threadIdx.x < MMQ_WIDE_CLUSTER_SIZE);
    }
};

// A worker waits only for the one before it, which the GPU has started already.
static __device__ __forceinline__ int mmq_wide_worker() {
    return blockIdx.x / MMQ_WIDE_CLUSTER_SIZE;
}

// A block's part of a segment.
struct mmq_wide_part : mmq_wide_segment {
    int matrix;
    int row0;  // may be past the matrix's end
    int col0;

    __device__ mmq_wide_part(const mmq_wide_f16_args & args, const int i) :
        mmq_wide_segment(args.schedule.segment(mmq_wide_worker(), i)) {
        const int2 place    = mmq_wide_row_and_col(tile, args.schedule.nrow_tiles, args.schedule.ncol_tiles, 2);
        const int  row_tile = place.x * MMQ_WIDE_CLUSTER_SIZE + blockIdx.x % MMQ_WIDE_CLUSTER_SIZE;

        matrix = 0;
        while (matrix + 1 < args.nmatrices && row_tile >= args.matrices[matrix + 1].first_block) {
            ++matrix;
        }
        row0 = (row_tile - args.matrices[matrix].first_block) * MMQ_BATCH_TILE_ROWS;
        col0 = place.y * args.tile_cols;
    }
};

// Each block fetches its own weights, and its share of the activations for the whole cluster.
template <ggml_type type>
static __device__ __forceinline__ void mmq_wide_produce(const mmq_wide_f16_args & args, mmq_wide_pipeline<type> pipe) {
    const int nbytes       = args.tile_cols * sizeof(mmq_wide_y_stage::chunks[0]);
    const int nbytes_share = nbytes / MMQ_WIDE_CLUSTER_SIZE;

    auto &    shared = pipe.shared;
    const int offset = blockIdx.x % MMQ_WIDE_CLUSTER_SIZE * nbytes_share;
    for (int i = 0;; ++i) {
        const mmq_wide_part part(args, i);
        if (part.k0 == part.k1) {
            return;
        }
        const mmq_batch_matrix & mat = args.matrices[part.matrix];

        const mmq_batch_tile     tile  = { mat.x + int64_t(part.row0) * mat.stride_row, mat.nrows - part.row0 };
        const mmq_wide_y_stage * stage = args.y.stages + (part.col0 / MMQ_WIDE_TILE_COLS * args.schedule.nk + part.k0) *
                                                             pipe.nparts * pipe.stages_per_unit;

#        pragma unroll 1
        for (int k = part.k0 * pipe.nparts; k < part.k1 * pipe.nparts; ++k) {
            hopper_barrier_wait(shared.x_empty[pipe.x.index], pipe.x.parity ^ 1);
            mmq_batch_load_x(hopper_address(shared.x[pipe.x.index]), tile, k, mmq_batch_unit<type>::of(mat, k));

#        pragma unroll 1
            for (int p = 0; p < pipe.stages_per_unit; ++p, ++stage) {
                if (mmq_batch_thread() == 0) {
                    hopper_barrier_wait(shared.y_empty[pipe.y.index], pipe.y.parity ^ 1);
                    hopper_barrier_expect(shared.y_full[pipe.y.index], nbytes);
                    hopper_copy_to_cluster<MMQ_WIDE_CLUSTER_SIZE>(
                        (char *) &shared.y[pipe.y.index] + offset,
                        (const char *) stage->chunks[part.col0 % MMQ_WIDE_TILE_COLS] + offset, nbytes_share,
                        shared.y_full[pipe.y.index]);
                }
                __syncwarp();
                pipe.y.advance();

                // By now the weights have had the time of a stage to arrive, and are not yet needed.
                if (p == 1) {
                    cp_async_wait_all();
                    mmq_batch_barrier_arrive(shared.x_full[pipe.x.index]);
                }
            }
            pipe.x.advance();
        }
    }
}

// Adds the warp's rows of a part to the sums.
template <ggml_type type, int nsums>
static __device__ __forceinline__ void mmq_wide_multiply(float (&sums)[nsums],
                                                         const mmq_batch_matrix &  mat,
                                                         const mmq_wide_part &     part,
                                                         const int                 warp,
                                                         mmq_wide_pipeline<type> & pipe) {
    auto &    shared = pipe.shared;
    const int k0     = part.k0 * pipe.nparts;

    hopper_pin(sums);
#        pragma unroll 1
    for (int k = k0; k < part.k1 * pipe.nparts; ++k) {
        const char * tile = shared.x[pipe.x.index] + 8 * warp * mmq_batch_unit<type>::stride_pair;
        hopper_barrier_wait(shared.x_full[pipe.x.index], pipe.x.parity);

        mmq_batch_row<type>      rows[2];
        mmq_hopper_widener<type> wideners[2];
#        pragma unroll
        for (int r = 0; r < 2; ++r) {
            rows[r] = { tile, shared.grid, mmq_batch_unit<type>::of(mat, k), r };
            wideners[r].begin(rows[r]);
        }

        // The weights of a stage are widened while the MMAs of the one before it run.
#        pragma unroll
        for (int p = 0; p < pipe.stages_per_unit; ++p) {
            uint4 a[2][2];
            mmq_hopper_widen(a[0], wideners, rows, 2 * p);
            mmq_hopper_widen(a[1], wideners, rows, 2 * p + 1);

            hopper_barrier_wait(shared.y_full[pipe.y.index], pipe.y.parity);
            hopper_mma_begin();
#        pragma unroll
            for (int i = 0; i < 4; ++i) {
                hopper_mma(sums, a[i / 2][i % 2], hopper_descriptor(&shared.y[pipe.y.index]) + 2 * i);
            }
            hopper_mma_commit();
            hopper_mma_wait<1>();
            pipe.release_last(p > 0 || k > k0);
            pipe.y.advance();
        }
        mmq_batch_barrier_arrive(shared.x_empty[pipe.x.index]);
        pipe.x.advance();
    }
    hopper_mma_wait<0>();
    hopper_pin(sums);
    pipe.release_last(true);
}

template <int nsums>
static __device__ __forceinline__ void mmq_wide_leave_partial(const float (&sums)[nsums],
                                                              const mmq_wide_f16_args & args,
                                                              const int                 warp) {
    const int slot = blockIdx.x * MMQ_WIDE_NWARPS + warp;
#        pragma unroll
    for (int i = 0; i < nsums; i += 4) {
        __stcg(&args.partials[slot].sums[i / 4][threadIdx.x],
               make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]));
    }
    __syncwarp();
    if (threadIdx.x == 0) {
        asm volatile("st.release.gpu.global.s32 [%0], %1;" : : "l"(args.y.flags + slot), "r"(args.mark) : "memory");
    }
}

// Starts from the sums of the worker before, or from zero. A branch between the two would serialize the MMAs.
template <int nsums>
static __device__ __forceinline__ void mmq_wide_start_sums(float (&sums)[nsums],
                                                           const mmq_wide_f16_args & args,
                                                           const int                 warp,
                                                           const bool                continues) {
    const int slot = (blockIdx.x - MMQ_WIDE_CLUSTER_SIZE) * MMQ_WIDE_NWARPS + warp;
    for (int flag = 0; continues && flag != args.mark;) {
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(flag) : "l"(args.y.flags + slot) : "memory");
    }
#        pragma unroll
    for (int i = 0; i < nsums; i += 4) {
        float4 left = {};
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                     : "+f"(left.x), "+f"(left.y), "+f"(left.z), "+f"(left.w)
                     : "l"(&args.partials[slot].sums[i / 4][threadIdx.x]), "r"(int(continues))
                     : "memory");

        sums[i + 0] = __fadd_rn(left.x, 0.0f);
        sums[i + 1] = __fadd_rn(left.y, 0.0f);
        sums[i + 2] = __fadd_rn(left.z, 0.0f);
        sums[i + 3] = __fadd_rn(left.w, 0.0f);
    }
}

// The MMA's rows g and 8 + g are the weights' rows 2*g and 2*g + 1.
template <int nsums>
static __device__ __forceinline__ void mmq_wide_store(const float (&sums)[nsums],
                                                      const mmq_wide_f16_args & args,
                                                      const mmq_wide_part &     part,
                                                      const int                 warp) {
    const mmq_batch_matrix & mat = args.matrices[part.matrix];

    const int row = part.row0 + 16 * warp + threadIdx.x / 4 * 2;
    const int col = part.col0 + threadIdx.x % 4 * 2;

    // The 8 lanes that have the same columns hold an eighth of their factors each.
    float2 factors[4];
#        pragma unroll
    for (int i = 0; i < 4; ++i) {
        factors[i] = *(const float2 *) (args.y.factors + col + 8 * ((threadIdx.x / 4 * 4 + i) % (nsums / 4)));
    }

    const auto for_each_pair = [&](const auto & store) {
        float * out = mat.dst.data + int64_t(col) * mat.nrows + row;
#        pragma unroll
        for (int j = 0; j < nsums / 2; ++j) {
            const int   n = j / 2;
            const int   c = j % 2;
            const float factor =
                __shfl_sync(0xFFFFFFFF, c ? factors[n % 4].y : factors[n % 4].x, n / 4 * 4 + threadIdx.x % 4);
            store(out, col + 8 * n + c, factor * sums[4 * n + c], factor * sums[4 * n + 2 + c]);
            out += (c ? 7 : 1) * int64_t(mat.nrows);
        }
    };

    if (mat.nrows % 16 == 0 && part.row0 + 16 * warp < mat.nrows && part.col0 + 2 * nsums <= args.ncols) {
        for_each_pair([](float * out, int, const float a, const float b) {
            asm volatile("st.global.v2.f32 [%0], {%1, %2};" : : "l"(out), "f"(a), "f"(b));
        });
    } else {
        for_each_pair([&](float * out, const int j, const float a, const float b) {
            mmq_batch_store(out, a, b, j < args.ncols ? mat.nrows - row : 0, mat.nrows % 2 == 0);
        });
    }
}

template <ggml_type type, int tile_cols>
static __device__ __forceinline__ void mmq_wide_consume(const mmq_wide_f16_args & args,
                                                        const int                 warp,
                                                        mmq_wide_pipeline<type>   pipe) {
    for (int i = 0;; ++i) {
        const mmq_wide_part part(args, i);
        if (part.k0 == part.k1) {
            return;
        }

        float sums[tile_cols / 2];
        mmq_wide_start_sums(sums, args, warp, part.k0 > 0);
        mmq_wide_multiply(sums, args.matrices[part.matrix], part, warp, pipe);

        if (part.k1 < args.schedule.nk) {
            mmq_wide_leave_partial(sums, args, warp);
        } else {
            mmq_wide_store(sums, args, part, warp);
        }
    }
}

#        define MMQ_WIDE_KERNEL __launch_bounds__(MMQ_WIDE_NTHREADS, 1) __cluster_dims__(MMQ_WIDE_CLUSTER_SIZE, 1, 1)
#    else
#        define MMQ_WIDE_KERNEL __launch_bounds__(WARP_SIZE)  // by which the host knows that the kernel is empty
#    endif                                                    // __CUDA_ARCH_FEAT_SM90_ALL

// In one kernel, the types' constants would leave too few registers to widen weights while MMAs run.
template <ggml_type type, int tile_cols>
MMQ_WIDE_KERNEL static __global__ void mul_mat_q_wide_f16(const mmq_wide_f16_args args) {
#    ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) int4 mmq_wide_smem[];

    auto & shared = *(mmq_wide_shared<type> *) mmq_wide_smem;

    static_assert(sizeof(shared) <= 227 * 1024 && 4 * mmq_batch_grid<type>::size <= sizeof(shared.grid), "all fits");

    if (mmq_batch_thread() < MMQ_WIDE_NSTAGES) {
        mmq_batch_barrier_init(shared.y_full[threadIdx.x], 1);
        mmq_batch_barrier_init(shared.y_empty[threadIdx.x], MMQ_WIDE_CLUSTER_SIZE * MMQ_WIDE_NWARPS);
        if (threadIdx.x < shared.nbuffers) {
            mmq_batch_barrier_init(shared.x_full[threadIdx.x], MMQ_BATCH_LOAD_WARPS * WARP_SIZE);
            mmq_batch_barrier_init(shared.x_empty[threadIdx.x], MMQ_WIDE_NWARPS * WARP_SIZE);
        }
        hopper_barrier_publish();
    }
    if constexpr (mmq_batch_grid<type>::size > 0) {
        for (int i = mmq_batch_thread(); i < mmq_batch_grid<type>::size; i += MMQ_WIDE_NTHREADS) {
            shared.grid[i] = mmq_batch_grid<type>::entry(i);
        }
    }
    __syncthreads();
    hopper_cluster_sync();
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    // The shuffle shows the compiler that a warp does not diverge here.
    const int warp = __shfl_sync(0xFFFFFFFF, int(threadIdx.y) - MMQ_BATCH_LOAD_WARPS, 0);
    if (warp >= 0) {
        hopper_registers_up_to<224>();
        mmq_wide_consume<type, tile_cols>(args, warp, { shared });
    } else {
        hopper_registers_down_to<56>();
        mmq_wide_produce<type>(args, { shared });
    }

    // A block must outlast the arrivals at its barriers.
    __syncwarp();
    hopper_cluster_sync();
#    else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#    endif  // __CUDA_ARCH_FEAT_SM90_ALL
}

struct mmq_wide_kernel {
    void (*function)(mmq_wide_f16_args);
    size_t nbytes_shared;
};

template <int tile_cols> static mmq_wide_kernel mmq_wide_kernel_of(const ggml_type type) {
    switch (type) {
#    define MMQ_WIDE_CASE(type, ...)                                                                            \
        case type:                                                                                              \
            CUDA_SET_SHARED_MEMORY_LIMIT((mul_mat_q_wide_f16<type, tile_cols>), sizeof(mmq_wide_shared<type>)); \
            return { mul_mat_q_wide_f16<type, tile_cols>, sizeof(mmq_wide_shared<type>) };
        MMQ_BATCH_COMMON_TYPES(MMQ_WIDE_CASE)
#    undef MMQ_WIDE_CASE
        default:
            GGML_ABORT("fatal error");
    }
}

// How many clusters the current GPU, a Hopper, holds at once; 0 if the code that it loaded is not sm_90a's.
static int mmq_wide_count_workers() {
    const mmq_wide_kernel kernel = mmq_wide_kernel_of<MMQ_WIDE_TILE_COLS>(GGML_TYPE_Q4_K);

    cudaFuncAttributes attributes;
    CUDA_CHECK(cudaFuncGetAttributes(&attributes, kernel.function));

    int nworkers = 0;
#    if CUDART_VERSION >= 12000
    if (attributes.maxThreadsPerBlock == MMQ_WIDE_NTHREADS) {
        cudaLaunchAttribute cluster = {};
        cluster.id                  = cudaLaunchAttributeClusterDimension;
        cluster.val.clusterDim      = { MMQ_WIDE_CLUSTER_SIZE, 1, 1 };

        const cudaLaunchConfig_t config = {
            MMQ_WIDE_CLUSTER_SIZE, MMQ_WIDE_NTHREADS, kernel.nbytes_shared, nullptr, &cluster, 1
        };
        CUDA_CHECK(cudaOccupancyMaxActiveClusters(&nworkers, kernel.function, &config));
    }
#    endif  // CUDART_VERSION >= 12000
    return nworkers;
}

static int mmq_wide_nworkers(const int device) {
    static std::once_flag once[GGML_CUDA_MAX_DEVICES];
    static int            nworkers[GGML_CUDA_MAX_DEVICES];

    std::call_once(once[device], [device] { nworkers[device] = mmq_wide_count_workers(); });
    return nworkers[device];
}

bool mmq_wide_f16_supports(const int device, const mmq_wide_product & product) {
    const auto is_common = [](const mmq_batch_matrix & mat) {
#    define MMQ_WIDE_IS(candidate, ...) || mat.type == candidate
        return false MMQ_BATCH_COMMON_TYPES(MMQ_WIDE_IS);
#    undef MMQ_WIDE_IS
    };

    return ggml_cuda_info().devices[device].cc == GGML_CUDA_CC_HOPPER &&
           std::all_of(product.matrices, product.matrices + product.nmatrices, is_common) &&
           product.nvalues <= MMQ_WIDE_F16_MAX_VALUES && uintptr_t(product.input.weight) % 16 == 0 &&
           mmq_wide_nworkers(device) > 0;
}

static int mmq_wide_ncol_tiles(const mmq_wide_product & product, const int tile_cols = MMQ_WIDE_TILE_COLS) {
    return (product.ncols + tile_cols - 1) / tile_cols;
}

// Multiplies the product's matrices of one type, if it has any.
static void mmq_wide_launch(ggml_backend_cuda_context & ctx,
                            const mmq_wide_product &    product,
                            const ggml_type             type,
                            mmq_wide_f16_args           args) {
    int nrow_tiles = 0;
    for (int i = 0; i < product.nmatrices; ++i) {
        if (product.matrices[i].type == type) {
            mmq_batch_matrix & mat = args.matrices[args.nmatrices++];

            mat             = product.matrices[i];
            mat.first_block = nrow_tiles;
            nrow_tiles += mat.ntiles();
        }
    }
    if (nrow_tiles == 0) {
        return;
    }

    const int nworkers = mmq_wide_nworkers(ctx.device);

    args.mark = type + 1;

    // Narrow tiles give the same bits, and are for batches that would leave workers idle. Widening takes as long for them.
    mmq_wide_kernel kernel = {};

    int best = INT_MAX;
    for (const auto & [tile_cols, cost, kernel_of] : { std::tuple(256, 100, mmq_wide_kernel_of<256>),
                                                       { 128, 60, mmq_wide_kernel_of<128> },
                                                       { 32, 35, mmq_wide_kernel_of<32> } }) {
        const auto schedule =
            mmq_wide_schedule::make((nrow_tiles + MMQ_WIDE_CLUSTER_SIZE - 1) / MMQ_WIDE_CLUSTER_SIZE,
                                    mmq_wide_ncol_tiles(product, tile_cols), product.nvalues / QK_K, nworkers);
        if (cost * schedule.time() < best) {
            best           = cost * schedule.time();
            kernel         = kernel_of(type);
            args.tile_cols = tile_cols;
            args.schedule  = schedule;
        }
    }

    const dim3 block_nums(nworkers * MMQ_WIDE_CLUSTER_SIZE, 1, 1);
    const dim3 block_dims(WARP_SIZE, MMQ_WIDE_NTHREADS / WARP_SIZE, 1);
    ggml_cuda_kernel_launch(kernel.function, { block_nums, block_dims, kernel.nbytes_shared, ctx.stream() }, args);
}

void mmq_wide_mul_f16(ggml_backend_cuda_context & ctx, const mmq_wide_product & product) {
    const size_t ncol_tiles = mmq_wide_ncol_tiles(product);
    const int    nwarps     = mmq_wide_nworkers(ctx.device) * MMQ_WIDE_CLUSTER_SIZE * MMQ_WIDE_NWARPS;

    ggml_cuda_pool_alloc<mmq_wide_y_stage> stages(ctx.pool(), ncol_tiles * product.nvalues / mmq_wide_y_stage::nvalues);
    ggml_cuda_pool_alloc<float>            factors(ctx.pool(), ncol_tiles * MMQ_WIDE_TILE_COLS);
    ggml_cuda_pool_alloc<int>              flags(ctx.pool(), nwarps);
    ggml_cuda_pool_alloc<mmq_wide_partial> partials(ctx.pool(), nwarps);

    mmq_wide_f16_args args = {};
    args.ncols             = product.ncols;
    args.y                 = { stages.get(), factors.get(), flags.get(), nwarps };
    args.partials          = partials.get();

    mmq_wide_convert(product, args.y, ctx.stream());

#    define MMQ_WIDE_LAUNCH(type, ...) mmq_wide_launch(ctx, product, type, args);
    MMQ_BATCH_COMMON_TYPES(MMQ_WIDE_LAUNCH)
#    undef MMQ_WIDE_LAUNCH
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
