#pragma once

#include "ggml-cuda/common.cuh"

bool ggml_cuda_attn_tree_supported(int device, const ggml_tensor * dst);

void ggml_cuda_op_attn_tree(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
