#version 450

// Quantized weights times the activations of round.comp. The sums over a unit are exact integers.

#if HAS_DOT
#extension GL_EXT_integer_dot_product : require
#endif

#include "common.glsl"
#include "product.glsl"
#include "product-lanes.glsl"

// More than any type needs. With less shared memory, an H200 runs Q4_K 14% slower.
const uint TABLE_ROOM = 768;

#include "weights.glsl"

layout(binding = 1) restrict readonly buffer Y4 { uvec4 y4[]; };
layout(binding = 1) restrict readonly buffer Y2 { vec2 y2[]; };

int dot_of_16(uvec4 a, uvec4 b, int sum) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
#if HAS_DOT
        sum += dotPacked4x8EXT(int(a[i]), int(b[i]));
#else
        sum += int(dot(signed_bytes(a[i]), signed_bytes(b[i])));
#endif
    }
    return sum;
}

void main() {
    load_table();
    begin_product();

    const uint n_chunks = p.n_values / 64;

    for (uint chunk = gl_LocalInvocationIndex % LANES; chunk < n_chunks; chunk += LANES) {
        [[unroll]] for (uint h = 0; h < 2; ++h) {
            weights x[ROWS];
            [[unroll]] for (uint r = 0; r < ROWS; ++r) {
                x[r] = load_weights(row_at[r], chunk, h);
            }

            const uint unit  = unit_of(chunk, h);
            const uint place = unit % 2 * n_chunks + unit / 2;

            [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
                const uint  first = y_column[c] * 5 * n_chunks;
                const uvec4 low   = y4[first + place];
                const uvec4 high  = y4[first + 2 * n_chunks + place];
                const vec2  about = y2[2 * (first + 4 * n_chunks) + place];  // the scale, and the sum of the codes

                [[unroll]] for (uint r = 0; r < ROWS; ++r) {
                    const int of_low  = dot_of_16(x[r].low, low, 0);
                    const int of_high = dot_of_16(x[r].high, high, HAS_HALVES ? 0 : of_low);

                    sums[c * ROWS + r] = with_unit(sums[c * ROWS + r], x[r].factors, float(HAS_HALVES ? of_low : of_high),
                                                   HAS_HALVES ? float(of_high) : about.y, about.x);
                }
            }
        }
    }
    end_product();
}
