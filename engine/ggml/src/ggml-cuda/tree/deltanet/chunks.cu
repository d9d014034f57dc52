// DeltaNet in chunks of 16 tokens. With S the state before a chunk, and D the decays since then:
//
//   U  = solve * (V - D K S)      what each token writes
//   O  = D Q S + attend * U
//   S' = D_last S + K^T (D_last / D) U
//
// The small matrices solve and attend do not depend on S, so one kernel makes them for all chunks at once. In the other,
// a warp keeps 16 columns of S in registers from the first chunk to the last. It works on the transposes: then each
// result of an MMA is laid out as the left operand of the next, and no warp waits for another's.

#include "chunks.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "ggml-cuda/cp-async.cuh"

static constexpr int GDN_CHUNK  = 16;
static constexpr int GDN_HEAD   = 128;
static constexpr int GDN_NWARPS = 4;  // per block that walks

// A row for each token, each value as the sum of two BF16. The padding spreads 8 rows over all banks.
template <int ncols> struct alignas(16) gdn_matrix {
    nv_bfloat16 parts[2][GDN_CHUNK][ncols + 8];
};

struct gdn_keys {
    gdn_matrix<GDN_HEAD> q;  // scaled
    gdn_matrix<GDN_HEAD> k;
};

struct gdn_gates {
    gdn_matrix<GDN_CHUNK> solve;
    gdn_matrix<GDN_CHUNK> attend;
    float                 decay[GDN_CHUNK];   // from the chunk's start
    float                 to_end[GDN_CHUNK];  // of the chunk
};

// Both are [sequence][head][chunk]. Tokens past the last have zeros, and leave the state as it is.
struct gdn_chunks {
    gdn_keys *  keys;
    gdn_gates * gates;
    int         count;
};

#    ifdef AMPERE_MMA_AVAILABLE

// The leading bits of two values, and the rest.
static __device__ __forceinline__ uint2 gdn_split(const float a, const float b) {
    const nv_bfloat162 high = __floats2bfloat162_rn(a, b);
    const nv_bfloat162 low  = __floats2bfloat162_rn(a - __low2float(high), b - __high2float(high));
    return make_uint2(*(const uint32_t *) &high, *(const uint32_t *) &low);
}

static __device__ __forceinline__ void gdn_set(gdn_matrix<GDN_CHUNK> & m, const int row, const int col, const float v) {
    const nv_bfloat16 high = __float2bfloat16(v);

    m.parts[0][row][col] = high;
    m.parts[1][row][col] = __float2bfloat16(v - __bfloat162float(high));
}

// 16 x 16 values. Of each 8 columns, lane 4*g + t has 2*t and the next, in the rows g and 8 + g.
struct gdn_tile {
    float v[8] = {};

    static __device__ int row(const int i) { return i / 2 % 2 * 8 + threadIdx.x / 4; }

    static __device__ int col(const int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

// Either operand of a product of tiles, in its two parts.
struct gdn_operand {
    uint32_t parts[2][4];

    static __device__ gdn_operand left(const gdn_tile & tile) {
        gdn_operand a;
#        pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint2 both = gdn_split(tile.v[2 * i], tile.v[2 * i + 1]);

            a.parts[0][i] = both.x;
            a.parts[1][i] = both.y;
        }
        return a;
    }

    // The 16 columns from col0, or their transpose.
    template <bool transposed, int ncols>
    static __device__ gdn_operand right(const gdn_matrix<ncols> & m, const int col0) {
        const int lane = threadIdx.x;
        const int row  = transposed ? lane / 16 * 8 + lane % 8 : lane % 16;
        const int col  = transposed ? lane / 8 % 2 * 8 : lane / 16 * 8;

        gdn_operand b;
#        pragma unroll
        for (int p = 0; p < 2; ++p) {
            const uint32_t from = __cvta_generic_to_shared(&m.parts[p][row][col0 + col]);
            uint32_t *     r    = b.parts[p];
            if constexpr (transposed) {
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                             : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                             : "r"(from));
            } else {
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                             : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                             : "r"(from));
            }
        }
        return b;
    }
};

