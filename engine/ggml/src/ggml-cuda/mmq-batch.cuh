#pragma once

#include "common.cuh"

// Matrix multiplication of quantized weights, dense or experts, with the 1 to 256 columns of decoding and speculation.
// NVIDIA Ampere and newer; elsewhere the predicates are false.

// Whether ggml_cuda_mul_mat_q_batch supports this MUL_MAT node and is the fastest kernel for it.
bool ggml_cuda_should_use_mmq_batch(const ggml_tensor * dst, int cc);

void ggml_cuda_mul_mat_q_batch(ggml_backend_cuda_context & ctx, ggml_tensor * dst);

// Computes the longest run of such matrix multiplications, of mixtures of experts and of the element-wise operations
// that feed them, that starts at node i.
// Returns the number of further nodes that it computed; 0 means that it did nothing.
int ggml_cuda_mmq_batch_try_fuse(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int i);

// Before allocation, moves the matrix multiplications that read one norm next to each other, so that they can be fused.
void ggml_cuda_mmq_batch_gather_products(ggml_cgraph * cgraph, int cc);
