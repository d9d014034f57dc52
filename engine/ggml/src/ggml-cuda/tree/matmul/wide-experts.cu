// Experts for the tokens of a prompt. The pairs are sorted into chunks of one expert, whose activations mmq-batch's
// pipeline gathers. An expert has few tokens and the time is that of reading it, so int8 serves every GPU.

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "stream.cuh"
#    include "wide.cuh"

static constexpr int MMQ_WIDE_CHUNK_GROUPS = 4;
static constexpr int MMQ_WIDE_CHUNK_COLS   = MMQ_WIDE_CHUNK_GROUPS * MMQ_BATCH_GROUP_COLS;

struct mmq_wide_chunk {
    int expert;
    int npairs;
    int pairs[MMQ_WIDE_CHUNK_COLS];
    int cols[MMQ_WIDE_CHUNK_COLS];  // of the activations
};

struct mmq_wide_chunks {
    mmq_wide_chunk * chunks;  // those of one expert follow each other
    int *            count;
};

// One block, with a thread for each expert. The order of chunks, and of the pairs in them, varies from run to run; no
// result depends on it.
__launch_bounds__(MMQ_WIDE_MAX_EXPERTS) static __global__ void sort_mmq_wide(const mmq_wide_routing routing,
                                                                             const bool             col_per_pair,
                                                                             const mmq_wide_chunks  out) {
#    ifdef AMPERE_MMA_AVAILABLE
    __shared__ int places[MMQ_WIDE_MAX_EXPERTS];
    __shared__ int nchunks;

    const int tid = threadIdx.x;

    const auto for_each_pair = [&](const auto & f) {
#        pragma unroll 4
        for (int pair = tid; pair < routing.ntokens * routing.nused; pair += MMQ_WIDE_MAX_EXPERTS) {
            const int token  = pair / routing.nused;
            const int expert = routing.ids[token * routing.stride_token + pair % routing.nused];
            if (expert >= 0 && expert < routing.nexperts) {
                f(pair, token, atomicAdd(&places[expert], 1));
            }
        }
    };

    ggml_cuda_pdl_lc();
    places[tid] = 0;
    if (tid == 0) {
        nchunks = 0;
    }
    __syncthreads();
    ggml_cuda_pdl_sync();

    for_each_pair([](int, int, int) {});
    __syncthreads();

    const int npairs = places[tid];
    const int first  = atomicAdd(&nchunks, (npairs + MMQ_WIDE_CHUNK_COLS - 1) / MMQ_WIDE_CHUNK_COLS);

    places[tid] = first * MMQ_WIDE_CHUNK_COLS;
    for (int i = 0; i * MMQ_WIDE_CHUNK_COLS < npairs; ++i) {
        out.chunks[first + i].expert = tid;
        out.chunks[first + i].npairs = min(npairs - i * MMQ_WIDE_CHUNK_COLS, MMQ_WIDE_CHUNK_COLS);
    }
    __syncthreads();

    for_each_pair([&](const int pair, const int token, const int place) {
        mmq_wide_chunk & chunk = out.chunks[place / MMQ_WIDE_CHUNK_COLS];

        chunk.pairs[place % MMQ_WIDE_CHUNK_COLS] = pair;
        chunk.cols[place % MMQ_WIDE_CHUNK_COLS]  = col_per_pair ? pair : token;
    });
    if (tid == 0) {
        *out.count = nchunks;
    }
#    else
    GGML_UNUSED_VARS(routing, col_per_pair, out);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

#    ifdef AMPERE_MMA_AVAILABLE

// What one CUDA block does; see mmq_batch_stream. The blocks take tiles in turn, so that the chunks of an expert run at
// the same time and share its weights in L2.
struct mmq_wide_experts_work {
    static constexpr int ngroups  = MMQ_WIDE_CHUNK_GROUPS;
    static constexpr int nfactors = 0;

    const mmq_batch_matrix & mat;
    const mmq_batch_y &      y;
    const mmq_wide_chunk *   chunks;
    int64_t                  stride_expert;
    uint3                    ntiles;  // of an expert

    __device__ const mmq_wide_chunk & chunk_of(const int i) const {
        return chunks[fastdiv(i * gridDim.x + blockIdx.x, ntiles)];
    }

    __device__ int row0_of(const int i) const {
        return fastmodulo(i * gridDim.x + blockIdx.x, ntiles) * MMQ_BATCH_TILE_ROWS;
    }

    __device__ mmq_batch_tile tile(const int i) const {
        return { mat.x + chunk_of(i).expert * stride_expert + int64_t(row0_of(i)) * mat.stride_row,
                 mat.nrows - row0_of(i) };
    }

    // Four threads copy a column's part of a run. The missing columns keep whatever shared memory held.
    template <typename unit> __device__ void load_y(const uint32_t dst, const int i, const int k) const {
        constexpr int nthreads_run = 4 * MMQ_WIDE_CHUNK_COLS;
        constexpr int size         = sizeof(mmq_batch_y_q8);

        const mmq_wide_chunk & chunk = chunk_of(i);

        const int to  = mmq_batch_loader() % nthreads_run / 4;
        const int t   = threadIdx.x % 4;
        const int col = chunk.cols[to];
        if (to >= chunk.npairs) {
            return;
        }
        const int c_from = col % MMQ_BATCH_GROUP_COLS;
        const int c_to   = to % MMQ_BATCH_GROUP_COLS;

        for (int run = mmq_batch_loader() / nthreads_run; run < unit::nruns;
             run += MMQ_BATCH_LOAD_THREADS / nthreads_run) {
            const mmq_batch_y_q8 & from =
                y.q8[(k * unit::nruns + run) * y.npasses * y.ngroups + col / MMQ_BATCH_GROUP_COLS];
            const uint32_t into = dst + (run * ngroups + to / MMQ_BATCH_GROUP_COLS) * size;

#        pragma unroll
            for (int p = 0; p < 2; ++p) {
                cp_async_cg_16<0>(into + offsetof(mmq_batch_y_q8, qs) + sizeof(int4) * (p * WARP_SIZE + 4 * c_to + t),
                                  &from.qs[p][4 * c_from + t]);
            }
            if (t < 2) {
                const uint32_t d = offsetof(mmq_batch_y_q8, d) + sizeof(float2) * (t * MMQ_BATCH_GROUP_COLS + c_to);
                asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" : : "r"(into + d), "l"(&from.d[t][c_from]));
            } else if (t == 2) {
                cp_async_cg_16<0>(into + offsetof(mmq_batch_y_q8, sums) + sizeof(float4) * c_to,
                                  &from.sums[4 * c_from]);
            }
        }
    }

    __device__ void load_factors(float *) const {}

    __device__ void store(const float (&acc)[MMQ_BATCH_WARP_TILES][ngroups][4],
                          const float *,
                          const int i,
                          bool) const {
        const mmq_wide_chunk & chunk = chunk_of(i);

        const int row    = row0_of(i) + mmq_batch_lane_row(0);
        const int npairs = chunk.npairs;

        int2 pairs[ngroups];
#        pragma unroll
        for (int n = 0; n < ngroups; ++n) {
            pairs[n] = *(const int2 *) &chunk.pairs[n * MMQ_BATCH_GROUP_COLS + 2 * (threadIdx.x % 4)];
        }
#        pragma unroll
        for (int j = 0; j < 2 * ngroups; ++j) {
            const int  n      = j / 2;
            const int  c      = j % 2;
            const bool exists = n * MMQ_BATCH_GROUP_COLS + 2 * int(threadIdx.x % 4) + c < npairs;

            float * out = mat.dst.data + (c ? pairs[n].y : pairs[n].x) * mat.dst.stride_col + row;
#        pragma unroll
            for (int m = 0; m < MMQ_BATCH_WARP_TILES; ++m) {
                mmq_batch_store(out + 16 * m, acc[m][n][c], acc[m][n][2 + c], exists ? mat.nrows - row - 16 * m : 0,
                                mat.nrows % 2 == 0);
            }
        }
    }
};

#    endif  // AMPERE_MMA_AVAILABLE

__launch_bounds__(MMQ_BATCH_NTHREADS, MMQ_BATCH_HAS_LOADERS ? 1 : 2) static
    __global__ void mul_mat_q_wide_experts(const mmq_batch_matrix mat,
                                           const mmq_batch_y      y,
                                           const mmq_wide_chunks  sorted,
                                           const int64_t          stride_expert,
                                           const uint3            ntiles) {
#    ifdef AMPERE_MMA_AVAILABLE
    ggml_cuda_pdl_sync();

    const int nk    = mat.dst.units_per_tile;
    const int nmine = (*sorted.count * mat.ntiles() + gridDim.x - 1 - blockIdx.x) / gridDim.x;

    const mmq_batch_span        span = { nk, 0, 0, nmine * nk };
    const mmq_wide_experts_work work = { mat, y, sorted.chunks, stride_expert, ntiles };
    switch (mat.type) {
#        define MMQ_WIDE_CASE(type, ...) \
            case type:                   \
                return mmq_batch_stream<type>(mat, span, work);
        MMQ_BATCH_QUANTIZED_TYPES(MMQ_WIDE_CASE)
#        undef MMQ_WIDE_CASE
        default:
            __trap();
    }
#    else
    GGML_UNUSED_VARS(mat, y, sorted, stride_expert, ntiles);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

void mmq_wide_mul_experts(ggml_backend_cuda_context & ctx,
                          const mmq_wide_product &    product,
                          const mmq_wide_routing &    routing) {
    const int npairs = routing.ntokens * routing.nused;

    ggml_cuda_pool_alloc<mmq_wide_chunk> chunks(ctx.pool(), routing.nexperts + npairs / MMQ_WIDE_CHUNK_COLS);
    ggml_cuda_pool_alloc<int>            count(ctx.pool(), 1);

    const mmq_wide_chunks sorted = { chunks.get(), count.get() };
    ggml_cuda_kernel_launch(sort_mmq_wide, { 1, MMQ_WIDE_MAX_EXPERTS, 0, ctx.stream() }, routing,
                            product.ncols == npairs, sorted);

    const mmq_wide_y_int8 input(ctx, product, 1);

    CUDA_SET_SHARED_MEMORY_LIMIT(mul_mat_q_wide_experts, MMQ_BATCH_NBYTES_SHARED);

    const dim3 block_nums(mmq_batch_max_blocks(ctx.device), 1, 1);
    const dim3 block_dims = mmq_batch_block_dims(ctx.device);
    for (int i = 0; i < product.nmatrices; ++i) {
        mmq_batch_matrix mat   = product.matrices[i];
        mat.dst.units_per_tile = product.nvalues / mmq_batch_format_of(mat.type).nvalues;

        ggml_cuda_kernel_launch(mul_mat_q_wide_experts,
                                { block_nums, block_dims, MMQ_BATCH_NBYTES_SHARED, ctx.stream() }, mat, input.y, sorted,
                                routing.stride_expert[i], init_fastdiv_values(mat.ntiles()));
    }
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
