// The small kernels around the matrix multiplication of mmq-batch: all read results that may be partial sums.

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "types.cuh"
#    include "../ptx.cuh"
#    include "ggml-cuda/unary.cuh"

// With these block sizes and the launch bounds below, a whole grid can wait on the SMs as the matrix multiplication
// before it ends. Only then can the one after it start to load weights.
static constexpr int MMQ_BATCH_SMALL_NWARPS  = 4;
static constexpr int MMQ_BATCH_FINISH_NWARPS = 8;

// Hopper's matrix multiplication leaves fewer registers. Older GPUs, for which the kernels are empty, cannot hold that
// many threads.
static constexpr int mmq_batch_min_blocks([[maybe_unused]] const int n, [[maybe_unused]] const int n_hopper) {
#    ifdef AMPERE_MMA_AVAILABLE
    return __CUDA_ARCH__ == GGML_CUDA_CC_HOPPER ? n_hopper : n;
#    else
    return 1;
#    endif  // AMPERE_MMA_AVAILABLE
}

#    ifdef AMPERE_MMA_AVAILABLE

// Reads nruns runs of 4 values, 16 apart, from one tile of a column. These kernels are bound by latency, so the steps
// are separate: addresses can be ready before the data is, and the first nloads terms of several readers load at once.
template <int nruns, int nloads> struct mmq_batch_reader {
    const float * first;
    const float * rest;  // term i > 0 is at rest + i*stride
    int           stride;
    int           nterms = 1;
    float4        terms[nloads][nruns];

    __device__ mmq_batch_reader(const mmq_batch_f32 & src, const int row, const int col, const mmq_batch_y & y) {
        first  = src.data + col * src.stride_col + row / QK_K * src.stride_256 + row % QK_K;
        rest   = nullptr;
        stride = 2 * y.ncols_padded() * src.tile_rows;
        if (src.nvectors) {
            nterms = src.nvectors;
            rest   = first;
            stride = y.nvalues;
        } else if (src.partials) {
            const int unit0  = (row >> (__ffs(src.tile_rows) - 1)) * src.units_per_tile;
            const int block0 = unit0 / src.units_per_block;

            nterms = (unit0 + src.units_per_tile - 1) / src.units_per_block - block0 + 1;
            if (nterms > 1) {
                // For all blocks but the first, this tile is the one that they start with.
                rest  = src.partials + block0 * stride + col * src.tile_rows + (row & (src.tile_rows - 1));
                first = block0 * src.units_per_block < unit0 ? rest + stride / 2 : rest;
            }
        }
    }

    __device__ void load(const int term0 = 0) {
#        pragma unroll
        for (int j = 0; j < nloads; ++j) {
            const float * p = term0 + j == 0 ? first : rest + (term0 + j) * stride;
#        pragma unroll
            for (int i = 0; i < nruns; ++i) {
                terms[j][i] = term0 + j < nterms ? *(const float4 *) (p + 16 * i) : float4{};
            }
        }
    }

    // Follows load(), and adds to v.
    __device__ void sum(float (&v)[4 * nruns]) {
#        pragma unroll 1
        for (int term0 = nloads;; term0 += nloads) {
#        pragma unroll
            for (int j = 0; j < nloads; ++j) {
#        pragma unroll
                for (int i = 0; i < nruns; ++i) {
                    v[4 * i + 0] += terms[j][i].x;
                    v[4 * i + 1] += terms[j][i].y;
                    v[4 * i + 2] += terms[j][i].z;
                    v[4 * i + 3] += terms[j][i].w;
                }
            }
            if (term0 >= nterms) {
                return;
            }
            load(term0);
        }
    }
};

// The scale of a sub-block, of which the lane has 8 values. Rounding can add 1/2 to each of the 32 magnitudes.
static __device__ __forceinline__ float mmq_batch_scale(const float (&v)[8]) {
    float largest = 0.0f;
    float total   = 0.0f;
#        pragma unroll
    for (int i = 0; i < 8; ++i) {
        largest = fmaxf(largest, fabsf(v[i]));
        total += fabsf(v[i]);
    }
    const float least = fmaxf(warp_reduce_max<4>(largest) * (1.0f / 127),
                              warp_reduce_sum<4>(total) * (1.0f / (MMQ_BATCH_MAX_Y_SUM - 17)));
    return __uint_as_float((__float_as_uint(least) + 0x1FFF) & ~0x1FFF);  // up to the next TF32
}

