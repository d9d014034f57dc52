#pragma once

// How a block sums one strand of tiles. Its first warps are workers, with 16 rows each. The others are loaders, which
// keep a ring of slots filled, so that a tile is fetched and unpacked once for all rows. The kind of worker sets the sizes
// and the layout.

#include "load.cuh"
#include "merge.cuh"
#include "worker.cuh"

// A tile comes with a note: one of these, or a positive number that says how to mask its scores.
static constexpr int ATTN_TREE_PLAIN  = 0;
static constexpr int ATTN_TREE_HIDDEN = -1;

#ifdef AMPERE_MMA_AVAILABLE

// The shuffle tells the compiler that the warp stays together, so its counters can be in uniform registers.
static __device__ __forceinline__ int attn_tree_warp() {
    return __shfl_sync(0xffffffff, threadIdx.x / WARP_SIZE, 0);
}

#endif  // AMPERE_MMA_AVAILABLE

// Unlike __syncthreads, this lets the warps drift apart, so that one's softmax runs beside another's MMAs.
struct attn_tree_barrier {
    uint64_t state;

#ifdef AMPERE_MMA_AVAILABLE
    __device__ __forceinline__ uint32_t address() const { return __cvta_generic_to_shared(&state); }

    __device__ __forceinline__ void init(int n_warps) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(n_warps * WARP_SIZE) : "memory");
    }

    __device__ __forceinline__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
    }

    __device__ __forceinline__ void wait(uint32_t phase) {
        asm volatile("{ .reg .pred done;\n"
                     "again:\n"
#    if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
                     "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#    else
                     "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
                     "@!done nanosleep.u32 20;\n"
#    endif
                     "@!done bra again; }"
                     :
                     : "r"(address()), "r"(phase % 2)
                     : "memory");
    }
#endif  // AMPERE_MMA_AVAILABLE
};

