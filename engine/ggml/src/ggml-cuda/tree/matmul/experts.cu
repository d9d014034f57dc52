// The routing of tokens to experts, and the matrix multiplication kernel that follows it.

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "experts.cuh"

#    include "stream.cuh"

#    include <algorithm>
#    include <cmath>

static constexpr int MMQ_BATCH_ROUTE_NWARPS = 24;

#    ifdef AMPERE_MMA_AVAILABLE

// A warp picks the experts of one token. Lane i < nused gets the i-th best, and its weight.
static __device__ __forceinline__ int mmq_batch_pick(const mmq_batch_routing & routing,
                                                     const float *             logits,
                                                     const float               min_sum,
                                                     float &                   weight) {
    constexpr int n = MMQ_BATCH_MAX_EXPERTS / WARP_SIZE;

    const int lane = threadIdx.x;

    float values[n];
    float largest = -INFINITY;
#        pragma unroll
    for (int i = 0; i < n; ++i) {
        values[i] = i * WARP_SIZE + lane < routing.nexperts ? logits[i * WARP_SIZE + lane] : -INFINITY;
        largest   = fmaxf(largest, values[i]);
    }
    largest = warp_reduce_max(largest);

    // The bits of a positive float sort as it does. 0 is for what cannot be picked, so that even NaN picks real experts.
    uint32_t keys[n];
    float    total = 0.0f;
#        pragma unroll
    for (int i = 0; i < n; ++i) {
        const float odds = expf(values[i] - largest);

        keys[i] = i * WARP_SIZE + lane < routing.nexperts ? (__float_as_uint(odds) & 0x7FFFFFFF) + 1 : 0;
        total += odds;
    }
    total = warp_reduce_sum(total);

    int picked = 0;
    weight     = 0.0f;
    for (int slot = 0; slot < routing.nused; ++slot) {
        uint32_t own   = 0;
        int      index = 0;
#        pragma unroll
        for (int i = 0; i < n; ++i) {
            index = keys[i] > own ? i : index;
            own   = max(own, keys[i]);
        }
        const uint32_t best = __reduce_max_sync(0xFFFFFFFF, own);
        const int expert    = __reduce_min_sync(0xFFFFFFFF, own == best ? index * WARP_SIZE + lane : routing.nexperts);
#        pragma unroll
        for (int i = 0; i < n; ++i) {
            keys[i] = i * WARP_SIZE + lane == expert ? 0 : keys[i];
        }
        if (lane == slot) {
            picked = expert;
            weight = __uint_as_float(best - 1) / total;
        }
    }
    weight /= fmaxf(warp_reduce_sum(weight), min_sum);
    return picked;
}

// What one CUDA block does for a matrix of experts; see mmq_batch_stream. Tiles are numbered [chunk][tile of rows].
struct mmq_batch_experts_work {
    static constexpr int ngroups  = 1;
    static constexpr int nfactors = MMQ_BATCH_MAX_COLS;

    const mmq_batch_experts_product & experts;
    const mmq_batch_matrix &          mat;
    const mmq_batch_chunk *           chunks;
    int64_t                           stride_expert;
    uint32_t                          inverse_ntiles;  // 2^31 over the tiles in an expert, rounded up

    __device__ int chunk_of(const int i) const { return __umulhi(2 * i, inverse_ntiles); }

    __device__ int row0_of(const int i) const { return (i - chunk_of(i) * mat.ntiles()) * MMQ_BATCH_TILE_ROWS; }

    __device__ mmq_batch_tile tile(const int i) const {
        return { mat.x + chunks[chunk_of(i)].expert * stride_expert + int64_t(row0_of(i)) * mat.stride_row,
                 mat.nrows - row0_of(i) };
    }

    // Gathers the chunk's columns into one group. The other columns keep whatever shared memory held.
    template <typename unit> __device__ void load_y(const uint32_t dst, const int i, const int k) const {
        const mmq_batch_chunk & chunk = chunks[chunk_of(i)];
        const mmq_batch_y &     y     = experts.product.y;

        const int to   = threadIdx.x % MMQ_BATCH_GROUP_COLS;
        const int part = mmq_batch_loader() / MMQ_BATCH_GROUP_COLS;  // 8 of qs, the sums, and 2 of d
        if (to >= chunk.npairs || part > 10) {
            return;
        }
        const int col = experts.is_down ? chunk.pairs[to] : chunk.tokens[to];

        const int first = part < 8  ? offsetof(mmq_batch_y_q8, qs) + part / 4 * sizeof(y.q8->qs[0]) + part % 4 * 16 :
                          part == 8 ? offsetof(mmq_batch_y_q8, sums) :
                                      offsetof(mmq_batch_y_q8, d) + (part - 9) * sizeof(y.q8->d[0]);
        const int pitch = part < 8 ? 64 : part == 8 ? 16 : 8;
#        pragma unroll
        for (int run = 0; run < unit::nruns; ++run) {
            const int      group = (k * unit::nruns + run) * y.npasses * y.ngroups + col / MMQ_BATCH_GROUP_COLS;
            const char *   from  = (const char *) (y.q8 + group) + first + col % MMQ_BATCH_GROUP_COLS * pitch;
            const uint32_t into  = dst + run * sizeof(mmq_batch_y_q8) + first + to * pitch;
            if (part <= 8) {
                cp_async_cg_16<0>(into, from);
            } else {
                asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" : : "r"(into), "l"(from));
            }
        }
    }

