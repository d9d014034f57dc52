#pragma once

// Widens the common types with half the instructions of mmq_hopper_widener, by leaving out a factor for each row of a
// unit. An unsigned byte is, as it stands, the subnormal F16 2^-24 times itself, so one FMA takes it to its weight.

#include "widen.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <ggml_type type> struct mmq_batch_widener : mmq_hopper_widener<type> {
    static constexpr float factor = 1.0f;
};

// The integer scales are multiplied by this, which brings most weights among the normal numbers.
static constexpr float MMQ_BATCH_SCALE_GAIN = 32.0f;

// The two bytes of a word that `selector` picks, as in PRMT, each times 2^-24.
static __device__ __forceinline__ half2 mmq_batch_subnormals(const uint32_t bytes, const uint32_t selector) {
    const uint32_t bits = mmq_batch_permute(bytes, 0, selector);
    return *(const half2 *) &bits;
}

// A scale and an offset in each half.
struct mmq_batch_affine {
    half2 scales;
    half2 offsets;

    // For codes that stand for themselves minus `zero`, a power of 2.
    static __device__ mmq_batch_affine centered(const half2 scales, const int zero) {
        return { scales, scales * __float2half2_rn(-0x1p-24f * zero) };
    }

    __device__ half2 apply(const int i, const half2 codes) const {
        return i ? __hfma2(codes, __high2half2(scales), __high2half2(offsets)) :
                   __hfma2(codes, __low2half2(scales), __low2half2(offsets));
    }

    __device__ void apply(half2 (&w)[2], const int i, const uint32_t codes) const {
        w[0] = apply(i, mmq_batch_subnormals(codes, 0x4140));
        w[1] = apply(i, mmq_batch_subnormals(codes, 0x4342));
    }
};

// Q4_K leaves its upper nibbles where they are, 16 times too large.
template <ggml_type type> struct mmq_batch_k_widener {
    mmq_batch_decoder<type> decoder;

    float            factor;
    half2            gain;      // of the scales of an even and an odd sub-block
    half2            gain_min;  // of the mins
    mmq_batch_affine pair;

    __device__ void begin(const mmq_batch_row<type> & x) {
        decoder.begin(x);

        // This is |d|, unless the mins would then leave the range of F16.
        const float unit = fmaxf(fmaxf(fabsf(decoder.d), fabsf(decoder.dmin) * 0x1p-10f), 0x1p-24f);
        const float to   = __fdividef(MMQ_BATCH_SCALE_GAIN, unit);

        factor   = unit * (0x1p24f / MMQ_BATCH_SCALE_GAIN);
        gain     = __floats2half2_rn(decoder.d * to, decoder.d * to * (type == GGML_TYPE_Q4_K ? 1.0f / 16 : 1.0f));
        gain_min = __float2half2_rn(-decoder.dmin * to);
    }

    __device__ void next(half2 (&w)[2][2], const mmq_batch_row<type> & x, const int s) {
        if (s % 2 == 0) {
            pair = { mmq_hopper_byte_pair(decoder.scales[s / 4], s / 2 % 2, 0, gain),
                     mmq_batch_subnormals(decoder.min_bytes[s / 4], s % 4 ? 0x4342 : 0x4140) * gain_min };
        }

        uint2 q = decoder.next(x, s).q;
        if constexpr (type == GGML_TYPE_Q4_K) {
            q = s % 2 ? make_uint2(decoder.codes.x & 0xF0F0F0F0, decoder.codes.y & 0xF0F0F0F0) : q;
        }
        pair.apply(w[0], s % 2, q.x);
        pair.apply(w[1], s % 2, q.y);
    }
};

template <> struct mmq_batch_widener<GGML_TYPE_Q4_K> : mmq_batch_k_widener<GGML_TYPE_Q4_K> {};

template <> struct mmq_batch_widener<GGML_TYPE_Q5_K> : mmq_batch_k_widener<GGML_TYPE_Q5_K> {};