template <typename worker_t> struct attn_tree_ring {
    static constexpr int D     = worker_t::D;
    static constexpr int KEYS  = ATTN_TREE_KEYS;
    static constexpr int SLOTS = worker_t::SLOTS;            // each holds the keys or the values of a tile
    static constexpr int TURNS = 4;                          // slots that are unpacked at once
    static constexpr int PIECE = D == 64 ? KEYS : KEYS / 2;  // the keys that a loader takes at once

    typename worker_t::row_t     slots[SLOTS][KEYS];
    typename worker_t::queries_t queries[worker_t::WORKERS_MAX];

    attn_tree_barrier filled[SLOTS];
    attn_tree_barrier emptied[SLOTS];
    int               notes[SLOTS];                         // for values: whether more tiles follow
    int               indices[worker_t::WORKERS_MAX * 16];  // the workers' registers have no room for these

    // of a block; few workers would wait for the unpacking, so they get a loader for each piece of a slot
    static dim3 n_threads(int n_workers, ggml_type type) {
        const int  n_free   = worker_t::WARPS - n_workers;
        const int  n_pieces = TURNS * KEYS / PIECE;
        const bool splits   = n_free >= n_pieces && ggml_is_quantized(type);

        return (n_workers + (splits ? n_pieces : std::min(n_free, TURNS))) * WARP_SIZE;
    }

#ifdef AMPERE_MMA_AVAILABLE
    static __device__ __forceinline__ int loaders_per_slot(int n_workers) {
        return blockDim.x / WARP_SIZE - n_workers > TURNS ? 2 : 1;
    }

    // The whole block calls this. Only the first n_busy workers go on to sum().
    __device__ __forceinline__ void init(int n_busy, int n_workers) {
        static_assert(sizeof(attn_tree_ring) <= worker_t::SHARED_MAX);

        if (threadIdx.x < SLOTS) {
            filled[threadIdx.x].init(loaders_per_slot(n_workers));
            emptied[threadIdx.x].init(n_busy);
        }
        __syncthreads();
    }

    // Item 2i is the keys of the strand's i-th tile, and item 2i + 1 its values. The loaders take the items in turn.
    // cell_of(i, key) is negative for padding. It is also called past the last tile, and before the previous kernel ends.
    template <typename cell_of_t, typename note_of_t>
    __device__ __forceinline__ void load(int                     warp,
                                         int                     n_workers,
                                         const attn_tree_cache & k,
                                         const attn_tree_cache & v,
                                         int                     head_kv,
                                         int                     n_tiles,
                                         cell_of_t               cell_of,
                                         note_of_t               note_of) {
        const int lane  = threadIdx.x % WARP_SIZE;
        const int split = loaders_per_slot(n_workers) - 1;
        const int step  = (blockDim.x / WARP_SIZE - n_workers) >> split;
        const int first = (warp - n_workers) & split ? PIECE : 0;
        const int end   = first + (KEYS >> split);

        uint32_t item = (warp - n_workers) >> split;

        int next = cell_of((item + step) / 2, lane);
        int cell = max(cell_of(item / 2, lane), 0);

        const auto prefetch = [&](uint32_t of) {
            if (of < 2u * n_tiles && lane >= first && lane < end) {
                attn_tree_prefetch<D>(of % 2 ? v : k, head_kv, cell);
            }
        };

        prefetch(item);
        ggml_cuda_pdl_sync();
        ggml_cuda_pdl_lc();

        for (; item < 2u * n_tiles; item += step) {
            const attn_tree_cache cache = item % 2 ? v : k;

            const int slot = item % SLOTS;
            const int note = note_of(item / 2);

            if (item >= SLOTS) {
                emptied[slot].wait(item / SLOTS - 1);
            }
            if (first == 0 && lane == 0) {
                notes[slot] = item % 2 ? item + 1 < 2u * n_tiles : note;
            }

#    pragma unroll 1
            for (int key = first; key < end && note != ATTN_TREE_HIDDEN; key += PIECE) {
                attn_tree_fetch<PIECE>(slots[slot] + key, cache, head_kv, __shfl_down_sync(0xffffffff, cell, key));
            }

            cell = max(next, 0);
            next = cell_of((item + 2 * step) / 2, lane);
            prefetch(item + step);

#    pragma unroll 1
            for (int key = first; key < end && note != ATTN_TREE_HIDDEN; key += PIECE) {
                attn_tree_widen<PIECE>(slots[slot] + key, cache.type);
            }
            worker_t::publish();
            filled[slot].arrive();
        }
    }

    // Lane i < 16 names row i: its query, and which of the partials it is, or -1 if there is no such row.
    // mask(scores, note) is called for the tiles with a positive note.
    template <bool MAY_HIDE, typename mask_t>
    __device__ __forceinline__ void sum(const float *              query,
                                        float                      scale,
                                        const attn_tree_partials & partials,
                                        int                        index,
                                        mask_t                     mask) {
        if (threadIdx.x % WARP_SIZE < 16) {
            indices[threadIdx.x / WARP_SIZE * 16 + threadIdx.x % WARP_SIZE] = index;
        }

        ggml_cuda_pdl_sync();
        ggml_cuda_pdl_lc();

        worker_t worker(queries, attn_tree_warp(), index < 0 ? nullptr : query, scale);

        attn_tree_sums<D> sums;

        bool goes_on = true;
#    pragma unroll 1
        for (uint32_t item = 0; goes_on; item += 2) {
            const uint32_t slot = item % SLOTS;

            filled[slot].wait(item / SLOTS);
            const int note = notes[slot];

            if (MAY_HIDE && __any_sync(0xffffffff, note == ATTN_TREE_HIDDEN)) {
                emptied[slot].arrive();
                filled[slot + 1].wait(item / SLOTS);
            } else {
                attn_tree_scores scores;
                worker.score(scores, slots[slot]);
                emptied[slot].arrive();

                if (note != ATTN_TREE_PLAIN) {
                    mask(scores, note);
                }
                sums.weigh(scores);

                filled[slot + 1].wait(item / SLOTS);
                worker.add(sums, slots[slot + 1]);
            }
            goes_on = notes[slot + 1];
            emptied[slot + 1].arrive();
        }

#    pragma unroll
        for (int r = 0; r < 2; ++r) {
            index = indices[threadIdx.x / WARP_SIZE * 16 + threadIdx.x % WARP_SIZE / 4 + 8 * r];
            if (index >= 0) {
                sums.store(r, partials.sums + (int64_t) index * (D / 8));
                if (threadIdx.x % 4 == 0) {
                    partials.stats[index] = sums.stats[r];
                }
            }
        }
    }
#endif  // AMPERE_MMA_AVAILABLE
};
