#pragma once

// Hopper's instructions that CUDA C++ has no name for.

#include "../ptx.cuh"

#include <mutex>

// Warpgroup MMAs exist for the target sm_90a alone. In others, a kernel that uses them is empty and bound to one warp.
template <auto kernel> static bool hopper_has_code(const int device) {
    static std::once_flag once[GGML_CUDA_MAX_DEVICES];
    static bool           has_code[GGML_CUDA_MAX_DEVICES];

    if (ggml_cuda_info().devices[device].cc != GGML_CUDA_CC_HOPPER) {
        return false;
    }
    std::call_once(once[device], [device] {
        cudaFuncAttributes attributes;
        CUDA_CHECK(cudaFuncGetAttributes(&attributes, kernel));
        has_code[device] = attributes.maxThreadsPerBlock > WARP_SIZE;
    });
    return has_code[device];
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

static __device__ __forceinline__ uint32_t hopper_address(const void * shared) {
    return __cvta_generic_to_shared(shared);
}

// Lets bulk copies and other blocks see the barriers that this thread has initialized.
static __device__ __forceinline__ void hopper_barrier_publish() {
    asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
}

// Returns once the phase of this parity is over.
static __device__ __forceinline__ void hopper_barrier_wait(uint64_t & barrier, const int parity) {
    asm volatile("{ .reg .pred over;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                 "@!over bra again; }"
                 :
                 : "r"(hopper_address(&barrier)), "r"(parity)
                 : "memory");
}

// Arrives, and has the phase wait for this many bytes of bulk copies too.
static __device__ __forceinline__ void hopper_barrier_expect(uint64_t & barrier, const int nbytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(hopper_address(&barrier)), "r"(nbytes)
                 : "memory");
}

// Orders the thread's accesses to shared memory before those of bulk copies and warpgroup MMAs.
static __device__ __forceinline__ void hopper_fence_shared() {
    asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

// An arrival can overtake the thread's loads from shared memory, and a bulk copy that follows it can then overwrite what
// they are to read. This one waits for them.
static __device__ __forceinline__ void hopper_barrier_arrive_after_loads(uint64_t & barrier) {
    hopper_fence_shared();
    mmq_batch_barrier_arrive(barrier);
}

// Arrives at the barrier in a block of the cluster, if the condition holds.
static __device__ __forceinline__ void hopper_barrier_arrive(uint64_t & barrier,
                                                             const int  block,
                                                             const bool condition) {
    asm volatile("{ .reg .pred does; .reg .b32 there;\n"
                 "setp.ne.s32 does, %2, 0;\n"
                 "mapa.shared::cluster.u32 there, %0, %1;\n"
                 "@does mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                 :
                 : "r"(hopper_address(&barrier)), "r"(block), "r"(int(condition))
                 : "memory");
}

// Counts the bytes at the barrier. Both addresses and the size are multiples of 16, here and in the next two.
static __device__ __forceinline__ void hopper_copy(void * dst, const void * src, const int nbytes, uint64_t & barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(hopper_address(dst)), "l"(src), "r"(nbytes), "r"(hopper_address(&barrier))
                 : "memory");
}

static __device__ __forceinline__ void hopper_prefetch_l2(const void * src, const int nbytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(src), "r"(nbytes));
}

// Copies to the same place in the first nblocks blocks of the cluster, and counts the bytes at the barrier of each.
template <int nblocks>
static __device__ __forceinline__ void hopper_copy_to_cluster(void *       dst,
                                                              const void * src,
                                                              const int    nbytes,
                                                              uint64_t &   barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1], %2, [%3], %4;"
                 :
                 : "r"(hopper_address(dst)), "l"(src), "r"(nbytes), "r"(hopper_address(&barrier)),
                   "h"(uint16_t((1 << nblocks) - 1))
                 : "memory");
}

// A warpgroup gives its block all but n registers of each thread, or waits until it has n.
template <int n> static __device__ __forceinline__ void hopper_registers_down_to() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(n));
}

template <int n> static __device__ __forceinline__ void hopper_registers_up_to() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(n));
}

static __device__ __forceinline__ void hopper_cluster_sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" : : : "memory");
}

// Describes columns of 128 bytes with the swizzle of 128 bytes, in groups of 8. The next 128 bytes of a group's columns
// are 1024 bytes on. Adding 1 moves a descriptor by 16 bytes.
template <int stride_group = 1024> static __device__ __forceinline__ uint64_t hopper_descriptor(const void * columns) {
    return uint64_t(1) << 62 | uint64_t(stride_group / 16) << 32 | 1024 / 16 << 16 |
           (hopper_address(columns) & 0x3FFFF) / 16;
}

// Describes blocks of 8 columns x 16 bytes without a swizzle. The next 16 bytes of those columns are in the next block.
static __device__ __forceinline__ uint64_t hopper_descriptor(const void * block, const int stride_group) {
    return uint64_t(stride_group / 16) << 32 | 128 / 16 << 16 | (hopper_address(block) & 0x3FFFF) / 16;
}