template <> struct mmq_batch_widener<GGML_TYPE_Q6_K> {
    float    factor;
    uint32_t scales;  // of two sub-blocks, plus 128
    uint2    lo[2];
    uint2    hi;

    __device__ void begin(const mmq_batch_row<GGML_TYPE_Q6_K> & x) {
        factor = __half2float(x.get<half>(offsetof(block_q6_K, d))) * (0x1p24f / MMQ_BATCH_SCALE_GAIN);
    }

    __device__ void next(half2 (&w)[2][2], const mmq_batch_row<GGML_TYPE_Q6_K> & x, const int s) {
        if (s % 4 == 0) {
            hi = x.words(offsetof(block_q6_K, qh) + 8 * s);
        }
        if (s % 4 < 2) {
            lo[s % 2] = x.words(offsetof(block_q6_K, ql) + 64 * (s / 4) + 32 * (s % 2));
        }
        if (s % 2 == 0) {
            scales = x.word(offsetof(block_q6_K, scales), s / 2) ^ 0x80808080;
        }
        const auto join = [s](const uint32_t nibbles, const uint32_t bits) {
            const uint32_t upper = s % 4 < 3 ? bits << (4 - 2 * (s % 4)) : bits >> 2;
            return mmq_batch_and_or(nibbles >> (s % 4 < 2 ? 0 : 4), 0x0F0F0F0F, upper & 0x30303030);
        };

        const auto halves = mmq_batch_affine::centered(
            mmq_hopper_byte_pair(scales, s % 2, 128, __float2half2_rn(MMQ_BATCH_SCALE_GAIN)), 32);
        halves.apply(w[0], 0, join(lo[s % 2].x, hi.x));
        halves.apply(w[1], 1, join(lo[s % 2].y, hi.y));
    }
};

// The codes of an odd sub-block stay where they are, 4 times too large.
template <> struct mmq_batch_widener<GGML_TYPE_Q3_K> {
    float    factor;
    uint32_t fields[3];
    uint32_t scales;  // of two sub-blocks, plus 32
    uint2    lo;
    uint2    hi;

    __device__ void begin(const mmq_batch_row<GGML_TYPE_Q3_K> & x) {
        factor = __half2float(x.get<half>(offsetof(block_q3_K, d))) * (0x1p24f / MMQ_BATCH_SCALE_GAIN);
        hi     = x.words(offsetof(block_q3_K, hmask));
#    pragma unroll
        for (int i = 0; i < 3; ++i) {
            fields[i] = x.word(offsetof(block_q3_K, scales), i);
        }
    }

    __device__ void next(half2 (&w)[2][2], const mmq_batch_row<GGML_TYPE_Q3_K> & x, const int s) {
        const auto shift_left = [](const uint32_t word, const int n) {
            return n < 0 ? word >> -n : word << n;
        };
        if (s % 2 == 0) {
            lo     = s % 4 == 0 ? x.words(offsetof(block_q3_K, qs) + 8 * s) : make_uint2(lo.x >> 4, lo.y >> 4);
            scales = mmq_batch_and_or(fields[s / 2 % 2] >> (s < 4 ? 0 : 4), 0x0F0F0F0F,
                                      shift_left(fields[2], 4 - s) & 0x30303030);
        }
        const int  size = s % 2 ? 4 : 1;
        const auto join = [&](const uint32_t low_bits, const uint32_t high_bits) {
            return mmq_batch_and_or(low_bits, 0x03030303 * size,
                                    shift_left(high_bits, 2 + 2 * (s % 2) - s) & 0x04040404 * size);
        };

        const auto halves = mmq_batch_affine::centered(
            mmq_hopper_byte_pair(scales, s % 2, 32, __float2half2_rn(MMQ_BATCH_SCALE_GAIN / size)), 4 * size);
        halves.apply(w[0], 0, join(lo.x, hi.x));
        halves.apply(w[1], 1, join(lo.y, hi.y));
    }
};

template <> struct mmq_batch_widener<GGML_TYPE_IQ4_XS> {
    mmq_batch_decoder<GGML_TYPE_IQ4_XS> decoder;

    float            factor;
    uint4            levels;    // plus 128
    mmq_batch_affine pairs[2];  // of the next two even and the next two odd sub-blocks

    __device__ void begin(const mmq_batch_row<GGML_TYPE_IQ4_XS> & x) {
        decoder.begin(x);

        factor = decoder.d * (0x1p24f / MMQ_BATCH_SCALE_GAIN);
        levels = *(const uint4 *) x.grid;
        levels = { levels.x ^ 0x80808080, levels.y ^ 0x80808080, levels.z ^ 0x80808080, levels.w ^ 0x80808080 };
    }

    __device__ void next(half2 (&w)[2][2], const mmq_batch_row<GGML_TYPE_IQ4_XS> & x, const int s) {
        if (s % 4 < 2) {
            pairs[s % 2] = mmq_batch_affine::centered(mmq_hopper_byte_pair(decoder.scales[s % 2] ^ 0x80808080, s / 4,
                                                                           128, __float2half2_rn(MMQ_BATCH_SCALE_GAIN)),
                                                      128);
        }

        const uint2 values = mmq_batch_iq4_nibbles(x.word(offsetof(block_iq4_xs, qs) + 16 * s, x.t()), levels);
#    pragma unroll
        for (int i = 0; i < 4; ++i) {
            w[i / 2][i % 2] = pairs[s % 2].apply(
                s / 2 % 2, mmq_batch_subnormals(i % 2 ? values.y : values.x, i / 2 ? 0x4341 : 0x4240));
        }
    }
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL
