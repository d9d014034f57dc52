#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "float.cuh"

#    include "types.cuh"

namespace {

constexpr int NWARPS = 4;
constexpr int NROWS  = 4;  // per warp

// Column i of dst is slot i % nused of token i / nused. A dense product has one slot, and no ids.
struct float_product {
    const char * x;
    const char * y;
    const char * ids;
    float *      dst;

    int64_t stride_row;  // all in bytes
    int64_t stride_expert;
    int64_t stride_slot;
    int64_t stride_token;
    int64_t stride_ids;

    int nvalues;
    int nrows;
    int ncols;
    int nused;
};

template <typename T, int n> struct alignas(sizeof(T) * n) run_of {
    T values[n];
};

// A lane takes every 32nd run of `width` values, for NROWS rows and ncols columns.
template <typename T, int width, int ncols>
__global__ void __launch_bounds__(NWARPS * WARP_SIZE) mul_mat_f_batch(const float_product p) {
    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    const int col0 = blockIdx.x * ncols;
    const int row0 = ((blockIdx.z * gridDim.y + blockIdx.y) * NWARPS + threadIdx.y) * NROWS;
    if (row0 >= p.nrows) {
        return;
    }

    const char * x = p.x;
    if (p.ids) {
        x += ((const int32_t *) (p.ids + col0 / p.nused * p.stride_ids))[col0 % p.nused] * p.stride_expert;
    }

    const run_of<float, width> * y[ncols];
#    pragma unroll
    for (int c = 0; c < ncols; ++c) {
        const int col = min(col0 + c, p.ncols - 1);
        y[c] = (const run_of<float, width> *) (p.y + col / p.nused * p.stride_token + col % p.nused * p.stride_slot);
    }

    float sums[NROWS][ncols] = {};
#    pragma unroll 2
    for (int k = threadIdx.x; k < p.nvalues / width; k += WARP_SIZE) {
#    pragma unroll
        for (int r = 0; r < NROWS; ++r) {
            const auto a = ((const run_of<T, width> *) (x + min(row0 + r, p.nrows - 1) * p.stride_row))[k];
#    pragma unroll
            for (int c = 0; c < ncols; ++c) {
                const auto b = y[c][k];
#    pragma unroll
                for (int i = 0; i < width; ++i) {
                    sums[r][c] = __fmaf_rn(float(a.values[i]), b.values[i], sums[r][c]);
                }
            }
        }
    }

#    pragma unroll
    for (int i = 0; i < NROWS * ncols; ++i) {
        const int   r   = i % NROWS;
        const int   c   = i / NROWS;
        const float sum = warp_reduce_sum(sums[r][c]);
        if (threadIdx.x == 0 && row0 + r < p.nrows && col0 + c < p.ncols) {
            p.dst[int64_t(col0 + c) * p.nrows + row0 + r] = sum;
        }
    }
}

template <typename T> void launch(const float_product & p, const bool aligned, cudaStream_t stream) {
    const int ncols   = aligned && !p.ids && p.ncols > 1 ? 4 : 1;
    const int nblocks = (p.nrows + NWARPS * NROWS - 1) / (NWARPS * NROWS);
    const int nlayers = nblocks / UINT16_MAX + 1;

    const auto kernel = !aligned   ? mul_mat_f_batch<T, 1, 1> :
                        ncols == 1 ? mul_mat_f_batch<T, 4, 1> :
                                     mul_mat_f_batch<T, 4, 4>;

    const dim3 block_nums((p.ncols + ncols - 1) / ncols, (nblocks + nlayers - 1) / nlayers, nlayers);
    ggml_cuda_kernel_launch(kernel, { block_nums, dim3(WARP_SIZE, NWARPS), 0, stream }, p);
}

}  // namespace

bool mmq_batch_can_mul_floats(const ggml_tensor * dst) {
    const ggml_tensor * x   = dst->src[0];
    const ggml_tensor * y   = dst->src[1];
    const ggml_tensor * ids = dst->src[2];

    const bool has_columns = ids ? ids->nb[0] == sizeof(int32_t) && (y->ne[1] == 1 || y->ne[1] == ids->ne[0]) :
                                   ggml_is_matrix(x) && (ggml_is_matrix(y) || ggml_is_contiguous(y));

    return has_columns && mmq_batch_is_float(x->type) && x->nb[0] == ggml_type_size(x->type) &&
           y->type == GGML_TYPE_F32 && y->nb[0] == sizeof(float) && dst->type == GGML_TYPE_F32 &&
           ggml_is_contiguous(dst) && !ggml_is_empty(dst);
}

void mmq_batch_mul_floats(const ggml_tensor * dst, cudaStream_t stream) {
    const ggml_tensor * x   = dst->src[0];
    const ggml_tensor * y   = dst->src[1];
    const ggml_tensor * ids = dst->src[2];

    float_product p = {};
    p.x             = (const char *) x->data;
    p.y             = (const char *) y->data;
    p.dst           = (float *) dst->data;
    p.stride_row    = x->nb[1];
    p.stride_token  = ids ? y->nb[2] : ggml_is_matrix(y) ? y->nb[1] : y->ne[0] * sizeof(float);
    p.nvalues       = x->ne[0];
    p.nrows         = x->ne[1];
    p.ncols         = ggml_nrows(dst);
    p.nused         = 1;
    if (ids) {
        p.ids           = (const char *) ids->data;
        p.stride_expert = x->nb[2];
        p.stride_slot   = y->ne[1] == 1 ? 0 : y->nb[1];
        p.stride_ids    = ids->nb[1];
        p.nused         = ids->ne[0];
    }

    const bool aligned = p.nvalues % 4 == 0 && ggml_cuda_is_aligned(x, 4 * x->nb[0]) && ggml_cuda_is_aligned(y, 16);

    const auto launch_type = x->type == GGML_TYPE_F32 ? launch<float> :
                             x->type == GGML_TYPE_F16 ? launch<half> :
                                                        launch<nv_bfloat16>;
    launch_type(p, aligned, stream);
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
