#version 450

// Adds the parts of product-coopmat.comp, whose number is even.

#include "common.glsl"
#include "product.glsl"

layout(local_size_x = 128) in;

layout(binding = 1) restrict readonly buffer Parts { float parts[]; };

void main() {
    const uint row    = min(gl_GlobalInvocationID.x, p.n_rows - 1);
    const uint column = gl_WorkGroupID.y;

    precise float sum = 0.0;
    for (uint i = 0; i < p.n_lanes / 4; i += 2) {
        sum += parts[(i * p.n_columns + column) * p.n_rows + row];
        sum += parts[((i + 1) * p.n_columns + column) * p.n_rows + row];
    }
    store(0, gl_GlobalInvocationID.x, column, sum);
}
