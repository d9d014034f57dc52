#pragma once

// A row's keys are summed in several strands. This is where the strands leave their sums, and how they are merged.

#include "tile.cuh"

struct attn_tree_partials {
    uint4 *           sums;   // [D/8, n_rows, n_strands]
    attn_tree_stats * stats;  // [n_rows, n_strands]
    int               n_rows;

#ifdef AMPERE_MMA_AVAILABLE
    // A thread takes 8 columns of a row of dst. A row that saw no key gets zeros.
    template <int D> __device__ __forceinline__ void merge(int row, int piece, int n_strands, float * dst) const {
        constexpr int BATCH = 8;  // strands whose loads are in flight together

        attn_tree_stats total  = { -1e30f, 0.0f };
        float2          out[4] = {};

        for (int first = 0; first < n_strands; first += BATCH) {
            attn_tree_stats its[BATCH];
            uint4           pieces[BATCH];

            float top = total.top;
#    pragma unroll
            for (int s = 0; s < BATCH; ++s) {
                const int64_t index = min(first + s, n_strands - 1) * n_rows + row;

                its[s]    = stats[index];
                pieces[s] = sums[index * (D / 8) + piece];
                top       = fmaxf(top, its[s].top);
            }

            const float shrink = exp2f(total.top - top);

            total = { top, total.sum * shrink };
#    pragma unroll
            for (float2 & x : out) {
                x = make_float2(x.x * shrink, x.y * shrink);
            }

#    pragma unroll
            for (int s = 0; s < BATCH; ++s) {
                const float    weight  = first + s < n_strands ? exp2f(its[s].top - top) : 0.0f;
                const uint32_t words[] = { pieces[s].x, pieces[s].y, pieces[s].z, pieces[s].w };

                total.sum = fmaf(weight, its[s].sum, total.sum);
#    pragma unroll
                for (int w = 0; w < 4; ++w) {
                    const float2 x = __half22float2(attn_tree_half2(words[w]));

                    out[w] = make_float2(fmaf(weight, x.x, out[w].x), fmaf(weight, x.y, out[w].y));
                }
            }
        }

        const float norm = total.sum > 0.0f ? 1.0f / total.sum : 0.0f;

        float2 * to = (float2 *) (dst + (int64_t) row * D) + piece / 4 * 16 + piece % 4;
#    pragma unroll
        for (int w = 0; w < 4; ++w) {
            to[4 * w] = make_float2(out[w].x * norm, out[w].y * norm);
        }
    }
#endif  // AMPERE_MMA_AVAILABLE
};
