// The matrix multiplication kernel of mmq-batch and the division of its work.

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "mmq-batch-stream.cuh"

#    include <algorithm>

#    ifdef AMPERE_MMA_AVAILABLE

// What one CUDA block does for a matrix; see mmq_batch_stream. blockIdx.x is the pass.
template <int ngroups_> struct mmq_batch_matrix_work {
    static constexpr int ngroups  = ngroups_;
    static constexpr int nfactors = ngroups * MMQ_BATCH_GROUP_COLS;

    const mmq_batch_matrix & mat;
    const mmq_batch_y &      y;
    int                      block;
    int                      tile0;

    __device__ int col0() const { return blockIdx.x * nfactors; }

    __device__ mmq_batch_tile tile(const int i) const {
        return { mat.x + int64_t(i) * (MMQ_BATCH_TILE_ROWS * mat.stride_row), mat.nrows - i * MMQ_BATCH_TILE_ROWS };
    }

    template <typename unit> __device__ void load_y(const uint32_t dst, int, const int k) const {
        using y_t = typename unit::y_t;

        constexpr int nbytes = ngroups * sizeof(y_t);

        const y_t * all    = std::is_same_v<y_t, mmq_batch_y_f32> ? (const y_t *) y.f32 : (const y_t *) y.q8;
        const int   offset = 16 * mmq_batch_thread();
#        pragma unroll
        for (int run = 0; run < unit::nruns; ++run) {
            const char * src = (const char *) (all + ((k * unit::nruns + run) * gridDim.x + blockIdx.x) * ngroups);
#        pragma unroll
            for (int i = 0; i < nbytes; i += 16 * MMQ_BATCH_NTHREADS) {
                if (i + 16 * MMQ_BATCH_NTHREADS <= nbytes || i + offset < nbytes) {
                    cp_async_cg_16<0>(dst + run * nbytes + i + offset, src + offset + i);
                }
            }
        }
    }

    __device__ void load_factors(float * factors) const { mmq_batch_norm_factors(factors, y, col0(), nfactors); }

    __device__ void store(const float (&acc)[MMQ_BATCH_WARP_TILES][ngroups][4],
                          const float * factors,
                          const int     i,
                          const bool    is_whole) const {
        float * out;
        int64_t stride_col;
        int     nrows;
        if (is_whole) {
            out        = mat.dst.data + i * MMQ_BATCH_TILE_ROWS;
            stride_col = mat.dst.stride_col;
            nrows      = mat.nrows - i * MMQ_BATCH_TILE_ROWS;
        } else {
            out        = mat.dst.partials + (2 * block + (i != tile0)) * y.ncols_padded() * MMQ_BATCH_TILE_ROWS;
            stride_col = MMQ_BATCH_TILE_ROWS;
            nrows      = MMQ_BATCH_TILE_ROWS;
        }

        const int col   = 2 * (threadIdx.x % 4);
        const int ncols = y.ncols - col0() - col;

        out += (col0() + col) * stride_col + mmq_batch_lane_row(0);
        nrows -= mmq_batch_lane_row(0);
#        pragma unroll
        for (int n = 0; n < ngroups; ++n) {
#        pragma unroll
            for (int c = 0; c < 2; ++c) {
                const int   j      = n * MMQ_BATCH_GROUP_COLS + c;
                const float factor = factors[col + j];
#        pragma unroll
                for (int m = 0; m < MMQ_BATCH_WARP_TILES; ++m) {
                    const int count = j < ncols ? nrows - 16 * m : 0;
                    mmq_batch_store(out + j * stride_col + 16 * m, factor * acc[m][n][c], factor * acc[m][n][2 + c],
                                    count, stride_col % 2 == 0);
                }
            }
        }
    }
};

#    endif  // AMPERE_MMA_AVAILABLE

// On an H100, room for a fifth warp leaves a third of the registers to the small kernel that waits for this one.
static constexpr int mmq_batch_bound_threads(const int ngroups) {
    return MMQ_BATCH_NWARPS == 4 && ngroups <= 3 ? 5 * WARP_SIZE : MMQ_BATCH_NTHREADS;
}