    __device__ void load_factors(float * factors) const {
        if (!experts.is_down) {
            mmq_batch_norm_factors<MMQ_BATCH_NWORKERS>(factors, experts.product.y, 0, experts.product.y.ncols_padded());
        }
    }

    __device__ void store(const float (&acc)[MMQ_BATCH_WARP_TILES][1][4],
                          const float * factors,
                          const int     i,
                          bool) const {
        const mmq_batch_chunk & chunk = chunks[chunk_of(i)];
#        pragma unroll
        for (int c = 0; c < 2; ++c) {
            const int col = 2 * (threadIdx.x % 4) + c;
            if (col >= chunk.npairs) {
                continue;
            }
            const int   pair   = chunk.pairs[col];
            const float factor = !experts.is_down        ? factors[chunk.tokens[col]] :
                                 experts.routing.weights ? experts.routing.weights[pair] :
                                                           1.0f;
#        pragma unroll
            for (int m = 0; m < MMQ_BATCH_WARP_TILES; ++m) {
                const int row = row0_of(i) + mmq_batch_lane_row(m);
                if (row < mat.nrows) {
                    *(float2 *) (mat.dst.data + pair * mat.dst.stride_col + row) =
                        make_float2(factor * acc[m][0][c], factor * acc[m][0][2 + c]);
                }
            }
        }
    }
};

#    endif  // AMPERE_MMA_AVAILABLE

