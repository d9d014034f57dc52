#pragma once

#include "ggml-cuda/common.cuh"

// Flash attention that reads Q4_0 and Q8_0 caches as they are, with no F16 copy, and pads no group of heads.

bool ggml_cuda_fattn_ring_applies(int device, const ggml_tensor * dst);

void ggml_cuda_fattn_ring(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