// blockIdx.x is the pass, so that blocks with the same weights run at the same time and share them in L2.
template <int ngroups>
__launch_bounds__(mmq_batch_bound_threads(ngroups), 8 / MMQ_BATCH_NWARPS) static __global__ void mul_mat_q_batch(
    const mmq_batch_product product) {
#    ifdef AMPERE_MMA_AVAILABLE
    const mmq_batch_matrix & mat = product.matrices[product.matrix_of_block(blockIdx.y)];

    const int block = blockIdx.y - mat.first_block;
    const int nk    = mat.dst.units_per_tile;
    const int unit0 = block * mat.dst.units_per_block;

    const mmq_batch_span span = { nk, unit0 / nk, unit0 % nk, min(mat.dst.units_per_block, mat.ntiles() * nk - unit0) };

    const mmq_batch_matrix_work<ngroups> work = { mat, product.y, block, span.tile0 };
    switch (mat.type) {
#        define MMQ_BATCH_CASE(type, ...) \
            case type:                    \
                return mmq_batch_stream<type>(mat, span, work);
        MMQ_BATCH_TYPES(MMQ_BATCH_CASE)
#        undef MMQ_BATCH_CASE
        default:
            __trap();
    }
#    else
    GGML_UNUSED(product);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

mmq_batch_y mmq_batch_shape(const int nvalues, const int ncols) {
    const int ngroups = (ncols + MMQ_BATCH_GROUP_COLS - 1) / MMQ_BATCH_GROUP_COLS;

    mmq_batch_y y = {};
    y.nvalues     = nvalues;
    y.ncols       = ncols;
    y.npasses     = (ngroups + MMQ_BATCH_MAX_GROUPS - 1) / MMQ_BATCH_MAX_GROUPS;
    y.ngroups     = (ngroups + y.npasses - 1) / y.npasses;

    // Kernels for 5 and 7 groups would make the build half as long again.
    y.ngroups += y.ngroups > 4 && y.ngroups % 2;
    return y;
}

int mmq_batch_max_blocks(const int device) {
    const auto & info = ggml_cuda_info().devices[device];
    const bool   two  = mmq_batch_block_dims(device).y == 4 && info.smpbo > 2 * MMQ_BATCH_NBYTES_SHARED;
    return std::max(info.nsm * (two ? 2 : 1), MMQ_BATCH_MAX_MATRICES);
}

size_t mmq_batch_partials_size(const mmq_batch_y & y, const int device) {
    return size_t(2) * mmq_batch_max_blocks(device) * y.ncols_padded() * MMQ_BATCH_TILE_ROWS;
}

// One thread adds up the partial sums of a value, so a narrow matrix is not spread over all the blocks that are free.
static constexpr int MMQ_BATCH_MAX_CUTS = 16;

void mmq_batch_plan(mmq_batch_product & product, float * partials, const int device) {
    int64_t nunits[MMQ_BATCH_MAX_MATRICES];
    int64_t unit_cost[MMQ_BATCH_MAX_MATRICES];
    int64_t enough = 0;
    for (int i = 0; i < product.nmatrices; ++i) {
        mmq_batch_matrix &     mat    = product.matrices[i];
        const mmq_batch_format format = mmq_batch_format_of(mat.type);

        mat.dst.units_per_tile = product.y.nvalues / format.nvalues;

        nunits[i]    = mat.ntiles() * int64_t(mat.dst.units_per_tile);
        unit_cost[i] = format.cost;
        enough       = std::max(enough, nunits[i] * unit_cost[i]);
    }

    // Gives each block about this much work.
    const auto divide = [&](const int64_t cost) {
        product.nblocks = 0;
        for (int i = 0; i < product.nmatrices; ++i) {
            mmq_batch_matrix & mat = product.matrices[i];

            const int fewest        = (mat.dst.units_per_tile + MMQ_BATCH_MAX_CUTS - 1) / MMQ_BATCH_MAX_CUTS;
            mat.first_block         = product.nblocks;
            mat.dst.units_per_block = std::clamp<int64_t>(cost / unit_cost[i], fewest, nunits[i]);
            product.nblocks += (nunits[i] + mat.dst.units_per_block - 1) / mat.dst.units_per_block;
        }
        return product.nblocks;
    };

    // One pass fills the GPU once, however many passes there are.
    const int max_blocks = mmq_batch_max_blocks(device);
    for (int64_t too_little = 0; enough - too_little > 1;) {
        const int64_t cost = (too_little + enough) / 2;
        if (divide(cost) <= max_blocks) {
            enough = cost;
        } else {
            too_little = cost;
        }
    }
    divide(enough);

    for (int i = 0; i < product.nmatrices; ++i) {
        mmq_batch_matrix & mat = product.matrices[i];

        const size_t offset = size_t(2) * mat.first_block * product.y.ncols_padded() * MMQ_BATCH_TILE_ROWS;
        mat.dst.partials    = mat.dst.units_per_block % mat.dst.units_per_tile == 0 ? nullptr : partials + offset;
    }
}

template <int ngroups> static void mmq_batch_launch(const mmq_batch_product & product, cudaStream_t stream) {
    CUDA_SET_SHARED_MEMORY_LIMIT(mul_mat_q_batch<ngroups>, MMQ_BATCH_NBYTES_SHARED);

    const dim3 block_nums(product.y.npasses, product.nblocks, 1);
    const dim3 block_dims = mmq_batch_block_dims(ggml_cuda_get_device());
    ggml_cuda_kernel_launch(mul_mat_q_batch<ngroups>, { block_nums, block_dims, MMQ_BATCH_NBYTES_SHARED, stream },
                            product);
}

void mmq_batch_mul(const mmq_batch_product & product, cudaStream_t stream) {
    switch (product.y.ngroups) {
        case 1:
            return mmq_batch_launch<1>(product, stream);
        case 2:
            return mmq_batch_launch<2>(product, stream);
        case 3:
            return mmq_batch_launch<3>(product, stream);
        case 4:
            return mmq_batch_launch<4>(product, stream);
        case 6:
            return mmq_batch_launch<6>(product, stream);
        case 8:
            return mmq_batch_launch<8>(product, stream);
        default:
            GGML_ABORT("fatal error");
    }
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
