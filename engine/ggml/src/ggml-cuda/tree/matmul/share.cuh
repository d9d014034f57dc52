#pragma once

// One CUDA block's share of a product with dense matrices: where its operands are, and where its sums go.

#include "stream.cuh"

// Calls launch with y.ngroups as a constant.
template <typename F> static void mmq_batch_with_ngroups(const mmq_batch_y & y, const F & launch) {
    switch (y.ngroups) {
        case 1:
            return launch(std::integral_constant<int, 1>());
        case 2:
            return launch(std::integral_constant<int, 2>());
        case 3:
            return launch(std::integral_constant<int, 3>());
        case 4:
            return launch(std::integral_constant<int, 4>());
        case 6:
            return launch(std::integral_constant<int, 6>());
        case 8:
            return launch(std::integral_constant<int, 8>());
        default:
            GGML_ABORT("fatal error");
    }
}

#ifdef AMPERE_MMA_AVAILABLE

// The units of a matrix's block.
template <int tile_rows>
static __device__ __forceinline__ mmq_batch_span mmq_batch_span_of(const mmq_batch_matrix & mat, const int block) {
    const int nk    = mat.dst.units_per_tile;
    const int unit0 = block * mat.dst.units_per_block;
    return { nk, unit0 / nk, unit0 % nk, min(mat.dst.units_per_block, mat.ntiles(tile_rows) * nk - unit0) };
}

// blockIdx.x is the pass, so that blocks with the same weights run at the same time and share them in L2.
template <int tile_rows, int warp_tiles, int ngroups_> struct mmq_batch_share {
    static constexpr int ngroups  = ngroups_;
    static constexpr int nfactors = ngroups * MMQ_BATCH_GROUP_COLS;

    const mmq_batch_matrix & mat;
    const mmq_batch_y &      y;
    const int                block;
    const mmq_batch_span     span;

    __device__ mmq_batch_share(const mmq_batch_product & product) :
        mat(product.matrices[product.matrix_of_block(blockIdx.y)]),
        y(product.y),
        block(blockIdx.y - mat.first_block),
        span(mmq_batch_span_of<tile_rows>(mat, block)) {}

    __device__ int col0() const { return blockIdx.x * nfactors; }

    __device__ mmq_batch_tile tile(const int i) const {
        return { mat.x + int64_t(i) * (tile_rows * mat.stride_row), mat.nrows - i * tile_rows };
    }

    // The groups of the i-th run of values.
    template <typename y_t> __device__ const y_t * run(const int i) const {
        const void * all = std::is_same_v<y_t, mmq_batch_y_q8>  ? (void *) y.q8 :
                           std::is_same_v<y_t, mmq_batch_y_f16> ? (void *) y.f16 :
                                                                  y.f32;
        return (const y_t *) all + (i * gridDim.x + blockIdx.x) * ngroups;
    }

    __device__ void load_factors(float * factors) const {
        mmq_batch_norm_factors<MMQ_BATCH_NWORKERS>(factors, y, col0(), nfactors);
    }

    __device__ void store(const float (&acc)[warp_tiles][ngroups][4],
                          const float * factors,
                          const int     i,
                          const bool    is_whole) const {
        float * out;
        int64_t stride_col;
        int     nrows;
        if (is_whole) {
            out        = mat.dst.data + i * tile_rows;
            stride_col = mat.dst.stride_col;
            nrows      = mat.nrows - i * tile_rows;
        } else {
            out        = mat.dst.partials + (2 * block + (i != span.tile0)) * y.ncols_padded() * tile_rows;
            stride_col = tile_rows;
            nrows      = tile_rows;
        }

        const int row   = mmq_batch_lane_row<warp_tiles>(0);
        const int col   = 2 * (threadIdx.x % 4);
        const int ncols = y.ncols - col0() - col;

        out += (col0() + col) * stride_col + row;
        nrows -= row;
#    pragma unroll
        for (int n = 0; n < ngroups; ++n) {
#    pragma unroll
            for (int c = 0; c < 2; ++c) {
                const int   j      = n * MMQ_BATCH_GROUP_COLS + c;
                const float factor = factors[col + j];
#    pragma unroll
                for (int m = 0; m < warp_tiles; ++m) {
                    const int count = j < ncols ? nrows - 16 * m : 0;
                    mmq_batch_store(out + j * stride_col + 16 * m, factor * acc[m][n][c], factor * acc[m][n][2 + c],
                                    count, stride_col % 2 == 0);
                }
            }
        }
    }
};

#endif  // AMPERE_MMA_AVAILABLE
