// Q6_K weights times the few columns of a tree. They have no repacked kernel on x86, and unpacking them is half of a dot
// product's work, so here four columns share it. Each column has sums of its own, and so the same bits in any batch.

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "same-bits.h"
#include "simd-mappings.h"

#include <algorithm>

#if defined(__AVX2__)

static __m256i load(const void * p) {
    return _mm256_loadu_si256((const __m256i *) p);
}

// the weights [32 * quarter, 32 * quarter + 32) of one half of a block, from 0 to 63
static __m256i unpack(const block_q6_K & x, int half, int quarter) {
    const __m256i low  = _mm256_srli_epi16(load(x.ql + 64 * half + 32 * (quarter % 2)), 4 * (quarter / 2));
    const __m256i high = _mm256_srli_epi16(load(x.qh + 32 * half), 2 * quarter);

    return _mm256_or_si256(_mm256_and_si256(low, _mm256_set1_epi8(15)),
                           _mm256_slli_epi16(_mm256_and_si256(high, _mm256_set1_epi8(3)), 4));
}

static float total(__m256 lanes) {
    float v[8];
    _mm256_storeu_ps(v, lanes);
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

// one row of n_blocks times N consecutive columns
template <int N>
static void dot(const block_q6_K * x, const block_q8_K * y, int64_t n_blocks, float * out, size_t stride) {
    __m256 sums[N] = {};

    for (int64_t b = 0; b < n_blocks; ++b) {
        const __m256i scales = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *) x[b].scales));

        // weights are stored 32 too high
        const __m256i offsets = _mm256_mullo_epi16(scales, _mm256_set1_epi16(-32));

        __m256i whole[N];
        for (int c = 0; c < N; ++c) {
            whole[c] = _mm256_madd_epi16(offsets, load(y[c * n_blocks + b].bsums));
        }

        for (int half = 0; half < 2; ++half) {
            // a vector of 32 weights has one scale in each 128 bits
            const __m256i eight =
                half ? _mm256_permute4x64_epi64(scales, 0xee) : _mm256_permute4x64_epi64(scales, 0x44);

            __m256i pick = _mm256_setr_m128i(_mm_set1_epi16(0x0100), _mm_set1_epi16(0x0302));

            for (int quarter = 0; quarter < 4; ++quarter) {
                const __m256i weights = unpack(x[b], half, quarter);
                const __m256i scale   = _mm256_shuffle_epi8(eight, pick);

                for (int c = 0; c < N; ++c) {
                    const __m256i values = load(y[c * n_blocks + b].qs + 128 * half + 32 * quarter);

                    whole[c] =
                        _mm256_add_epi32(whole[c], _mm256_madd_epi16(scale, _mm256_maddubs_epi16(weights, values)));
                }
                pick = _mm256_add_epi8(pick, _mm256_set1_epi8(4));
            }
        }

        const float d = GGML_CPU_FP16_TO_FP32(x[b].d);
        for (int c = 0; c < N; ++c) {
            sums[c] = _mm256_fmadd_ps(_mm256_set1_ps(d * y[c * n_blocks + b].d), _mm256_cvtepi32_ps(whole[c]), sums[c]);
        }
    }

    for (int c = 0; c < N; ++c) {
        out[c * stride] = total(sums[c]);
    }
}

bool ggml_cpu_same_bits_q6_K(ggml_tensor * dst, const void * columns, int64_t r0, int64_t r1, int64_t c0, int64_t c1) {
    const ggml_tensor * x = dst->src[0];

    if (!ggml_mul_mat_wants_same_bits(dst) || x->type != GGML_TYPE_Q6_K || !ggml_is_matrix(x) ||
        dst->src[1]->type != GGML_TYPE_F32 || !ggml_is_contiguous(dst)) {
        return false;
    }

    constexpr decltype(&dot<1>) by_width[] = { dot<1>, dot<2>, dot<3>, dot<4> };

    const int64_t n_blocks = x->ne[0] / QK_K;

    for (int64_t r = r0; r < r1; ++r) {
        for (int64_t c = c0; c < c1; c += 4) {
            by_width[std::min<int64_t>(c1 - c, 4) - 1]((const block_q6_K *) ((const char *) x->data + r * x->nb[1]),
                                                       (const block_q8_K *) columns + c * n_blocks, n_blocks,
                                                       (float *) dst->data + c * dst->ne[0] + r, dst->ne[0]);
        }
    }
    return true;
}

#else

bool ggml_cpu_same_bits_q6_K(ggml_tensor *, const void *, int64_t, int64_t, int64_t, int64_t) {
    return false;
}

#endif