// Rounds 8 values to int8.
static __device__ __forceinline__ int2 mmq_batch_round(const float (&v)[8], const float d) {
    const float id = d > 0.0f ? __frcp_rn(d) : 0.0f;

    uint32_t q[2] = {};
#        pragma unroll
    for (int i = 0; i < 8; ++i) {
        q[i / 4] |= uint32_t(__float2int_rn(v[i] * id) & 0xFF) << 8 * (i % 4);
    }
    return make_int2(q[0], q[1]);
}

// Writes the lane's 8 activations to column c of the run that has them.
static __device__ __forceinline__ void mmq_batch_write(mmq_batch_y_q8 & out, const float (&v)[8], const int c) {
    const int s = threadIdx.x / 4;
    const int t = threadIdx.x % 4;

    const float d   = mmq_batch_scale(v);
    const int2  q   = mmq_batch_round(v, d);
    const float sum = warp_reduce_sum<4>(float(ggml_cuda_dp4a(q.x, 0x01010101, ggml_cuda_dp4a(q.y, 0x01010101, 0))));

    ((int2 *) &out.qs[s / 2 % 2][4 * c + t])[s % 2] = q;
    if (t == 0) {
        ((float *) &out.d[s / 2 % 2][c])[s % 2] = d * MMQ_BATCH_Y_GAIN;
        out.sums[4 * c + s % 4]                 = mmq_batch_round_tf32(d * sum);
    }
}

static __device__ __forceinline__ void mmq_batch_write(mmq_batch_y_f16 & out, const float (&v)[8], const int c) {
    const int s = threadIdx.x / 4;
    const int t = threadIdx.x % 4;

    float largest = 0x1p-100f;
#        pragma unroll
    for (int i = 0; i < 8; ++i) {
        largest = fmaxf(largest, fabsf(v[i]));
    }

    // The largest of the warp's values gets the exponent 14.
    const uint32_t d  = (__reduce_max_sync(0xFFFFFFFF, __float_as_uint(largest)) & 0x7F800000) - (14 << 23);
    const float    id = __uint_as_float((254 << 23) - d);
#        pragma unroll
    for (int i = 0; i < 4; ++i) {
        out.pairs[4 * (s % 4) + i][c][t] = __floats2half2_rn(v[2 * i] * id, v[2 * i + 1] * id);
    }
    if (threadIdx.x % 16 == 0) {
        out.d[c] = __uint_as_float(d);
    }
}

// Waits for the kernel before, then computes the lane's 8 activations: 4 from row and 4 from row + 16.
// Returns their sum of squares before the norm.
template <mmq_batch_op op>
static __device__ __forceinline__ float mmq_batch_activations(float (&v)[8],
                                                              const mmq_batch_input & in,
                                                              const mmq_batch_y &     y,
                                                              const int               row,
                                                              const int               col) {
    constexpr bool has_b    = op != MMQ_BATCH_OP_COPY && op != MMQ_BATCH_OP_NORM;
    constexpr bool has_norm = op == MMQ_BATCH_OP_NORM || op == MMQ_BATCH_OP_ADD_NORM || op == MMQ_BATCH_OP_GATED_NORM;

    // A projection back to the residual has few rows, and so many partial sums for each.
    mmq_batch_reader<2, op == MMQ_BATCH_OP_ADD_NORM ? 8 : 2> reader_a(in.a, row, col, y);
    mmq_batch_reader<2, op == MMQ_BATCH_OP_SILU ? 2 : 1>     reader_b(in.b, row, col, y);

    const float * weight = nullptr;
    if constexpr (has_norm) {
        weight = in.weight + (op == MMQ_BATCH_OP_GATED_NORM ? row & (in.norm_size - 1) : row);
        ggml_cuda_prefetch_l2(weight);
        ggml_cuda_prefetch_l2(weight + 16);
    }

    ggml_cuda_pdl_sync();
    if (col >= y.ncols) {
        return 0.0f;
    }

    float b[8] = {};
    float w[8];
    reader_a.load();
    if constexpr (has_b) {
        reader_b.load();
    }
#        pragma unroll
    for (int i = 0; i < 8; ++i) {
        w[i] = has_norm ? weight[16 * (i / 4) + i % 4] : 1.0f;
    }
    reader_a.sum(v);
    if constexpr (has_b) {
        reader_b.sum(b);
    }

    if constexpr (op == MMQ_BATCH_OP_ADD_NORM) {
#        pragma unroll
        for (int i = 0; i < 8; ++i) {
            v[i] += b[i];
        }
        float4 * sum = (float4 *) (in.sum + int64_t(col) * y.nvalues + row);
        sum[0]       = make_float4(v[0], v[1], v[2], v[3]);
        sum[4]       = make_float4(v[4], v[5], v[6], v[7]);
    }

    // A norm has the same bits with and without the sum before it, so this rounding is not left to the compiler.
    float squares = 0.0f;
#        pragma unroll
    for (int i = 0; i < 8; ++i) {
        squares = __fmaf_rn(v[i], v[i], squares);
    }

    float scale = 1.0f;
    if constexpr (op == MMQ_BATCH_OP_GATED_NORM) {
        for (int offset = 1; offset < in.norm_size / 8; offset *= 2) {
            squares += __shfl_xor_sync(0xFFFFFFFF, squares, offset);
        }
        scale = rsqrtf(squares / in.norm_size + y.eps);
    }

#        pragma unroll
    for (int i = 0; i < 8; ++i) {
        v[i] = __fmul_rn(v[i], scale * w[i]);
        if constexpr (op == MMQ_BATCH_OP_SIGMOID) {
            v[i] /= 1.0f + expf(-b[i]);
        } else if constexpr (op == MMQ_BATCH_OP_SILU || op == MMQ_BATCH_OP_GATED_NORM) {
            v[i] *= ggml_cuda_op_silu_single(b[i]);
        }
    }
    return squares;
}

