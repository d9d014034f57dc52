#pragma once

// How a ring of stages in shared memory passes between the warps that load and those that multiply.
//
// A warp that starts copies stands still until the memory system has taken them, which is about as long as they take.
// So other warps multiply, and none of those waits for another.

#include "load.cuh"

#ifdef AMPERE_MMA_AVAILABLE

// A place in a ring, and the parity of its barriers' phase.
template <int size> struct mmq_batch_ring {
    int index  = 0;
    int parity = 0;

    __device__ int before() const { return (index == 0 ? size : index) - 1; }

    __device__ void advance() {
        if (++index == size) {
            index = 0;
            parity ^= 1;
        }
    }
};

// Lies in shared memory.
template <int nworkers> struct mmq_batch_handover {
    static constexpr int max_stages = 8;

    uint64_t full[max_stages];
    uint64_t empty[max_stages];

    // By the whole block. The loaders are its last warps.
    __device__ bool begin_and_is_loader() {
        if (mmq_batch_thread() < max_stages) {
            mmq_batch_barrier_init(full[mmq_batch_thread()], MMQ_BATCH_LOAD_THREADS);
            mmq_batch_barrier_init(empty[mmq_batch_thread()], nworkers);
        }
        __syncthreads();
        return threadIdx.y >= nworkers / WARP_SIZE;
    }

    // Returns at once in the ring's first turn.
    template <int size> __device__ void wait_until_free(const mmq_batch_ring<size> & ring) {
        static_assert(size <= max_stages, "each stage has its barriers");
        mmq_batch_barrier_poll(empty[ring.index], ring.parity ^ 1);
    }

    template <int size> __device__ void wait_until_full(const mmq_batch_ring<size> & ring) {
        mmq_batch_barrier_poll(full[ring.index], ring.parity);
    }

    __device__ void fill(const int stage) { mmq_batch_barrier_arrive_after_copies(full[stage]); }

    __device__ void release(const int stage) { mmq_batch_barrier_arrive(empty[stage]); }

    __device__ void sync_workers() const { asm volatile("bar.sync 1, %0;" : : "n"(nworkers) : "memory"); }
};

#endif  // AMPERE_MMA_AVAILABLE
