// mmq-batch on Hopper. Each of 16 warps widens 16 rows of weights to F16 in its registers, from where warpgroup MMAs
// multiply them with the activations in shared memory. Unlike int8's scales, none of that work grows with the columns.
// These consumers are bound by their instructions, so 4 more warps fetch both operands for them.

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "batch-widen.cuh"
#    include "../share.cuh"

#    include <algorithm>

static constexpr int MMQ_BATCH_F16_NCONSUMERS = MMQ_BATCH_F16_TILE_ROWS / 16;  // warps
static constexpr int MMQ_BATCH_F16_NWARPS     = MMQ_BATCH_F16_NCONSUMERS + MMQ_BATCH_LOAD_WARPS;

// With few columns, the blocks of the small kernel that waits for this one get the rest, as they do of the registers.
static constexpr __host__ __device__ int mmq_batch_f16_nbytes_shared(const int ngroups) {
    return (ngroups <= 3 ? 222 : 227) * 1024;
}

// __maxnreg__ came with CUDA 12.4.
#    if defined(__CUDA_ARCH_FEAT_SM90_ALL) && CUDART_VERSION >= 12040
#        define MMQ_BATCH_F16_AVAILABLE

static constexpr int MMQ_BATCH_F16_MAX_STAGES = 4;

template <int ngroups> using mmq_batch_f16_share = mmq_batch_share<MMQ_BATCH_F16_TILE_ROWS, 1, ngroups>;

// What shared memory starts with.
struct alignas(128) mmq_batch_f16_header {
    float    factors[MMQ_BATCH_MAX_GROUPS * MMQ_BATCH_GROUP_COLS];
    uint32_t grid[4];  // IQ4's levels
    uint64_t full[MMQ_BATCH_F16_MAX_STAGES];
    uint64_t empty[MMQ_BATCH_F16_MAX_STAGES];
    uint64_t has_factors;
};

template <ggml_type type, int ngroups> struct mmq_batch_f16_shared : mmq_batch_f16_header {
    using unit = mmq_batch_unit<type>;
    using y_t  = std::conditional_t<mmq_batch_is_float(type), mmq_batch_y_f32, mmq_batch_y_f16>;

    using x_stage = char[unit::template nbytes_rows<MMQ_BATCH_F16_TILE_ROWS>];
    using y_stage = y_t[unit::nruns][ngroups];

    static constexpr int room = mmq_batch_f16_nbytes_shared(ngroups) - sizeof(mmq_batch_f16_header);

    // The activations come from L2, and make do with a stage less.
    static constexpr int nx =
        std::min<int>(+MMQ_BATCH_F16_MAX_STAGES, (room + sizeof(y_stage)) / (sizeof(x_stage) + sizeof(y_stage)));
    static constexpr int ny = std::max(nx - 1, 2);
    static_assert(nx >= 2 && nx * sizeof(x_stage) + ny * sizeof(y_stage) <= room,
                  "one stage loads while another is in use");

    y_stage y[ny];
    x_stage x[nx];
};

// Adds the product of the warp's rows of a unit to acc. y is [run of 128 values][group].
template <ggml_type type, int ngroups>
static __device__ __forceinline__ void mmq_batch_dot(float (&acc)[1][ngroups][4],
                                                     const mmq_batch_row<type> (&x)[1][2],
                                                     const mmq_batch_y_f16 * y) {
    mmq_batch_widener<type> wideners[2];
    wideners[0].begin(x[0][0]);
    wideners[1].begin(x[0][1]);

    const uint64_t first = hopper_descriptor(y, sizeof(*y));

    // A sub-block is widened while the MMAs of the one before it run.
    float sums[4 * ngroups];
#        pragma unroll
    for (int s = 0; s < mmq_batch_unit<type>::nvalues / 32; ++s) {
        uint4 a[2];
        mmq_hopper_widen(a, wideners, x[0], s);
        hopper_mma_begin();
#        pragma unroll
        for (int h = 0; h < 2; ++h) {
            const int offset = s / 4 * ngroups * sizeof(*y) + (4 * (s % 4) + 2 * h) * sizeof(y->pairs[0]);
            hopper_mma(sums, a[h], first + offset / 16, s + h > 0);
        }
        hopper_mma_commit();
        hopper_mma_wait<1>();
    }
    hopper_mma_wait<0>();
    hopper_pin(sums);

#        pragma unroll
    for (int n = 0; n < ngroups; ++n) {
        const float2 d = *(const float2 *) &y[n].d[2 * (threadIdx.x % 4)];
#        pragma unroll
        for (int i = 0; i < 4; ++i) {
            acc[0][n][i] = fmaf(sums[4 * n + i] * wideners[i / 2].factor, i % 2 ? d.y : d.x, acc[0][n][i]);
        }
    }
}