#    endif  // AMPERE_MMA_AVAILABLE

// A warp makes 256 values of one column. Lane 4*s + t has the part of sub-block s that MMA lane t needs.
template <mmq_batch_op op>
__launch_bounds__(MMQ_BATCH_SMALL_NWARPS * WARP_SIZE,
                  op == MMQ_BATCH_OP_ADD_NORM ? 4 : mmq_batch_min_blocks(9, op == MMQ_BATCH_OP_SILU ? 10 : 9)) static
    __global__ void
    quantize_mmq_batch(const mmq_batch_input in, const mmq_batch_y y) {
#    ifdef AMPERE_MMA_AVAILABLE
    ggml_cuda_pdl_lc();

    const int s   = threadIdx.x / 4;
    const int t   = threadIdx.x % 4;
    const int row = blockIdx.x * QK_K + 32 * s + 4 * t;
    const int col = blockIdx.y * MMQ_BATCH_SMALL_NWARPS + threadIdx.y;

    float v[8]    = {};
    float squares = mmq_batch_activations<op>(v, in, y, row, col);
    if constexpr (op == MMQ_BATCH_OP_NORM || op == MMQ_BATCH_OP_ADD_NORM) {
        squares = warp_reduce_sum(squares);
        if (threadIdx.x == 0) {
            y.squares[col * gridDim.x + blockIdx.x] = squares;
        }
    }

    const int ngroups = y.npasses * y.ngroups;
    const int group   = col / MMQ_BATCH_GROUP_COLS;
    const int c       = col % MMQ_BATCH_GROUP_COLS;

    const int run = (2 * blockIdx.x + s / 4) * ngroups + group;
    if (y.f16) {
        mmq_batch_write(y.f16[run], v, c);
    } else {
        mmq_batch_write(y.q8[run], v, c);
    }

    if (y.f32) {
        mmq_batch_y_f32 & plain = y.f32[(8 * blockIdx.x + s) * ngroups + group];

        plain.values[0][4 * c + t] = make_float4(v[0], v[1], v[2], v[3]);
        plain.values[1][4 * c + t] = make_float4(v[4], v[5], v[6], v[7]);
    }
#    else
    GGML_UNUSED_VARS(in, y);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

// blockIdx.x is a block of the matrix multiplication. The blocks that started inside a tile share out its columns.
__launch_bounds__(MMQ_BATCH_FINISH_NWARPS * WARP_SIZE, mmq_batch_min_blocks(6, 8)) static __global__ void
finish_mmq_batch(const mmq_batch_product product) {
#    ifdef AMPERE_MMA_AVAILABLE
    static_assert(MMQ_BATCH_TILE_ROWS == 4 * WARP_SIZE, "a warp covers one column of that many rows");

    ggml_cuda_pdl_lc();

    const mmq_batch_matrix & mat = product.matrices[product.matrix_of_block(blockIdx.x)];

    const int nk     = mat.dst.units_per_tile;
    const int block  = blockIdx.x - mat.first_block;
    const int tile   = block * mat.dst.units_per_block / nk;
    const int block0 = tile * nk / mat.dst.units_per_block + 1;
    const int block1 = (tile * nk + nk - 1) / mat.dst.units_per_block + 1;
    const int row    = tile * mat.dst.tile_rows + blockIdx.z * MMQ_BATCH_TILE_ROWS + 4 * threadIdx.x;
    const int col0   = (blockIdx.y * (block1 - block0) + block - block0) * MMQ_BATCH_FINISH_NWARPS + threadIdx.y;

    ggml_cuda_pdl_sync();
    if (block < block0 || row >= mat.nrows) {
        return;
    }

    for (int col = col0; col < product.y.ncols; col += gridDim.y * (block1 - block0) * MMQ_BATCH_FINISH_NWARPS) {
        mmq_batch_reader<1, 4> reader(mat.dst, row, col, product.y);

        float v[4] = {};
        reader.load();
        reader.sum(v);

        float * dst = mat.dst.data + col * mat.dst.stride_col + row;
        if (mat.nrows % 4 == 0) {
            *(float4 *) dst = make_float4(v[0], v[1], v[2], v[3]);
            continue;
        }
#        pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (row + i < mat.nrows) {
                dst[i] = v[i];
            }
        }
    }
