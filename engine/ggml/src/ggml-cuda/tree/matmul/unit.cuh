#pragma once

// A unit of weights in shared memory, where it keeps its type's own layout.
//
// An MMA tile has 16 rows. Lane 4*g + t holds its rows 2*g and 2*g + 1 and, of each group, columns 2*t and 2*t + 1:
// acc[tile][group][2*r + c].

#include "types.cuh"
#include "../ptx.cuh"

#include <type_traits>

// Where the rows of a unit lie.
//
// cp.async moves aligned chunks of 16 bytes, and asks L2 for a 32 byte sector twice if its two chunks end up in
// different sectors of shared memory. On an H100 those requests run out before DRAM bandwidth does, so rows keep their
// address modulo 32.
template <ggml_type type> struct mmq_batch_unit {
    using y_t = std::conditional_t<mmq_batch_is_float(type), mmq_batch_y_f32, mmq_batch_y_q8>;

    static constexpr int nvalues   = mmq_batch_format_of(type).nvalues;
    static constexpr int nbytes    = mmq_batch_format_of(type).nbytes;
    static constexpr int alignment = mmq_batch_format_of(type).alignment();
    static constexpr int nruns     = nvalues / y_t::nvalues;  // of y

    // The most that a row can touch.
    static constexpr int nchunks = (nbytes + 16 - alignment + 15) / 16;

    // A warp reads the same chunk of 8 pairs of rows at once. An odd number of sectors per pair, and the swizzle, put
    // those into different banks. Rows that start anywhere in a chunk take an odd number of chunks per pair instead.
    // They keep their sectors only if two rows are an odd number of chunks in global memory too, as for K = 5120.
    static constexpr bool skewed      = alignment < 8;
    static constexpr int  stride_row  = GGML_PAD(16 * (skewed ? nchunks : nchunks + 1), 32);
    static constexpr int  stride_pair = 2 * stride_row + (skewed ? 16 : 32);

    template <int nrows> static constexpr int nbytes_rows = nrows / 2 * stride_pair + (skewed ? 128 : 0);

    static constexpr int nbytes_tile = nbytes_rows<MMQ_BATCH_TILE_ROWS>;

    // Only the types that are read by whole chunks can afford the swizzle.
    static constexpr bool swizzled = type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q5_K;

    // Rows that are a multiple of this apart have the same place in their pairs.
    static constexpr int period = alignment == 16 ? 2 : alignment == 2 ? 8 : 4;

    uint32_t start;   // the low bits of the first row's address in global memory
    uint32_t stride;  // from one row to the next there

    // The k-th of each row.
    static __device__ mmq_batch_unit of(const mmq_batch_matrix & mat, const int k) {
        return { uint32_t(uintptr_t(mat.x)) + k * nbytes, uint32_t(mat.stride_row) };
    }

    // Of a row's first byte.
    __device__ int offset(const int row) const {
        if constexpr (skewed) {
            const int skew = (start + (row & ~1) * stride) & 15;
            return 32 + (start & 16) + row / 2 * stride_pair + (row % 2 ? stride_row + ((skew + stride) & 31) : skew);
        }
        return row / 2 * stride_pair + row % 2 * stride_row + ((start + row % period * stride) & 31);
    }

    // To XOR an offset with.
    __device__ int swizzle(const int row) const { return swizzled ? (2 * row) & 16 : 0; }
};

#ifdef AMPERE_MMA_AVAILABLE

// Reads row 2*g + r of the MMA tile at `tile` for lane 4*g + t. Offsets are in bytes.
template <ggml_type type> struct mmq_batch_row {
    using unit = mmq_batch_unit<type>;

    const char *     tile;
    const uint32_t * grid;  // the type's code book, if it has one
    unit             x;
    int              r;

    __device__ int t() const { return threadIdx.x % 4; }

    __device__ int row() const { return threadIdx.x / 4 * 2 + r; }

    // In a swizzled type, only the first chunk can be read this way.
    template <typename T> __device__ T get(const int offset) const {
        return *(const T *) (tile + (x.offset(row()) ^ x.swizzle(row())) + offset);
    }

    // Word i from an even offset, shifted left by -16 to 15 bits; the bits that enter are of no use.
    // A word that may not be aligned is cut out of the two around it, 16 or 32 bits from their start.
    __device__ uint32_t word(const int offset, const int i = 0, const int shift = 0) const {
        const int start = x.offset(row());
        const int late  = unit::alignment == 2 ? (start + offset) & 2 : offset & 2;

        if (unit::alignment > 2 && !late) {
            const uint32_t w = ((const uint32_t *) (tile + start + offset))[i];
            return shift < 0 ? w >> -shift : w << shift;
        }
        const uint32_t * w = (const uint32_t *) (tile + ((start + (offset & 2) - 2) & ~3) + (offset & ~3)) + i;
        return uint32_t((uint64_t(w[1]) << 32 | w[0]) >> (32 - 8 * late - shift));
    }

    // Word t of both halves of 32 bytes: the lane's part of a sub-block with one byte for each value.
    __device__ uint2 words(const int offset, const int shift = 0) const {
        if constexpr (unit::swizzled) {
            const int other = threadIdx.x % 8 * 2 + r;
            const int first = (x.offset(other) + offset % 32 + threadIdx.x / 8 % 2 * 16) ^ x.swizzle(other);

            const uint2 w = mmq_batch_load_matrices(tile + first + offset / 32 * 32);
            return shift < 0 ? make_uint2(w.x >> -shift, w.y >> -shift) : make_uint2(w.x << shift, w.y << shift);
        } else {
            return make_uint2(word(offset, t(), shift), word(offset + 16, t(), shift));
        }
    }
};

#endif  // AMPERE_MMA_AVAILABLE
