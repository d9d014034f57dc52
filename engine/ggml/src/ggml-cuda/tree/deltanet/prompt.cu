// DeltaNet token by token, in F32, with the state in registers from the first token to the last.
//
// Chunks of tokens would let MMAs do the work, but their rounding follows where a batch starts. And at F32's precision
// a GeForce card's MMAs need more clocks for a chunk than its FMAs do for the plain recurrence.

#include "prompt.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "../available.cuh"
#    include "ggml-cuda/cp-async.cuh"

namespace {

constexpr int HEAD   = 128;
constexpr int TOKENS = 16;  // of a stage

constexpr int LANE_KEYS   = 16;
constexpr int LANE_VALUES = 2;
constexpr int NWARPS      = 2;

// Neighbouring lanes have the same keys, which halves the time to read them from shared memory.
constexpr int TEAMS        = WARP_SIZE * LANE_KEYS / HEAD;  // of a warp; a team has all keys of its values
constexpr int BLOCK_VALUES = NWARPS * TEAMS * LANE_VALUES;

struct stage {
    float4 q[TOKENS][HEAD / 4];
    float4 k[TOKENS][HEAD / 4];
    float  v[TOKENS][BLOCK_VALUES];
    float2 gates[TOKENS];  // g and beta
};

#    ifdef AMPERE_MMA_AVAILABLE

__device__ __forceinline__ void start_copy(float & dst, const float * src) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(ggml_cuda_cvta_generic_to_shared(&dst)), "l"(src));
}

// The lane's part of the products of its values' rows with x.
__device__ __forceinline__ void dot(float (&sums)[LANE_VALUES],
                                    const float4 (&state)[LANE_VALUES][LANE_KEYS / 4],
                                    const float4 (&x)[LANE_KEYS / 4]) {
#        pragma unroll
    for (int c = 0; c < LANE_VALUES; ++c) {
        sums[c] = 0.0f;
#        pragma unroll
        for (int i = 0; i < LANE_KEYS / 4; ++i) {
            const float4 s = state[c][i];

            sums[c] = fmaf(s.w, x[i].w, fmaf(s.z, x[i].z, fmaf(s.y, x[i].y, fmaf(s.x, x[i].x, sums[c]))));
        }
    }
}

// Sums over a team. Lane i of it gets sum i % LANE_VALUES, for which each step halves what a lane still carries.
__device__ __forceinline__ float scatter(float (&sums)[LANE_VALUES]) {
    int offset = TEAMS;
#        pragma unroll
    for (int n = LANE_VALUES / 2; n > 0; n /= 2, offset *= 2) {
        const bool is_odd = threadIdx.x & offset;
#        pragma unroll
        for (int c = 0; c < n; ++c) {
            const float given = is_odd ? sums[2 * c] : sums[2 * c + 1];

            sums[c] = __fadd_rn(is_odd ? sums[2 * c + 1] : sums[2 * c], __shfl_xor_sync(0xFFFFFFFF, given, offset));
        }
    }
#        pragma unroll
    for (; offset < WARP_SIZE; offset *= 2) {
        sums[0] = __fadd_rn(sums[0], __shfl_xor_sync(0xFFFFFFFF, sums[0], offset));
    }
    return sums[0];
}

#    endif  // AMPERE_MMA_AVAILABLE

