#pragma once

// The division of a wide product in F16 among workers, which are clusters of CUDA blocks that all run at once.
//
// A tile is 128 rows for each block of a cluster, times 256 columns, and a unit is 256 values of it. The workers take
// whole tiles in turn, and so read the same activations at the same time. The tiles that would leave workers idle in a
// last turn are divided into equal runs of units instead; whoever has the start of such a tile adds the others' sums.

#include "wide.cuh"

#include <algorithm>

static constexpr int MMQ_WIDE_CLUSTER_SIZE = 2;

// The units from k0 to before k1 of a tile; none if they are equal.
struct mmq_wide_segment {
    int tile;
    int k0;
    int k1;
};

struct mmq_wide_schedule {
    int nrow_tiles;
    int ncol_tiles;
    int nk;  // units per tile
    int nworkers;
    int nwhole;  // tiles
    int run;     // units of the other tiles per worker; less than a tile's

    static mmq_wide_schedule make(const int nrow_tiles, const int ncol_tiles, const int nk, const int nworkers) {
        const int ntiles = nrow_tiles * ncol_tiles;
        const int nrest  = ntiles % nworkers;

        // Adding one worker's sums takes about as long as a unit, so more cuts than the root of nk only lose time.
        const int  run    = std::max((nrest * nk + nworkers - 1) / nworkers, int(std::ceil(std::sqrt(nk))));
        const bool is_cut = run + 2 < nk;
        return { nrow_tiles, ncol_tiles, nk, nworkers, is_cut ? ntiles - nrest : ntiles, is_cut ? run : 0 };
    }

    __host__ __device__ int ntiles() const { return nrow_tiles * ncol_tiles; }

    // A worker's segments in order, and then empty ones.
    __device__ mmq_wide_segment segment(const int worker, const int i) const {
        const int nturns = (nwhole + nworkers - 1 - worker) / nworkers;
        if (i < nturns) {
            return { i * nworkers + worker, 0, nk };
        }
        const int begin = worker * run;
        const int end   = min(begin + run, (ntiles() - nwhole) * nk);
        const int tile  = begin / nk + i - nturns;
        const int k0    = max(begin - tile * nk, 0);
        return { nwhole + tile, k0, max(min(end - tile * nk, nk), k0) };
    }

    // Tiles go down two columns of tiles at a time, so that two workers share each weight in L2.
    __device__ int2 row_and_col(const int tile) const {
        const int col0  = tile / (2 * nrow_tiles) * 2;
        const int rest  = tile - col0 * nrow_tiles;
        const int shift = col0 + 1 < ncol_tiles;
        return make_int2(rest >> shift, col0 + (rest & shift));
    }
};
