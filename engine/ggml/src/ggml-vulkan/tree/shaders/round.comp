#version 450

// Rounds activations to bytes, with one scale for each unit of 32 values.
//
// A column holds the first 16 bytes of all its units, then their last 16, then their scales and sums. Even units come
// before odd ones in each part, so that neighbouring lanes of a product read neighbouring bytes.
//
// With a TILE, a copy for cooperative matrices follows. That many columns lie together: for each unit their bytes, their
// scales, and their sums.

#include "common.glsl"

layout(constant_id = 0) const uint TILE = 0;

layout(local_size_x = 128) in;

layout(binding = 0) readonly buffer Y { float y[]; };
layout(binding = 1) writeonly buffer Q { uint q[]; };

layout(push_constant) uniform P { uint y_first, n_units, n_inner, stride_inner, stride_outer, tiles_first; } p;

void main() {
    const uint column = gl_WorkGroupID.y;
    const uint unit   = min(gl_GlobalInvocationID.x / 8, p.n_units - 1);
    const uint lane   = gl_GlobalInvocationID.x % 8;
    const uint at = p.y_first + column % p.n_inner * p.stride_inner + column / p.n_inner * p.stride_outer + 32 * unit + 4 * lane;

    const vec4 values = vec4(y[at], y[at + 1], y[at + 2], y[at + 3]);
    const vec4 sizes  = abs(values);

    precise const float scale = max_of_8(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w))) * (1.0 / 127.0);
    precise const vec4  codes = scale < 1e-36 ? vec4(0.0) : roundEven(values * (1.0 / scale));

    const float sum   = sum_of_8(codes.x + codes.y + codes.z + codes.w);
    const uvec4 bytes = uvec4(ivec4(codes)) & 0xFF;
    const uint  word  = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
    const uint  about = floatBitsToUint(lane == 0 ? scale : sum);

    if (gl_GlobalInvocationID.x / 8 >= p.n_units) {
        return;
    }

    const uint first = column * 10 * p.n_units;
    const uint place = unit % 2 * (p.n_units / 2) + unit / 2;

    q[first + 4 * (lane / 4 * p.n_units + place) + lane % 4] = word;
    if (lane < 2) {
        q[first + 8 * p.n_units + 2 * place + lane] = about;
    }

    if (TILE > 0) {
        const uint tile = p.tiles_first + (column / TILE * p.n_units + unit) * 10 * TILE;

        q[tile + column % TILE * 8 + lane] = word;
        if (lane < 2) {
            q[tile + (8 + lane) * TILE + column % TILE] = about;
        }
    }
}
