#pragma once

#include "ggml-cuda/common.cuh"

bool ggml_cuda_top_logits_supported();

void ggml_cuda_op_top_logits(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
