#pragma once

#include "ggml-cuda/common.cuh"

// for both GGML_OP_GATED_DELTA_NET_TREE and GGML_OP_GATED_DELTA_NET_COMMIT
bool ggml_cuda_gated_delta_net_tree_supported(int device, const ggml_tensor * op);

void ggml_cuda_op_gated_delta_net_tree(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
void ggml_cuda_op_gated_delta_net_commit(ggml_backend_cuda_context & ctx, ggml_tensor * dst);

// Computes the commits of several layers, from node i on, in one launch.
// Returns the number of further nodes that it computed; 0 means that it did nothing.
int ggml_cuda_gated_delta_net_commit_try_fuse(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int i);