// Adds a * b, without the product of the two low parts.
static __device__ __forceinline__ void gdn_add_product(gdn_tile & sum, const gdn_operand & a, const gdn_operand & b) {
#        pragma unroll
    for (int i = 0; i < 6; ++i) {
        float *          c = sum.v + 4 * (i % 2);
        const uint32_t * l = a.parts[i / 2 == 0];
        const uint32_t * r = b.parts[i / 2 == 1] + 2 * (i % 2);
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(l[0]), "r"(l[1]), "r"(l[2]), "r"(l[3]), "r"(r[0]), "r"(r[1]));
    }
}

template <typename T> static __device__ __forceinline__ void gdn_start_copy(T & dst, const T & src) {
    constexpr int nbytes = sizeof(T);
    constexpr int step   = 16 * GDN_NWARPS * WARP_SIZE;

    const int      offset = 16 * (threadIdx.y * WARP_SIZE + threadIdx.x);
    const uint32_t to     = ggml_cuda_cvta_generic_to_shared(&dst) + offset;
    const char *   from   = (const char *) &src + offset;
#        pragma unroll
    for (int i = 0; i < nbytes; i += step) {
        if (i + step <= nbytes || i + offset < nbytes) {
            cp_async_cg_16<0>(to + i, from + i);
        }
    }
}

#    endif  // AMPERE_MMA_AVAILABLE

