#pragma once

#include "ggml-cuda/common.cuh"

// A CONCAT along the rows whose second operand is transposed, as before the convolution of a recurrent layer.

// Whether this CONCAT node is one, and has the long rows of a prompt.
bool ggml_cuda_should_use_concat_transposed(const ggml_tensor * dst);

void ggml_cuda_op_concat_transposed(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
