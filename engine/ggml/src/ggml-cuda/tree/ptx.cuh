#pragma once

// Single instructions that CUDA C++ has no name for, or that the compiler does not find.

#include "ggml-cuda/common.cuh"

#ifdef AMPERE_MMA_AVAILABLE

// 16 rows x 32 values times 32 values x 8 columns, plus bias.
static __device__ __forceinline__ void mmq_batch_mma_32(int (&c)[4],
                                                        const uint2 row_0,
                                                        const uint2 row_1,
                                                        const int2  b,
                                                        const int   bias = 0) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%10, %10, %10, %10};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
        : "r"(row_0.x), "r"(row_1.x), "r"(row_0.y), "r"(row_1.y), "r"(b.x), "r"(b.y), "r"(bias));
}

// The same for 16 values.
static __device__ __forceinline__ void mmq_batch_mma_16(int (&c)[4],
                                                        const uint32_t row_0,
                                                        const uint32_t row_1,
                                                        const int      b,
                                                        const int      bias = 0) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
        : "r"(row_0), "r"(row_1), "r"(b), "r"(bias));
}

// Adds 16 rows x 8 values times 8 values x 8 columns to c. Reads only the first 10 bits of each mantissa.
static __device__ __forceinline__ void mmq_batch_mma_tf32(float (&c)[4],
                                                          const float2 row_0,
                                                          const float2 row_1,
                                                          const float2 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(__float_as_uint(row_0.x)), "r"(__float_as_uint(row_1.x)), "r"(__float_as_uint(row_0.y)),
          "r"(__float_as_uint(row_1.y)), "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

// The same for 4 values.
static __device__ __forceinline__ void mmq_batch_mma_tf32(float (&c)[4],
                                                          const float row_0,
                                                          const float row_1,
                                                          const float b) {
    asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(__float_as_uint(row_0)), "r"(__float_as_uint(row_1)), "r"(__float_as_uint(b)));
}

// Half a step more, so that what mmq_batch_mma_tf32 reads of it is the nearest TF32.
static __device__ __forceinline__ float mmq_batch_round_tf32(const float x) {
    return __uint_as_float(__float_as_uint(x) + 0x1000);
}

// Unlike fmaf under -use_fast_math, this does not flush subnormal numbers to zero.
static __device__ __forceinline__ float mmq_batch_fma(const float a, const float b, const float c) {
    float result;
    asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
    return result;
}

// The bits of a where mask has a 1, and else those of b.
static __device__ __forceinline__ uint32_t mmq_batch_select(const uint32_t mask, const uint32_t a, const uint32_t b) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(a), "r"(b));
    return result;
}

// (a & b) | c and (a & b) ^ c in one instruction, which the compiler misses when two operands are constants.
static __device__ __forceinline__ uint32_t mmq_batch_and_or(const uint32_t a, const uint32_t b, const uint32_t c) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

static __device__ __forceinline__ uint32_t mmq_batch_and_xor(const uint32_t a, const uint32_t b, const uint32_t c) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// __byte_perm without the instruction that clears bit 3 of each selector. Where that is set, the byte's sign fills it.
static __device__ __forceinline__ uint32_t mmq_batch_permute(const uint32_t a, const uint32_t b, const uint32_t s) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(s));
    return result;
}

// A signed byte of a word: the byte, then its sign three times.
static __device__ __forceinline__ int mmq_batch_byte_to_int(const uint32_t word, const int i) {
    return mmq_batch_permute(word, 0, 0x8880 + 0x1111 * i);
}

// Stores the first `count` of two values, which is not 1 if p is aligned for both. As C++ this takes three branches.
static __device__ __forceinline__ void mmq_batch_store(float *     p,
                                                       const float a,
                                                       const float b,
                                                       const int   count,
                                                       const bool  aligned) {
    asm volatile("{ .reg .pred apart, both, first, second;\n"
                 "setp.eq.s32 apart, %4, 0;\n"
                 "setp.gt.and.s32 both, %3, 0, !apart;\n"
                 "setp.gt.and.s32 first, %3, 0, apart;\n"
                 "setp.gt.and.s32 second, %3, 1, apart;\n"
                 "@both st.global.v2.f32 [%0], {%1, %2};\n"
                 "@first st.global.f32 [%0], %1;\n"
                 "@second st.global.f32 [%0 + 4], %2; }"
                 :
                 : "l"(p), "f"(a), "f"(b), "r"(count), "r"(int(aligned)));
}

// Lane 4*g + t gets word t of the chunks of 16 bytes that the lanes g and 8 + g point to.
static __device__ __forceinline__ uint2 mmq_batch_load_matrices(const char * chunk) {
    uint2 result;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(result.x), "=r"(result.y)
                 : "r"((uint32_t) __cvta_generic_to_shared(chunk)));
    return result;
}

static __device__ __forceinline__ void mmq_batch_barrier_init(uint64_t & barrier, const int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;"
                 :
                 : "r"((uint32_t) __cvta_generic_to_shared(&barrier)), "r"(count)
                 : "memory");
}

static __device__ __forceinline__ void mmq_batch_barrier_arrive(uint64_t & barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];"
                 :
                 : "r"((uint32_t) __cvta_generic_to_shared(&barrier))
                 : "memory");
}

// Arrives once all that the thread has started with cp.async is there.
static __device__ __forceinline__ void mmq_batch_barrier_arrive_after_copies(uint64_t & barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                 :
                 : "r"((uint32_t) __cvta_generic_to_shared(&barrier))
                 : "memory");
}

// Returns once the phase of this parity is over. Naps between its tries, which would take other warps' cycles.
static __device__ __forceinline__ void mmq_batch_barrier_poll(uint64_t & barrier, const int parity) {
    asm volatile("{ .reg .pred over;\n"
                 "again: mbarrier.test_wait.parity.shared.b64 over, [%0], %1;\n"
                 "@!over nanosleep.u32 64;\n"
                 "@!over bra again; }"
                 :
                 : "r"((uint32_t) __cvta_generic_to_shared(&barrier)), "r"(parity)
                 : "memory");
}

#endif  // AMPERE_MMA_AVAILABLE