// The grid is chunks x key heads x sequences, and a block has a thread for each pair of tokens.
__launch_bounds__(GDN_CHUNK * GDN_CHUNK) static __global__ void gdn_prepare_chunks(const ggml_cuda_gdn_mma_args args,
                                                                                   const gdn_chunks chunks) {
#    ifdef AMPERE_MMA_AVAILABLE
    __shared__ float4 q[GDN_CHUNK][GDN_HEAD / 4 + 1];
    __shared__ float4 k[GDN_CHUNK][GDN_HEAD / 4 + 1];
    __shared__ float  qk[GDN_CHUNK][GDN_CHUNK];
    __shared__ float  kk[GDN_CHUNK][GDN_CHUNK];

    const int     s      = threadIdx.x;
    const int     t      = threadIdx.y;
    const int     seq    = blockIdx.z;
    const int64_t token0 = int64_t(blockIdx.x) * GDN_CHUNK;

    gdn_keys & keys = chunks.keys[(seq * args.H_k + blockIdx.y) * chunks.count + blockIdx.x];

    const auto take = [&](gdn_matrix<GDN_HEAD> & m, const float * data, const float scale, const int i) {
        data += seq / int(args.rq3) * args.sq3 + (token0 + t) * args.sq2 + blockIdx.y * args.sq1;

        float4 v = token0 + t < args.n_tokens ? ((const float4 *) data)[i] : float4{};
        v        = make_float4(scale * v.x, scale * v.y, scale * v.z, scale * v.w);

        const uint2 first  = gdn_split(v.x, v.y);
        const uint2 second = gdn_split(v.z, v.w);

        ((uint2 *) m.parts[0][t])[i] = make_uint2(first.x, second.x);
        ((uint2 *) m.parts[1][t])[i] = make_uint2(first.y, second.y);
        return v;
    };

    ggml_cuda_pdl_sync();
#        pragma unroll
    for (int i = 0; i < GDN_HEAD / 4; i += GDN_CHUNK) {
        q[t][i + s] = take(keys.q, args.q, args.scale, i + s);
        k[t][i + s] = take(keys.k, args.k, 1.0f, i + s);
    }
    __syncthreads();

    const auto dot = [](const float4 a, const float4 b) {
        return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
    };
    float2 sums = {};
#        pragma unroll 8
    for (int i = 0; i < GDN_HEAD / 4; ++i) {
        sums.x += dot(q[t][i], k[s][i]);
        sums.y += dot(k[t][i], k[s][i]);
    }
    qk[t][s] = sums.x;
    kk[t][s] = sums.y;
    __syncthreads();

    // Half a warp takes each head of values that has these keys, and a thread the column s of its matrices.
    const uint32_t half_warp = 0xFFFFu << 16 * (t % 2);
    for (int64_t head = blockIdx.y + t * args.H_k; head < args.H; head += GDN_CHUNK * args.H_k) {
        gdn_gates & gates = chunks.gates[(seq * args.H + head) * chunks.count + blockIdx.x];

        const int64_t at   = seq * args.sb3 + (token0 + s) * args.sb2 + head * args.sb1;
        const bool    real = token0 + s < args.n_tokens;
        const float   g    = real ? args.g[at] : 0.0f;
        const float   beta = real ? args.beta[at] : 0.0f;

        // Forward substitution. The decays between two tokens cancel on the way, so they are applied at its end.
        float column[GDN_CHUNK];
        float log_before = 0.0f;
        float log_after  = 0.0f;
#        pragma unroll
        for (int row = 0; row < GDN_CHUNK; ++row) {
            float value = row == s;
#        pragma unroll
            for (int i = 0; i < row; ++i) {
                value -= kk[row][i] * column[i];
            }
            column[row] = value * __shfl_sync(half_warp, beta, row, GDN_CHUNK);

            const float step = __shfl_sync(half_warp, g, row, GDN_CHUNK);
            log_before += row <= s ? step : 0.0f;
            log_after += row <= s ? 0.0f : step;

            const float decay = row >= s ? expf(log_after) : 0.0f;
            gdn_set(gates.solve, row, s, decay * column[row]);
            gdn_set(gates.attend, row, s, decay * qk[row][s]);
        }
        gates.decay[s]  = expf(log_before);
        gates.to_end[s] = expf(log_after);
    }
#    else
    GGML_UNUSED_VARS(args, chunks);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

// The grid is parts of a head x heads x sequences. A tile's rows are the warp's 16 values.
__launch_bounds__(GDN_NWARPS * WARP_SIZE, 1) static __global__ void gdn_walk_chunks(const ggml_cuda_gdn_mma_args args,
                                                                                    const gdn_chunks chunks) {
#    ifdef AMPERE_MMA_AVAILABLE
    __shared__ gdn_keys  keys[2];
    __shared__ gdn_gates gates[2];

    const int64_t seq    = blockIdx.z;
    const int64_t head   = blockIdx.y;
    const int     value0 = 16 * (blockIdx.x * GDN_NWARPS + threadIdx.y);

    const gdn_keys *  all_keys  = chunks.keys + (seq * args.H_k + head % args.H_k) * chunks.count;
    const gdn_gates * all_gates = chunks.gates + (seq * args.H + head) * chunks.count;
    const float *     values    = args.v + seq * args.sv3 + head * args.sv1 + value0;
    float *           dst       = args.dst + (seq * args.n_tokens * args.H + head) * GDN_HEAD + value0;
    const int64_t     state0    = ((seq * args.H + head) * GDN_HEAD + value0) * GDN_HEAD;
    const int         ntokens   = args.n_tokens;

    gdn_tile   next_v;
    const auto fetch = [&](const int chunk) {
        gdn_start_copy(keys[chunk % 2], all_keys[chunk]);
        gdn_start_copy(gates[chunk % 2], all_gates[chunk]);
#        pragma unroll
        for (int i = 0; i < 8; ++i) {
            next_v.v[i] = values[min(chunk * GDN_CHUNK + gdn_tile::col(i), ntokens - 1) * args.sv2 + gdn_tile::row(i)];
        }
    };

    ggml_cuda_pdl_sync();
    fetch(0);

    gdn_tile state[GDN_HEAD / 16];
#        pragma unroll
    for (int i = 0; i < GDN_HEAD / 2; ++i) {
        state[i / 8].v[i % 8] =
            args.state[state0 + gdn_tile::row(i % 8) * GDN_HEAD + i / 8 * 16 + gdn_tile::col(i % 8)];
    }

#        pragma unroll 1
    for (int chunk = 0; chunk < chunks.count; ++chunk) {
        // The barrier says both that this chunk has arrived and that the buffers of the last one are free.
        cp_async_wait_all();
        __syncthreads();

        gdn_tile residual = next_v;
        if (chunk + 1 < chunks.count) {
            fetch(chunk + 1);
        }
        const gdn_keys &  key  = keys[chunk % 2];
        const gdn_gates & gate = gates[chunk % 2];

        gdn_tile known;
        gdn_tile out;
#        pragma unroll
        for (int j = 0; j < GDN_HEAD / 16; ++j) {
            const gdn_operand part = gdn_operand::left(state[j]);
            gdn_add_product(known, part, gdn_operand::right<true>(key.k, 16 * j));
            gdn_add_product(out, part, gdn_operand::right<true>(key.q, 16 * j));
        }
#        pragma unroll
        for (int i = 0; i < 8; ++i) {
            residual.v[i] -= gate.decay[gdn_tile::col(i)] * known.v[i];
            out.v[i] *= gate.decay[gdn_tile::col(i)];
        }

        gdn_tile written;
        gdn_add_product(written, gdn_operand::left(residual), gdn_operand::right<true>(gate.solve, 0));
        gdn_add_product(out, gdn_operand::left(written), gdn_operand::right<true>(gate.attend, 0));
#        pragma unroll
        for (int i = 0; i < 8; ++i) {
            written.v[i] *= gate.to_end[gdn_tile::col(i)];
        }

        const gdn_operand kept = gdn_operand::left(written);
#        pragma unroll
        for (int j = 0; j < GDN_HEAD / 16; ++j) {
#        pragma unroll
            for (int i = 0; i < 8; ++i) {
                state[j].v[i] *= gate.decay[GDN_CHUNK - 1];
            }
            gdn_add_product(state[j], kept, gdn_operand::right<false>(key.k, 16 * j));
        }

#        pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (const int token = chunk * GDN_CHUNK + gdn_tile::col(i); token < ntokens) {
                dst[token * args.H * GDN_HEAD + gdn_tile::row(i)] = out.v[i];
            }
        }
    }

#        pragma unroll
    for (int i = 0; i < GDN_HEAD / 2; ++i) {
        args.state_out[state0 + gdn_tile::row(i % 8) * GDN_HEAD + i / 8 * 16 + gdn_tile::col(i % 8)] =
            state[i / 8].v[i % 8];
    }
#    else
    GGML_UNUSED_VARS(args, chunks);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

bool ggml_cuda_gdn_chunks_launch(ggml_backend_cuda_context & ctx, const ggml_cuda_gdn_mma_args & args) {
    constexpr int min_tokens = 4 * GDN_CHUNK;
    constexpr int max_blocks = 65535;

    const bool is_aligned =
        (uintptr_t(args.q) | uintptr_t(args.k)) % 16 == 0 && (args.sq1 | args.sq2 | args.sq3) % 4 == 0;
    if (!args.eligible || !is_aligned || args.n_tokens < min_tokens || args.n_tokens > INT_MAX / 2 ||
        args.H > max_blocks || args.n_seqs > max_blocks ||
        !ampere_mma_available(ggml_cuda_info().devices[ctx.device].cc)) {
        return false;
    }

    const int count = (args.n_tokens + GDN_CHUNK - 1) / GDN_CHUNK;

    ggml_cuda_pool_alloc<gdn_keys>  keys(ctx.pool(), args.n_seqs * args.H_k * count);
    ggml_cuda_pool_alloc<gdn_gates> gates(ctx.pool(), args.n_seqs * args.H * count);

    const gdn_chunks chunks = { keys.get(), gates.get(), count };
    ggml_cuda_kernel_launch(gdn_prepare_chunks,
                            { dim3(count, args.H_k, args.n_seqs), dim3(GDN_CHUNK, GDN_CHUNK), 0, ctx.stream() }, args,
                            chunks);
    ggml_cuda_kernel_launch(
        gdn_walk_chunks,
        { dim3(GDN_HEAD / (16 * GDN_NWARPS), args.H, args.n_seqs), dim3(WARP_SIZE, GDN_NWARPS), 0, ctx.stream() }, args,
        chunks);
    return true;
}

#else

bool ggml_cuda_gdn_chunks_launch(ggml_backend_cuda_context &, const ggml_cuda_gdn_mma_args &) {
    return false;
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
