#version 450

// F32, F16 or BF16 weights times F32 activations. A lane takes four values at a time.

#include "common.glsl"
#include "product.glsl"
#include "product-lanes.glsl"

layout(binding = 1) restrict readonly buffer Y { vec4 y[]; };

vec4 load_weights(uint row, uint i) {
    if (TYPE == TYPE_F32) {
        return uintBitsToFloat(w4[row / 16 + i]);
    }

    const uvec2 pairs = uvec2(w[row / 4 + 2 * i], w[row / 4 + 2 * i + 1]);

    return TYPE == TYPE_F16 ? vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y)) :
                              uintBitsToFloat(uvec4(pairs << 16, pairs & 0xFFFF0000u).xzyw);
}

void main() {
    begin_product();

    [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
        y_column[c] = (p.y_first + y_column[c] % p.n_inner * p.stride_inner + y_column[c] / p.n_inner * p.stride_outer) / 4;
    }
    for (uint i = gl_LocalInvocationIndex % LANES; i < p.n_values / 4; i += LANES) {
        [[unroll]] for (uint r = 0; r < ROWS; ++r) {
            const vec4 x = load_weights(row_at[r], i);

            [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
                sums[c * ROWS + r] = dot_onto(sums[c * ROWS + r], x, y[y_column[c] + i]);
            }
        }
    }
    end_product();
}