// The grid is parts of a head x heads x sequences.
__launch_bounds__(NWARPS * WARP_SIZE) __global__ void gdn_prompt(const ggml_cuda_gdn_mma_args args) {
#    ifdef AMPERE_MMA_AVAILABLE
    __shared__ stage stages[2];

    constexpr int TEAM_SIZE = WARP_SIZE / TEAMS;

    const int64_t seq     = blockIdx.z;
    const int64_t head    = blockIdx.y;
    const int     ntokens = args.n_tokens;
    const int     thread  = threadIdx.y * WARP_SIZE + threadIdx.x;
    const int     member  = threadIdx.x / TEAMS;
    const int     value0  = (threadIdx.y * TEAMS + threadIdx.x % TEAMS) * LANE_VALUES;  // in the block

    const auto fetch = [&](const int token0) {
        stage & to = stages[token0 / TOKENS % 2];

        const int64_t keys   = seq / int(args.rq3) * args.sq3 + int(head) % int(args.H_k) * args.sq1 + 4 * threadIdx.x;
        const float * values = args.v + seq * args.sv3 + head * args.sv1 + blockIdx.x * BLOCK_VALUES;

#        pragma unroll
        for (int t = threadIdx.y; t < TOKENS; t += NWARPS) {
            const int64_t token = min(token0 + t, ntokens - 1);

            cp_async_cg_16<0>(ggml_cuda_cvta_generic_to_shared(&to.q[t][threadIdx.x]),
                              args.q + keys + token * args.sq2);
            cp_async_cg_16<0>(ggml_cuda_cvta_generic_to_shared(&to.k[t][threadIdx.x]),
                              args.k + keys + token * args.sq2);
            if (4 * threadIdx.x < BLOCK_VALUES) {
                cp_async_cg_16<0>(ggml_cuda_cvta_generic_to_shared(&to.v[t][4 * threadIdx.x]),
                                  values + token * args.sv2 + 4 * threadIdx.x);
            }
        }
        if (thread < TOKENS) {
            const int64_t at = seq * args.sb3 + min(token0 + thread, ntokens - 1) * args.sb2 + head * args.sb1;

            start_copy(to.gates[thread].x, args.g + at);
            start_copy(to.gates[thread].y, args.beta + at);
        }
    };

    const int64_t first  = blockIdx.x * BLOCK_VALUES + value0;
    const int64_t state0 = ((seq * args.H + head) * HEAD + first) * HEAD / 4 + member;

    float * dst = args.dst + (seq * ntokens * args.H + head) * HEAD + first + member;

    fetch(0);

    float4 state[LANE_VALUES][LANE_KEYS / 4];
#        pragma unroll
    for (int c = 0; c < LANE_VALUES; ++c) {
#        pragma unroll
        for (int i = 0; i < LANE_KEYS / 4; ++i) {
            state[c][i] = ((const float4 *) args.state)[state0 + c * HEAD / 4 + i * TEAM_SIZE];
        }
    }

    const auto step = [&](const stage & from, const int t) {
        float4 k[LANE_KEYS / 4];
        float4 q[LANE_KEYS / 4];
#        pragma unroll
        for (int i = 0; i < LANE_KEYS / 4; ++i) {
            k[i] = from.k[t][i * TEAM_SIZE + member];
            q[i] = from.q[t][i * TEAM_SIZE + member];
        }
        const float decay = expf(from.gates[t].x);

        float sums[LANE_VALUES];
        dot(sums, state, k);
#        pragma unroll
        for (int offset = TEAMS; offset < WARP_SIZE; offset *= 2) {
#        pragma unroll
            for (float & sum : sums) {
                sum = __fadd_rn(sum, __shfl_xor_sync(0xFFFFFFFF, sum, offset));
            }
        }

#        pragma unroll
        for (int c = 0; c < LANE_VALUES; ++c) {
            const float delta = __fmul_rn(fmaf(-decay, sums[c], from.v[t][value0 + c]), from.gates[t].y);
#        pragma unroll
            for (int i = 0; i < LANE_KEYS / 4; ++i) {
                float4 & s = state[c][i];

                s = make_float4(fmaf(k[i].x, delta, __fmul_rn(decay, s.x)), fmaf(k[i].y, delta, __fmul_rn(decay, s.y)),
                                fmaf(k[i].z, delta, __fmul_rn(decay, s.z)), fmaf(k[i].w, delta, __fmul_rn(decay, s.w)));
            }
        }

        dot(sums, state, q);

        const float out = __fmul_rn(scatter(sums), args.scale);
        if (member < LANE_VALUES) {
            *dst = out;
        }
        dst += args.H * HEAD;
    };

#        pragma unroll 1
    for (int token0 = 0; token0 < ntokens; token0 += TOKENS) {
        // The barrier says both that this stage has arrived and that the other is free.
        cp_async_wait_all();
        __syncthreads();
        if (token0 + TOKENS < ntokens) {
            fetch(token0 + TOKENS);
        }

        const stage & from = stages[token0 / TOKENS % 2];

        // Unrolled, one token's sums fill the waits for the next one's shuffles.
        if (token0 + TOKENS <= ntokens) {
#        pragma unroll 8
            for (int t = 0; t < TOKENS; ++t) {
                step(from, t);
            }
        } else {
#        pragma unroll 1
            for (int t = 0; t < ntokens - token0; ++t) {
                step(from, t);
            }
        }
    }

#        pragma unroll
    for (int c = 0; c < LANE_VALUES; ++c) {
#        pragma unroll
        for (int i = 0; i < LANE_KEYS / 4; ++i) {
            ((float4 *) args.state_out)[state0 + c * HEAD / 4 + i * TEAM_SIZE] = state[c][i];
        }
    }
#    else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

}  // namespace

bool ggml_cuda_gdn_prompt_launch(ggml_backend_cuda_context & ctx, const ggml_cuda_gdn_mma_args & args) {
    constexpr int max_blocks = 65535;

    const uintptr_t addresses =
        uintptr_t(args.q) | uintptr_t(args.k) | uintptr_t(args.v) | uintptr_t(args.state) | uintptr_t(args.state_out);

    if (!args.eligible || addresses % 16 != 0 ||
        (args.sq1 | args.sq2 | args.sq3 | args.sv1 | args.sv2 | args.sv3) % 4 || args.n_tokens > INT_MAX / 2 ||
        args.H > max_blocks || args.n_seqs > max_blocks ||
        !ggml_cuda_tree_kernels_available(ggml_cuda_info().devices[ctx.device].cc)) {
        return false;
    }

    // Launched early, these long blocks would crowd onto the SMs that the kernel before leaves first.
    const dim3 block_nums(HEAD / BLOCK_VALUES, args.H, args.n_seqs);
    gdn_prompt<<<block_nums, dim3(WARP_SIZE, NWARPS), 0, ctx.stream()>>>(args);
    CUDA_CHECK(cudaGetLastError());
    return true;
}

#else

bool ggml_cuda_gdn_prompt_launch(ggml_backend_cuda_context &, const ggml_cuda_gdn_mma_args &) {
    return false;
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