// Starts to multiply 64 rows x 16 values, 16 rows from each warp, with 16 values x 2*nsums columns, and adds that to c or
// sets c to it. Lane 4*g + t has the rows g and 8 + g of its warp and the columns 8*n + 2*t and the next:
// c[4*n + 2*row + column].
template <int nsums>
static __device__ __forceinline__ void hopper_mma(float (&c)[nsums], uint4 a, uint64_t b, int adds = 1) {
    // The inputs pass for outputs, so that they come first and have the same numbers in every size.
#    define HOPPER_MMA(ncols, sums, ...)                                                                  \
        if constexpr (2 * nsums == ncols) {                                                               \
            asm volatile("{ .reg .pred adds; setp.ne.s32 adds, %5, 0;\n"                                  \
                         "wgmma.mma_async.sync.aligned.m64n" #ncols "k16.f32.f16.f16 {" sums "}, "        \
                         "{%0, %1, %2, %3}, %4, adds, 1, 1, 0; }"                                         \
                         : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w), "+l"(b), "+r"(adds), __VA_ARGS__); \
        }
#    define HOPPER_4(i)  "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#    define HOPPER_8(i)  HOPPER_4(i), HOPPER_4(i + 4)
#    define HOPPER_32(i) HOPPER_8(i), HOPPER_8(i + 8), HOPPER_8(i + 16), HOPPER_8(i + 24)
#    define HOPPER_TO_8  "%6, %7, %8, %9, %10, %11, %12, %13"
#    define HOPPER_TO_16 HOPPER_TO_8 ", %14, %15, %16, %17, %18, %19, %20, %21"
#    define HOPPER_TO_24 HOPPER_TO_16 ", %22, %23, %24, %25, %26, %27, %28, %29"
#    define HOPPER_TO_32 HOPPER_TO_24 ", %30, %31, %32, %33, %34, %35, %36, %37"
#    define HOPPER_TO_64                                                                                \
        HOPPER_TO_32 ", %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53" \
                     ", %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69"
    HOPPER_MMA(8, "%6, %7, %8, %9", HOPPER_4(0))
    HOPPER_MMA(16, HOPPER_TO_8, HOPPER_8(0))
    HOPPER_MMA(24, HOPPER_TO_8 ", %14, %15, %16, %17", HOPPER_8(0), HOPPER_4(8))
    HOPPER_MMA(32, HOPPER_TO_16, HOPPER_8(0), HOPPER_8(8))
    HOPPER_MMA(48, HOPPER_TO_24, HOPPER_8(0), HOPPER_8(8), HOPPER_8(16))
    HOPPER_MMA(64, HOPPER_TO_32, HOPPER_32(0))
    HOPPER_MMA(128, HOPPER_TO_64, HOPPER_32(0), HOPPER_32(32))
    HOPPER_MMA(256,
               HOPPER_TO_64
               ", %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85"
               ", %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101"
               ", %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117"
               ", %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130, %131, %132, %133",
               HOPPER_32(0), HOPPER_32(32), HOPPER_32(64), HOPPER_32(96))
}

// The same for 32 columns, with the rows in shared memory too.
static __device__ __forceinline__ void hopper_mma(float (&c)[16], uint64_t a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, 0, 0;"
                 : HOPPER_8(0), HOPPER_8(8)
                 : "l"(a), "l"(b));
}

// The same for 256 columns with F16 sums, two to a word. b is transposed: what its descriptor calls columns are the 16 values.
static __device__ __forceinline__ void hopper_mma_transposed(uint32_t (&c)[64], const uint32_t (&a)[4], uint64_t b) {
#    define HOPPER_WORDS_4(i)  "+r"(c[i]), "+r"(c[i + 1]), "+r"(c[i + 2]), "+r"(c[i + 3])
#    define HOPPER_WORDS_16(i) HOPPER_WORDS_4(i), HOPPER_WORDS_4(i + 4), HOPPER_WORDS_4(i + 8), HOPPER_WORDS_4(i + 12)
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f16.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
                 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
                 "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : HOPPER_WORDS_16(0), HOPPER_WORDS_16(16), HOPPER_WORDS_16(32), HOPPER_WORDS_16(48)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// Comes between writing registers and the MMAs that read them.
static __device__ __forceinline__ void hopper_mma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

// Closes a group of MMAs.
static __device__ __forceinline__ void hopper_mma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

// Returns once at most n groups are still running.
template <int n> static __device__ __forceinline__ void hopper_mma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(n) : "memory");
}

// The compiler does not know that MMAs run on. This keeps it from moving what reads or writes a register past here.
static __device__ __forceinline__ void hopper_pin(uint4 & a) {
    asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w) : : "memory");
}

template <int nsums> static __device__ __forceinline__ void hopper_pin(float (&c)[nsums]) {
#    pragma unroll
    for (int i = 0; i < nsums; ++i) {
        asm volatile("" : "+f"(c[i]) : : "memory");
    }
}

template <int nwords> static __device__ __forceinline__ void hopper_pin(uint32_t (&c)[nwords]) {
#    pragma unroll
    for (int i = 0; i < nwords; ++i) {
        asm volatile("" : "+r"(c[i]) : : "memory");
    }
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL
