// What all products share.
//
// Lanes take turns along a row. Their sums are added in order within each four, and then the fours in order. The number
// of lanes follows the weights' shape alone, so a column has the same bits in any batch, from any of these shaders.

layout(constant_id = 0) const uint TYPE = TYPE_Q4_K;

layout(binding = 0) restrict readonly buffer W { uint w[]; };
layout(binding = 0) restrict readonly buffer W4 { uvec4 w4[]; };
layout(binding = 2) buffer D { float dst[]; };
layout(binding = 3) buffer E { uint extra[]; };  // the experts' numbers, or what is added to the result

layout(push_constant) uniform P {
    uint w_first, stride_row, stride_expert;  // bytes
    uint n_rows, n_columns, n_values;
    uint y_first, n_inner, stride_inner, stride_outer;
    uint dst_first, extra_first, adds;
    uint n_used, stride_ids;
    uint n_lanes;
} p;

void store(uint part, uint row, uint column, float sum) {
    const uint at = column * p.n_rows + row;

    if (row < p.n_rows && column < p.n_columns) {
        precise const float result = p.adds != 0 ? sum + uintBitsToFloat(extra[p.extra_first + at]) : sum;

        dst[p.dst_first + part * p.n_columns * p.n_rows + at] = result;
    }
}