// One block. The order of chunks, and of the pairs in them, varies from run to run; no result depends on it.
__launch_bounds__(MMQ_BATCH_ROUTE_NWARPS * WARP_SIZE) static __global__ void route_mmq_batch(
    const mmq_batch_routing routing,
    const mmq_batch_choice  choice) {
#    ifdef AMPERE_MMA_AVAILABLE
    static_assert(MMQ_BATCH_ROUTE_NWARPS * WARP_SIZE >= MMQ_BATCH_MAX_EXPERTS, "a thread for each expert");

    __shared__ int    counts[MMQ_BATCH_MAX_EXPERTS];
    __shared__ int    first_chunks[MMQ_BATCH_MAX_EXPERTS];
    __shared__ int    nrouted;
    __shared__ short2 picks[MMQ_BATCH_MAX_COLS][MMQ_BATCH_MAX_USED];  // the expert, and the pair's rank in it

    ggml_cuda_pdl_lc();

    const int tid  = mmq_batch_thread();
    const int slot = threadIdx.x;
    if (tid < routing.nexperts) {
        counts[tid] = 0;
    }
    if (tid == 0) {
        nrouted = 0;
    }
    __syncthreads();
    ggml_cuda_pdl_sync();

    for (int token = threadIdx.y; token < routing.ntokens; token += MMQ_BATCH_ROUTE_NWARPS) {
        const float shared_logit = routing.has_shared ? choice.shared_logits[token] : 0.0f;

        float     weight = 0.0f;
        const int expert =
            choice.ids ? choice.ids[token * choice.stride_ids + min(slot, routing.nused - 1)] :
                         mmq_batch_pick(routing, choice.logits + token * routing.nexperts, choice.min_sum, weight);
        if (slot < routing.nused) {
            picks[token][slot] = make_short2(expert, atomicAdd(&counts[expert], 1));
        } else {
            weight = 1.0f / (1.0f + expf(-shared_logit));
        }
        if (slot < routing.nslots() && routing.weights) {
            routing.weights[token * routing.nslots() + slot] = weight;
        }
    }
    __syncthreads();

    if (tid < routing.nexperts && counts[tid] > 0) {
        const int nchunks = (counts[tid] + MMQ_BATCH_GROUP_COLS - 1) / MMQ_BATCH_GROUP_COLS;
        first_chunks[tid] = routing.nshared() + atomicAdd(&nrouted, nchunks);
    }
    __syncthreads();

    for (int token = threadIdx.y; token < routing.ntokens && slot < routing.nslots(); token += MMQ_BATCH_ROUTE_NWARPS) {
        const bool is_shared = slot == routing.nused;
        const int  expert    = is_shared ? 0 : picks[token][slot].x;
        const int  rank      = is_shared ? token : picks[token][slot].y;
        const int  col       = rank % MMQ_BATCH_GROUP_COLS;

        mmq_batch_chunk & chunk = routing.chunks[(is_shared ? 0 : first_chunks[expert]) + rank / MMQ_BATCH_GROUP_COLS];

        chunk.pairs[col]  = token * routing.nslots() + slot;
        chunk.tokens[col] = token;
        if (col == 0) {
            chunk.expert = expert;
            chunk.npairs = min((is_shared ? routing.ntokens : counts[expert]) - rank, MMQ_BATCH_GROUP_COLS);
        }
    }
    if (tid == 0) {
        *routing.nrouted = nrouted;
    }
#    else
    GGML_UNUSED_VARS(routing, choice);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

// On an H100, the bound of 3 blocks leaves a third of the registers to the small kernel that waits for this one.
__launch_bounds__(MMQ_BATCH_NTHREADS, MMQ_BATCH_HAS_LOADERS ? 1 : 3) static __global__ void mul_mat_q_batch_experts(
    const mmq_batch_experts_product experts) {
#    ifdef AMPERE_MMA_AVAILABLE
    const mmq_batch_product & product = experts.product;
    const mmq_batch_routing & routing = experts.routing;

    if (!experts.is_down || !routing.weights) {
        ggml_cuda_pdl_sync();
    }

    const int                i         = product.matrix_of_block(blockIdx.x);
    const mmq_batch_matrix & mat       = product.matrices[i];
    const bool               is_shared = experts.stride_expert[i] == 0;

    const int64_t ntiles = (is_shared ? routing.nshared() : *routing.nrouted) * mat.ntiles();
    const int     block  = blockIdx.x - mat.first_block;
    const int nblocks = (i + 1 < product.nmatrices ? product.matrices[i + 1].first_block : gridDim.x) - mat.first_block;
    const int tile0   = ntiles * block / nblocks;
    const int tile1   = ntiles * (block + 1) / nblocks;

    const mmq_batch_span         span = { mat.dst.units_per_tile, tile0, 0, (tile1 - tile0) * mat.dst.units_per_tile };
    const mmq_batch_experts_work work = { experts, mat, routing.chunks + (is_shared ? 0 : routing.nshared()),
                                          experts.stride_expert[i], 0x7FFFFFFFu / mat.ntiles() + 1 };
    switch (mat.type) {
#        define MMQ_BATCH_CASE(type, ...) \
            case type:                    \
                return mmq_batch_stream<type>(mat, span, work);
        MMQ_BATCH_QUANTIZED_TYPES(MMQ_BATCH_CASE)
#        undef MMQ_BATCH_CASE
        default:
            __trap();
    }
#    else
    GGML_UNUSED(experts);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

void mmq_batch_route(const mmq_batch_routing & routing, const mmq_batch_choice & choice, cudaStream_t stream) {
    const dim3 block_dims(WARP_SIZE, MMQ_BATCH_ROUTE_NWARPS, 1);
    ggml_cuda_kernel_launch(route_mmq_batch, { 1, block_dims, 0, stream }, routing, choice);
}

void mmq_batch_mul_experts(mmq_batch_experts_product & experts, const int device, cudaStream_t stream) {
    mmq_batch_product &       product = experts.product;
    const mmq_batch_routing & routing = experts.routing;

    // Only the device knows how many chunks there are. An even router makes about this many.
    const double nrouted =
        std::max(routing.nexperts * (1.0 - std::pow(1.0 - double(routing.nused) / routing.nexperts, routing.ntokens)),
                 double(routing.ntokens) * routing.nused / MMQ_BATCH_GROUP_COLS);

    double costs[MMQ_BATCH_MAX_MATRICES];
    double routed_cost = 0.0;
    double total_cost  = 0.0;
    for (int i = 0; i < product.nmatrices; ++i) {
        mmq_batch_matrix &     mat    = product.matrices[i];
        const mmq_batch_format format = mmq_batch_format_of(mat.type);

        mat.dst.units_per_tile = product.y.nvalues / format.nvalues;

        // With so few columns, the time is that of the bytes.
        costs[i] = (experts.stride_expert[i] ? nrouted : routing.nshared()) * mat.nrows * mat.stride_row;
        routed_cost += experts.stride_expert[i] ? costs[i] : 0.0;
        total_cost += costs[i];
    }

    // The shared expert gets twice its share, so that it is not the last to end when the router is less even.
    const int max_blocks = mmq_batch_max_blocks(device);

    int nblocks[MMQ_BATCH_MAX_MATRICES];
    int nfree = max_blocks;
    for (int i = 0; i < product.nmatrices; ++i) {
        if (!experts.stride_expert[i]) {
            const double share = std::min(2.0 * costs[i] / total_cost, 0.25);

            nblocks[i] = std::min<int>(std::ceil(share * max_blocks), routing.nshared() * product.matrices[i].ntiles());
            nfree -= nblocks[i];
        }
    }
    product.nblocks = 0;
    for (int i = 0; i < product.nmatrices; ++i) {
        if (experts.stride_expert[i]) {
            const int most = routing.ntokens * routing.nused * product.matrices[i].ntiles();

            nblocks[i] = std::clamp<int>(nfree * costs[i] / routed_cost, 1, most);
        }
        product.matrices[i].first_block = product.nblocks;
        product.nblocks += nblocks[i];
    }

    CUDA_SET_SHARED_MEMORY_LIMIT(mul_mat_q_batch_experts, MMQ_BATCH_NBYTES_SHARED);

    const dim3 block_nums(product.nblocks, 1, 1);
    const dim3 block_dims = mmq_batch_block_dims(device);
    ggml_cuda_kernel_launch(mul_mat_q_batch_experts, { block_nums, block_dims, MMQ_BATCH_NBYTES_SHARED, stream },
                            experts);
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
