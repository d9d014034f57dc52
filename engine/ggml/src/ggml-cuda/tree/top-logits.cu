// The best k of a row of logits without sorting it. The row is dealt out to GROUPS groups; the k-th best of the
// groups' maxima is a bar that at least k values reach and few more do. A second pass, from L2, collects those.

#include "ggml-tree.h"
#include "top-logits.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

namespace {

constexpr int THREADS = 1024;
constexpr int GROUPS  = 2 * GGML_TOP_LOGITS_MAX;
constexpr int BATCH   = 16;  // loads in flight per thread: one SM reads the whole row, so latency is the limit

// Larger for a better entry, never equal for two entries, and never 0.
static __device__ uint64_t make_key(float x, int index) {
    const uint32_t bits = __float_as_uint(fmaxf(x, -INFINITY) + 0.0f);  // NaN is -inf, and -0 is 0

    return (uint64_t) (bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~(uint32_t) index;
}

static __device__ float key_value(uint64_t key) {
    const uint32_t bits = key >> 32;

    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

static __device__ int count_above(const uint64_t * keys, int n, uint64_t key) {
    int count = 0;
#    pragma unroll 8
    for (int i = 0; i < n; ++i) {
        count += keys[i] > key;
    }
    return count;
}

template <typename F> __device__ void for_each_value(const float * x, int n, F f) {
    for (int i0 = threadIdx.x; i0 < n; i0 += BATCH * THREADS) {
        float v[BATCH];
#    pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            v[b] = i0 + b * THREADS < n ? x[i0 + b * THREADS] : 0.0f;
        }
#    pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            if (i0 + b * THREADS < n) {
                f(v[b], i0 + b * THREADS);
            }
        }
    }
}

__global__ void __launch_bounds__(THREADS) top_logits(const float * src, int64_t stride, int n, int k, float * dst) {
    __shared__ uint64_t keys[THREADS];
    __shared__ uint64_t bar;
    __shared__ float    row_max;
    __shared__ float    sums[THREADS / WARP_SIZE];
    __shared__ int      n_found;

    ggml_cuda_pdl_sync();

    const float * x   = src + blockIdx.x * stride;
    float *       out = dst + (int64_t) blockIdx.x * (2 * k + 1);
    const int     tid = threadIdx.x;

    float best       = -INFINITY;
    int   best_index = tid;
    for_each_value(x, n, [&](float v, int i) {
        if (v > best) {
            best       = v;
            best_index = i;
        }
    });

    keys[tid] = tid < n ? make_key(best, best_index) : 0;
    __syncthreads();

    if (tid < GROUPS) {
        for (int i = tid + GROUPS; i < THREADS; i += GROUPS) {
            keys[tid] = max(keys[tid], keys[i]);
        }
    }
    __syncthreads();

    if (tid < min(GROUPS, n)) {
        const int rank = count_above(keys, GROUPS, keys[tid]);
        if (rank == 0) {
            row_max = key_value(keys[tid]);
        }
        if (rank == k - 1) {
            bar = keys[tid];
        }
    }

    // Runs once, unless more values reach the bar than fit: then the k-th best of those that fit is a higher bar.
    float sum;
    for (bool overflow = true; overflow;) {
        if (tid == 0) {
            n_found = 0;
        }
        __syncthreads();

        const uint64_t bar_key   = bar;
        const float    bar_value = key_value(bar_key);
        const float    shift     = row_max;

        sum = 0.0f;
        for_each_value(x, n, [&](float v, int i) {
            sum += __expf(v - shift);
            if (!(v < bar_value) && make_key(v, i) >= bar_key) {
                const int at = atomicAdd(&n_found, 1);
                if (at < THREADS) {
                    keys[at] = make_key(v, i);
                }
            }
        });
        __syncthreads();

        overflow = n_found > THREADS;

        if (tid < n_found) {
            const int rank = count_above(keys, min(n_found, THREADS), keys[tid]);
            if (overflow && rank == k - 1) {
                bar = keys[tid];
            }
            if (!overflow && rank < k) {
                out[rank]     = key_value(keys[tid]);
                out[k + rank] = (float) ~(uint32_t) keys[tid];
            }
        }
        __syncthreads();
    }

    sum = warp_reduce_sum(sum);
    if (tid % WARP_SIZE == 0) {
        sums[tid / WARP_SIZE] = sum;
    }
    __syncthreads();

    if (tid < WARP_SIZE) {
        sum = warp_reduce_sum(sums[tid]);
        if (tid == 0) {
            out[2 * k] = row_max + logf(sum);
        }
    }
}

}  // namespace

bool ggml_cuda_top_logits_supported() {
    return true;
}

void ggml_cuda_op_top_logits(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * src = dst->src[0];

    ggml_cuda_kernel_launch(top_logits, { (unsigned) dst->ne[1], THREADS, 0, ctx.stream() }, (const float *) src->data,
                            (int64_t) (src->nb[1] / sizeof(float)), (int) src->ne[0], (int) dst->ne[0] / 2,
                            (float *) dst->data);
}

#else

bool ggml_cuda_top_logits_supported() {
    return false;
}

void ggml_cuda_op_top_logits(ggml_backend_cuda_context &, ggml_tensor *) {
    GGML_ABORT("not supported on HIP and MUSA");
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