#    else
    GGML_UNUSED(product);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

// A thread adds up 4 values of the column blockIdx.y.
static __global__ void add_vectors_mmq_batch(const mmq_batch_f32 src, const mmq_batch_y y, float * dst) {
#    ifdef AMPERE_MMA_AVAILABLE
    ggml_cuda_pdl_lc();

    const int row = blockIdx.x * QK_K + 4 * threadIdx.x;

    mmq_batch_reader<1, 4> reader(src, row, blockIdx.y, y);
    ggml_cuda_pdl_sync();

    float v[4] = {};
    reader.load();
    reader.sum(v);
    *(float4 *) (dst + int64_t(blockIdx.y) * y.nvalues + row) = make_float4(v[0], v[1], v[2], v[3]);
#    else
    GGML_UNUSED_VARS(src, y, dst);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

template <mmq_batch_op op>
static void mmq_batch_launch_quantize(const mmq_batch_input & input, const mmq_batch_y & y, cudaStream_t stream) {
    const dim3 block_nums(y.nvalues / QK_K, y.ncols_padded() / MMQ_BATCH_SMALL_NWARPS, 1);
    const dim3 block_dims(WARP_SIZE, MMQ_BATCH_SMALL_NWARPS, 1);
    ggml_cuda_kernel_launch(quantize_mmq_batch<op>, { block_nums, block_dims, 0, stream }, input, y);
}

void mmq_batch_quantize(const mmq_batch_input & input, const mmq_batch_y & y, cudaStream_t stream) {
    switch (input.op) {
        case MMQ_BATCH_OP_COPY:
            return mmq_batch_launch_quantize<MMQ_BATCH_OP_COPY>(input, y, stream);
        case MMQ_BATCH_OP_NORM:
            return mmq_batch_launch_quantize<MMQ_BATCH_OP_NORM>(input, y, stream);
        case MMQ_BATCH_OP_ADD_NORM:
            return mmq_batch_launch_quantize<MMQ_BATCH_OP_ADD_NORM>(input, y, stream);
        case MMQ_BATCH_OP_SILU:
            return mmq_batch_launch_quantize<MMQ_BATCH_OP_SILU>(input, y, stream);
        case MMQ_BATCH_OP_SIGMOID:
            return mmq_batch_launch_quantize<MMQ_BATCH_OP_SIGMOID>(input, y, stream);
        case MMQ_BATCH_OP_GATED_NORM:
            return mmq_batch_launch_quantize<MMQ_BATCH_OP_GATED_NORM>(input, y, stream);
    }
}

void mmq_batch_finish(const mmq_batch_product & product, cudaStream_t stream) {
    bool split = false;
    for (int i = 0; i < product.nmatrices; ++i) {
        split = split || product.matrices[i].dst.partials;
    }
    if (!split) {
        return;
    }
    const dim3 block_nums(product.nblocks, product.y.npasses, product.y.tile_rows() / MMQ_BATCH_TILE_ROWS);
    const dim3 block_dims(WARP_SIZE, MMQ_BATCH_FINISH_NWARPS, 1);
    ggml_cuda_kernel_launch(finish_mmq_batch, { block_nums, block_dims, 0, stream }, product);
}

void mmq_batch_add_vectors(const mmq_batch_f32 & src, const mmq_batch_y & y, float * dst, cudaStream_t stream) {
    const dim3 block_nums(y.nvalues / QK_K, y.ncols, 1);
    ggml_cuda_kernel_launch(add_vectors_mmq_batch, { block_nums, QK_K / 4, 0, stream }, src, y, dst);
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