template <ggml_type type, int ngroups>
static __device__ __forceinline__ void mmq_batch_f16_produce(const mmq_batch_f16_share<ngroups> &  share,
                                                             mmq_batch_f16_shared<type, ngroups> & shared) {
    using shared_t = mmq_batch_f16_shared<type, ngroups>;
    using unit     = mmq_batch_unit<type>;

    const mmq_batch_span & span = share.span;

    // Turn i fetches unit i of x, and what is left of unit i - lag.
    constexpr int lag = shared_t::nx - shared_t::ny;

    mmq_batch_position           next = { span.tile0, span.k0 };
    mmq_batch_position           last = next;
    mmq_batch_ring<shared_t::nx> ring;

    const auto load_y = [&](const int i, const int k) {
        if (mmq_batch_thread() == MMQ_BATCH_F16_NCONSUMERS * WARP_SIZE) {
            uint64_t & full = shared.full[i % shared.nx];

            hopper_barrier_expect(full, sizeof(shared.y[0]));
#        pragma unroll
            for (int run = 0; run < unit::nruns; ++run) {
                hopper_copy(shared.y[i % shared.ny][run],
                            share.template run<typename shared_t::y_t>(k * unit::nruns + run), sizeof(shared.y[0][0]),
                            full);
            }
        }
    };

    // With programmatic dependent launch, the weights load while the kernels that make y still run.
    const int nearly = share.mat.constant ? min(shared.nx, span.nunits) : 0;

    bool owes_chunk = false;
#        pragma unroll 1
    for (int i = 0;; ++i) {
        if (i == nearly) {
            ggml_cuda_pdl_sync();
            ggml_cuda_pdl_lc();
#        pragma unroll 1
            for (int j = 0, k = span.k0; j < min(shared.ny, span.nunits); ++j, k = k + 1 < span.nk ? k + 1 : 0) {
                load_y(j, k);
            }
            share.load_factors(shared.factors);
            mmq_batch_barrier_arrive(shared.has_factors);
        }
        if (i >= shared.nx && i - lag < span.nunits) {
            hopper_barrier_wait(shared.empty[ring.index], ring.parity ^ 1);
            load_y(i - lag, lag ? last.k : next.k);
        }
        if (i == span.nunits) {
            break;
        }

        // Once L2 is full of other data, a line of weights leaves it within a unit's time, and DRAM would deliver a third
        // more bytes. So the line that a unit shares with the next is fetched with that one.
        const bool waits =
            lag > 0 && i + 1 < span.nunits && next.k + 1 < span.nk &&
            mmq_batch_chunk_of<type>(share.tile(next.tile), next.k, share.mat.stride_row).is_in_last_line();
#        pragma unroll 1
        for (int is_owed = 1; is_owed >= 0; --is_owed) {
            if (is_owed ? owes_chunk : !waits) {
                const mmq_batch_position p     = is_owed ? last : next;
                const int                stage = is_owed ? ring.before() : ring.index;

                mmq_batch_load_x<MMQ_BATCH_F16_TILE_ROWS>(hopper_address(shared.x[stage]), share.tile(p.tile), p.k,
                                                          unit::of(share.mat, p.k));
                mmq_batch_barrier_arrive_after_copies(shared.full[stage]);
            }
            __syncwarp();
        }
        owes_chunk = waits;
        last       = next;
        next.advance(span.nk);
        ring.advance();
    }
    cp_async_wait_all();
}

template <ggml_type type, int ngroups>
static __device__ __forceinline__ void mmq_batch_f16_consume(const mmq_batch_f16_share<ngroups> &  share,
                                                             mmq_batch_f16_shared<type, ngroups> & shared) {
    using unit = mmq_batch_unit<type>;

    const mmq_batch_span & span = share.span;

    mmq_batch_ring<mmq_batch_f16_shared<type, ngroups>::nx> ring;
    mmq_batch_ring<mmq_batch_f16_shared<type, ngroups>::ny> ring_y;
#        pragma unroll 1
    for (int tile = span.tile0, k = span.k0, nleft = span.nunits; nleft > 0; ++tile, k = 0) {
        const int nunits = min(span.nk - k, nleft);

        float acc[1][ngroups][4] = {};
#        pragma unroll 1
        for (const int end = k + nunits; k < end; ++k) {
            const char * x = shared.x[ring.index] + 8 * threadIdx.y * unit::stride_pair;

            const mmq_batch_row<type> rows[1][2] = { { { x, shared.grid, unit::of(share.mat, k), 0 },
                                                       { x, shared.grid, unit::of(share.mat, k), 1 } } };
            hopper_barrier_wait(shared.full[ring.index], ring.parity);
            mmq_batch_dot(acc, rows, shared.y[ring_y.index][0]);
            hopper_barrier_arrive_after_loads(shared.empty[ring.index]);
            ring.advance();
            ring_y.advance();
        }
        hopper_barrier_wait(shared.has_factors, 0);
        share.store(acc, shared.factors, tile, nunits == span.nk);
        nleft -= nunits;
    }
}

// Each producer asks for its piece of the weights that come later.
static __device__ __forceinline__ void mmq_batch_f16_prefetch(const mmq_batch_product & product) {
    const int nthreads = gridDim.y * MMQ_BATCH_LOAD_THREADS;
    const int size     = GGML_PAD((product.nbytes_later + nthreads - 1) / nthreads, 4096);
    const int first    = (mmq_batch_loader() * gridDim.y + blockIdx.y) * size;

    if (blockIdx.x == 0 && first < product.nbytes_later) {
        hopper_prefetch_l2(product.later + first, min(size, product.nbytes_later - first));
    }
}

