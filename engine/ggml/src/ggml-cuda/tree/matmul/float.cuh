#pragma once

// Products with unquantized weights that the tiles of mmq-batch do not take: experts, and rows of any length.
// The order of each sum follows from the weights alone.

#include "ggml-cuda/common.cuh"

// Whether mmq_batch_mul_floats can compute this MUL_MAT or MUL_MAT_ID node.
bool mmq_batch_can_mul_floats(const ggml_tensor * dst);

void mmq_batch_mul_floats(const ggml_tensor * dst, cudaStream_t stream);
