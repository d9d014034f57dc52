// Read along a row of the result, the transposed operand would yield 4 bytes of each 32 that memory delivers. Square
// tiles in shared memory let both the reads and the writes be dense.

#include "concat.cuh"

static constexpr int CONCAT_TILE      = 64;
static constexpr int CONCAT_TILE_STEP = 4;  // lines of a tile that a block moves at once

struct concat_operand {
    const float * data;
    int64_t       stride[3];
};

// blockIdx.x counts tiles along a row, and blockIdx.y across the rows. The first operand has the first na values.
__launch_bounds__(CONCAT_TILE * CONCAT_TILE_STEP) static __global__ void concat_transposed(const concat_operand a,
                                                                                           const concat_operand b,
                                                                                           float *              dst,
                                                                                           const int            na,
                                                                                           const int            ne0,
                                                                                           const int            ne1) {
    __shared__ float tile[CONCAT_TILE][CONCAT_TILE + 1];

    const int first_0 = blockIdx.x * CONCAT_TILE;
    const int first_1 = blockIdx.y * CONCAT_TILE;

    const int     row   = min(first_1 + int(threadIdx.x), ne1 - 1);
    const float * row_a = a.data + row * a.stride[1] + blockIdx.z * a.stride[2];
    const float * row_b = b.data + row * b.stride[1] + blockIdx.z * b.stride[2];

    ggml_cuda_pdl_sync();
#pragma unroll
    for (int line = 0; line < CONCAT_TILE; line += CONCAT_TILE_STEP) {
        const int i0 = min(first_0 + line + int(threadIdx.y), ne0 - 1);

        tile[line + threadIdx.y][threadIdx.x] = *(i0 < na ? row_a + i0 * a.stride[0] : row_b + (i0 - na) * b.stride[0]);
    }
    __syncthreads();

#pragma unroll
    for (int line = 0; line < CONCAT_TILE; line += CONCAT_TILE_STEP) {
        const int i0 = first_0 + threadIdx.x;
        const int i1 = first_1 + line + threadIdx.y;
        if (i0 < ne0 && i1 < ne1) {
            dst[(int64_t(blockIdx.z) * ne1 + i1) * ne0 + i0] = tile[threadIdx.x][line + threadIdx.y];
        }
    }
}

bool ggml_cuda_should_use_concat_transposed(const ggml_tensor * dst) {
    constexpr int max_blocks = 65535;

    const ggml_tensor * b = dst->src[1];
    return dst->type == GGML_TYPE_F32 && dst->op_params[0] == 0 && ggml_is_contiguous(dst) &&
           b->nb[1] == sizeof(float) && b->ne[0] >= CONCAT_TILE && dst->ne[0] <= max_blocks * CONCAT_TILE &&
           dst->ne[1] <= max_blocks * CONCAT_TILE && dst->ne[2] <= max_blocks && dst->ne[3] == 1;
}

void ggml_cuda_op_concat_transposed(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const auto operand = [](const ggml_tensor * t) {
        concat_operand result = { (const float *) t->data, {} };
        for (int dim = 0; dim < 3; ++dim) {
            result.stride[dim] = t->nb[dim] / sizeof(float);
        }
        return result;
    };

    const int ne0 = dst->ne[0];
    const int ne1 = dst->ne[1];

    const dim3 block_nums((ne0 + CONCAT_TILE - 1) / CONCAT_TILE, (ne1 + CONCAT_TILE - 1) / CONCAT_TILE, dst->ne[2]);
    const dim3 block_dims(CONCAT_TILE, CONCAT_TILE_STEP, 1);
    ggml_cuda_kernel_launch(concat_transposed, { block_nums, block_dims, 0, ctx.stream() }, operand(dst->src[0]),
                            operand(dst->src[1]), (float *) dst->data, int(dst->src[0]->ne[0]), ne0, ne1);
}
