// Wide products in int8: the kernels of mmq-batch, with the work divided for many passes of 64 columns.

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "wide.cuh"

#    include <algorithm>

mmq_wide_y_int8::mmq_wide_y_int8(ggml_backend_cuda_context & ctx, const mmq_wide_product & product) :
    y(mmq_batch_shape(product.nvalues, product.ncols)) {
    const size_t size = size_t(y.nvalues) * y.ncols_padded();

    y.eps = product.eps;
    y.q8  = q8.alloc(ctx.pool(), size / (mmq_batch_y_q8::nvalues * MMQ_BATCH_GROUP_COLS));
    if (product.has_f32_weights()) {
        y.f32 = f32.alloc(ctx.pool(), size / (mmq_batch_y_f32::nvalues * MMQ_BATCH_GROUP_COLS));
    }
    if (product.input.op == MMQ_BATCH_OP_NORM || product.input.op == MMQ_BATCH_OP_ADD_NORM) {
        y.squares = squares.alloc(ctx.pool(), size / QK_K);
    }
    mmq_batch_quantize(product.input, y, ctx.stream());
}

// Gives each block of a pass units_of(matrix) units. Returns the time of the slowest, in the units' costs.
template <typename F> static int64_t mmq_wide_divide(mmq_batch_product & product, const F & units_of) {
    int64_t slowest = 0;

    product.nblocks = 0;
    for (int i = 0; i < product.nmatrices; ++i) {
        mmq_batch_matrix &     mat    = product.matrices[i];
        const mmq_batch_format format = mmq_batch_format_of(mat.type);

        mat.first_block         = product.nblocks;
        mat.dst.units_per_tile  = product.y.nvalues / format.nvalues;
        mat.dst.units_per_block = units_of(mat);

        product.nblocks += (int64_t(mat.ntiles()) * mat.dst.units_per_tile - 1) / mat.dst.units_per_block + 1;
        if (mat.type != GGML_TYPE_F32) {
            slowest = std::max(slowest, int64_t(mat.dst.units_per_block) * format.cost);
        }
    }
    return slowest;
}

// A block for each tile and pass needs no partial sums, and the blocks of a wave read the same activations at the same
// time. Equal runs of units leave no SM idle in a last wave, but are only faster if the activations stay in L2.
static void mmq_wide_plan(mmq_batch_product & product, const int device) {
    const int max_blocks = mmq_batch_max_blocks(device);
    const int npasses    = product.y.npasses;

    const int64_t time_tile  = mmq_wide_divide(product, [](const auto & mat) { return mat.dst.units_per_tile; });
    const int64_t nblocks    = int64_t(product.nblocks) * npasses;
    const int64_t time_waves = (nblocks + max_blocks - 1) / max_blocks * time_tile;

    int nbytes_l2;
    CUDA_CHECK(cudaDeviceGetAttribute(&nbytes_l2, cudaDevAttrL2CacheSize, device));
    if (int64_t(product.y.nvalues) * product.y.ncols > nbytes_l2 / 3) {
        return;
    }

    for (int64_t time = std::max(nblocks * time_tile / max_blocks, time_tile / 8); time < time_waves * 9 / 10;
         time += time / 32 + 1) {
        mmq_batch_product runs = product;
        mmq_wide_divide(runs, [&](const auto & mat) { return time / mmq_batch_format_of(mat.type).cost + 1; });
        if (runs.nblocks * npasses <= max_blocks) {
            product = runs;
            return;
        }
    }
}

void mmq_wide_mul_int8(ggml_backend_cuda_context & ctx, const mmq_wide_product & wide) {
    const mmq_wide_y_int8 input(ctx, wide);

    mmq_batch_product product = {};
    product.y                 = input.y;
    product.nmatrices         = wide.nmatrices;
    std::copy_n(wide.matrices, wide.nmatrices, product.matrices);
    mmq_wide_plan(product, ctx.device);

    const size_t partials_per_block = size_t(2) * product.y.ncols_padded() * MMQ_BATCH_TILE_ROWS;

    ggml_cuda_pool_alloc<float> partials(ctx.pool());
    for (int i = 0; i < product.nmatrices; ++i) {
        mmq_batch_matrix & mat = product.matrices[i];
        if (mat.dst.units_per_block % mat.dst.units_per_tile != 0) {
            float * all      = partials.get() ? partials.get() : partials.alloc(product.nblocks * partials_per_block);
            mat.dst.partials = all + mat.first_block * partials_per_block;
        }
    }
    mmq_batch_mul(product, ctx.stream());
    mmq_batch_finish(product, ctx.stream());
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