// Calls f with shared memory as the type has it.
template <int ngroups, typename F>
static __device__ __forceinline__ void mmq_batch_f16_with_type(const ggml_type        type,
                                                               mmq_batch_f16_header & header,
                                                               const F &              f) {
    switch (type) {
#        define MMQ_BATCH_CASE(type) \
            case type:               \
                return f(static_cast<mmq_batch_f16_shared<type, ngroups> &>(header));
        MMQ_BATCH_F16_TYPES(MMQ_BATCH_CASE)
#        undef MMQ_BATCH_CASE
        default:
            __trap();
    }
}

// Of a consumer. A producer keeps what that leaves of the mean, with which the block starts.
static constexpr __host__ __device__ int mmq_batch_f16_nregisters(const int ngroups) {
    return ngroups <= 3 ? 80 : ngroups <= 6 ? 104 : 112;
}

static constexpr __host__ __device__ int mmq_batch_f16_mean_nregisters(const int ngroups) {
    return ngroups <= 3 ? 72 : 96;
}

#        define MMQ_BATCH_F16_KERNEL __maxnreg__(mmq_batch_f16_mean_nregisters(ngroups))
#    else
#        define MMQ_BATCH_F16_KERNEL __launch_bounds__(WARP_SIZE)  // see hopper_has_code
#    endif                                                         // MMQ_BATCH_F16_AVAILABLE

template <int ngroups>
MMQ_BATCH_F16_KERNEL static __global__ void mul_mat_q_batch_f16(const mmq_batch_product product) {
#    ifdef MMQ_BATCH_F16_AVAILABLE
    extern __shared__ __align__(128) int4 mmq_batch_smem[];

    constexpr int nregisters = mmq_batch_f16_nregisters(ngroups);

    const mmq_batch_f16_share<ngroups> share(product);

    auto & header = *(mmq_batch_f16_header *) mmq_batch_smem;

    if (const int i = mmq_batch_thread(); i < MMQ_BATCH_F16_MAX_STAGES) {
        mmq_batch_barrier_init(header.full[i], MMQ_BATCH_LOAD_THREADS + 1);
        mmq_batch_barrier_init(header.empty[i], MMQ_BATCH_F16_NCONSUMERS * WARP_SIZE);
        if (i == 0) {
            mmq_batch_barrier_init(header.has_factors, MMQ_BATCH_LOAD_THREADS);
        }
        hopper_barrier_publish();
    }
    if (share.mat.type == GGML_TYPE_IQ4_XS && mmq_batch_thread() < mmq_batch_grid<GGML_TYPE_IQ4_XS>::size) {
        header.grid[threadIdx.x] = mmq_batch_grid<GGML_TYPE_IQ4_XS>::entry(threadIdx.x);
    }
    __syncthreads();

    // The shuffle shows the compiler that a warp does not diverge here.
    if (__shfl_sync(0xFFFFFFFF, threadIdx.y, 0) < MMQ_BATCH_F16_NCONSUMERS) {
        hopper_registers_up_to<nregisters>();

        ggml_cuda_pdl_sync();
        ggml_cuda_pdl_lc();
        mmq_batch_f16_with_type<ngroups>(share.mat.type, header,
                                         [&](auto & shared) { mmq_batch_f16_consume(share, shared); });
    } else {
        hopper_registers_down_to<5 * mmq_batch_f16_mean_nregisters(ngroups) - 4 * nregisters>();

        mmq_batch_f16_with_type<ngroups>(share.mat.type, header,
                                         [&](auto & shared) { mmq_batch_f16_produce(share, shared); });
        mmq_batch_f16_prefetch(product);
    }
#    else
    GGML_UNUSED(product);
    NO_DEVICE_CODE;
#    endif  // MMQ_BATCH_F16_AVAILABLE
}

int mmq_batch_f16_max_blocks(const int device) {
    return hopper_has_code<mul_mat_q_batch_f16<1>>(device) ?
               std::max(ggml_cuda_info().devices[device].nsm, MMQ_BATCH_MAX_MATRICES) :
               0;
}

void mmq_batch_mul_f16(const mmq_batch_product & product, cudaStream_t stream) {
    mmq_batch_with_ngroups(product.y, [&](const auto ngroups) {
        constexpr auto kernel        = mul_mat_q_batch_f16<decltype(ngroups)::value>;
        constexpr int  nbytes_shared = mmq_batch_f16_nbytes_shared(decltype(ngroups)::value);
        CUDA_SET_SHARED_MEMORY_LIMIT(kernel, nbytes_shared);

        const dim3 block_nums(product.y.npasses, product.nblocks, 1);
        const dim3 block_dims(WARP_SIZE, MMQ_BATCH_F16_NWARPS, 1);
        ggml_cuda_kernel_launch(kernel, { block_nums, block_dims, nbytes_shared, stream }, product);
    });
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
