// The matrix multiplication kernel of mmq-batch and the division of its work.

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "share.cuh"

#    include <algorithm>

#    ifdef AMPERE_MMA_AVAILABLE

// What one CUDA block does for a matrix; see mmq_batch_stream.
template <int ngroups>
struct mmq_batch_matrix_work : mmq_batch_share<MMQ_BATCH_TILE_ROWS, MMQ_BATCH_WARP_TILES, ngroups> {
    template <typename unit> __device__ void load_y(const uint32_t dst, int, const int k) const {
        using y_t = typename unit::y_t;

        constexpr int nbytes = ngroups * sizeof(y_t);

#        pragma unroll
        for (int run = 0; run < unit::nruns; ++run) {
            mmq_batch_load_run<nbytes>(dst + run * nbytes, this->template run<y_t>(k * unit::nruns + run));
        }
    }
};

#    endif  // AMPERE_MMA_AVAILABLE

// On an H100, room for a fifth warp leaves a third of the registers to the small kernel that waits for this one.
static constexpr int mmq_batch_bound_threads(const int ngroups) {
    return !MMQ_BATCH_HAS_LOADERS && ngroups <= 3 ? 5 * WARP_SIZE : MMQ_BATCH_NTHREADS;
}

template <int ngroups>
__launch_bounds__(mmq_batch_bound_threads(ngroups), MMQ_BATCH_HAS_LOADERS ? 1 : 2) static __global__ void
mul_mat_q_batch(const mmq_batch_product product) {
#    ifdef AMPERE_MMA_AVAILABLE
    const mmq_batch_matrix_work<ngroups> work = { { product } };
    switch (work.mat.type) {
#        define MMQ_BATCH_CASE(type, ...) \
            case type:                    \
                return mmq_batch_stream<type>(work.mat, work.span, work);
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
    const bool two = mmq_batch_block_dims(device).y == MMQ_BATCH_LOAD_WARPS && info.smpbo > 2 * MMQ_BATCH_NBYTES_SHARED;
    return std::max(info.nsm * (two ? 2 : 1), MMQ_BATCH_MAX_MATRICES);
}

size_t mmq_batch_partials_size(const mmq_batch_y & y, const int device) {
    const int nrows = std::max(mmq_batch_max_blocks(device) * MMQ_BATCH_TILE_ROWS,
                               mmq_batch_f16_max_blocks(device) * MMQ_BATCH_F16_TILE_ROWS);
    return size_t(2) * y.ncols_padded() * nrows;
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
        mat.dst.tile_rows      = product.y.tile_rows();

        nunits[i]    = mat.ntiles(mat.dst.tile_rows) * int64_t(mat.dst.units_per_tile);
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
    const int max_blocks = product.y.f16 ? mmq_batch_f16_max_blocks(device) : mmq_batch_max_blocks(device);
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

        const size_t offset = size_t(2) * mat.first_block * product.y.ncols_padded() * mat.dst.tile_rows;
        mat.dst.partials    = mat.dst.units_per_block % mat.dst.units_per_tile == 0 ? nullptr : partials + offset;
    }
}

void mmq_batch_mul(const mmq_batch_product & product, cudaStream_t stream) {
    mmq_batch_with_ngroups(product.y, [&](const auto ngroups) {
        constexpr auto kernel = mul_mat_q_batch<decltype(ngroups)::value>;
        CUDA_SET_SHARED_MEMORY_LIMIT(kernel, MMQ_BATCH_NBYTES_SHARED);

        const dim3 block_nums(product.y.npasses, product.nblocks, 1);
        const dim3 block_dims = mmq_batch_block_dims(ggml_cuda_get_device());
        ggml_cuda_kernel_launch(kernel, { block_nums, block_dims, MMQ_BATCH_NBYTES_SHARED, stream }, product);
    });
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
