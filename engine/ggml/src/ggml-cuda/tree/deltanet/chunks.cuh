#pragma once

#include "ggml-cuda/gated-delta-net-mma.cuh"

// The DeltaNet recurrence over a prompt, for the GPUs from Ampere on that ggml_cuda_gdn_mma_launch leaves out.
// Returns false, and does nothing, if it does not support the node or the GPU.
bool ggml_cuda_gdn_chunks_launch(ggml_backend_cuda_context & ctx, const ggml_cuda_gdn_mma_args & args);
