#pragma once

// Turns what mmq-batch's decoders give into F16 operands. A weight is off by two or three roundings to 11 bits. Its
// scale is the block's F16 times an integer, which is exact wherever F16 has fewer bits than that.

#include "../decode.cuh"
#include "../../hopper/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Bytes 2*i and 2*i + 1 of a word, minus `zero`, times `gain`. A byte in the last place of the F16 1024 adds itself to that.
static __device__ __forceinline__ half2 mmq_hopper_byte_pair(const uint32_t bytes,
                                                             const int      i,
                                                             const int      zero,
                                                             const half2    gain) {
    const uint32_t bits = mmq_batch_permute(bytes, 0x64646464, i ? 0x4342 : 0x4140);
    return __hfma2(*(const half2 *) &bits, gain, gain * __float2half2_rn(-1024.0f - zero));
}

// One row of a unit, a sub-block at a time and in order.
template <ggml_type type> struct mmq_hopper_widener {
    using decoder_t = mmq_batch_decoder<type>;

    static constexpr bool has_mins = std::is_base_of_v<mmq_batch_k_scales, decoder_t>;

    // The decoders of these types divide the block's F16 by this, which could lose its last bits here.
    static constexpr int gain = type == GGML_TYPE_Q4_0    ? 16 :
                                type == GGML_TYPE_IQ3_XXS ? 4 :
                                type == GGML_TYPE_Q2_K    ? 2 :
                                                            1;

    decoder_t decoder;
    half2     mins;  // of the sub-blocks t and 4 + t

    __device__ void begin(const mmq_batch_row<type> & x) {
        decoder.begin(x);
        if constexpr (has_mins) {
            const auto tf32 = [](const float v) {
                return __uint_as_float(__float_as_uint(v) & 0xFFFFE000);
            };
            mins = __floats2half2_rn(tf32(decoder.mins.x), tf32(decoder.mins.y));
        }
    }

    // w[h] gets the lane's 4 weights from 16*h + 4*t.
    __device__ void next(half2 (&w)[2][2], const mmq_batch_row<type> & x, const int s) {
        constexpr mmq_batch_form form = decoder_t::form;

        const auto block = decoder.next(x, s);

        half2 offset = {};
        if constexpr (has_mins) {
            const half2 both = __shfl_sync(0xFFFFFFFF, mins, s % 4, 4);
            offset           = s < 4 ? __low2half2(both) : __high2half2(both);
        }

#    pragma unroll
        for (int h = 0; h < 2; ++h) {
            float d;
            if constexpr (form == MMQ_BATCH_FORM_FLOAT || form == MMQ_BATCH_FORM_TWO_TERMS) {
                d = block.d;
            } else {
                d = decoder.d * (form == MMQ_BATCH_FORM_HALVES && h ? block.scale_2 : block.scale);
            }
            const half2 scale = __float2half2_rn(gain * d);

            // The second term is Q2_K's min, the same in all 4 bytes.
            if constexpr (form == MMQ_BATCH_FORM_TWO_TERMS) {
                offset = __float2half2_rn(block.d_2 * ((h ? block.q_2.y : block.q_2.x) & 0xFF));
            }

            constexpr bool has_offset = has_mins || form == MMQ_BATCH_FORM_TWO_TERMS;

            const uint32_t bytes = (h ? block.q.y : block.q.x) ^ (has_offset ? 0 : 0x80808080);
#    pragma unroll
            for (int i = 0; i < 2; ++i) {
                const half2 codes = mmq_hopper_byte_pair(bytes, i, has_offset ? 0 : 128, __float2half2_rn(1.0f / gain));

                w[h][i] = has_offset ? __hfma2(codes, scale, offset) : __hmul2(codes, scale);
            }
        }
    }
};

// The operands of the two MMAs of sub-block s, from the lane's two rows.
template <typename widener, ggml_type type>
static __device__ __forceinline__ void mmq_hopper_widen(uint4 (&a)[2],
                                                        widener (&wideners)[2],
                                                        const mmq_batch_row<type> (&x)[2],
                                                        const int s) {
    half2 w[2][2][2];  // [row][16 values][pair]
    wideners[0].next(w[0], x[0], s);
    wideners[1].next(w[1], x[1], s);
#    pragma unroll
    for (int h = 0; h < 2; ++h) {
        const half2 operand[4] = { w[0][h][0], w[1][h][0], w[0][h][1], w[1][h][1] };
        memcpy(&a[h], operand, sizeof(operand));
        hopper_pin(a[h]);
    }
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL
