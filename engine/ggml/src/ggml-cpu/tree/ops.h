#pragma once

#include "ggml.h"

struct ggml_compute_params;

#ifdef __cplusplus
extern "C" {
#endif

// bytes of scratch that each thread of an op needs
size_t ggml_gated_delta_net_tree_work_size(const struct ggml_tensor * dst);
size_t ggml_attn_tree_work_size(const struct ggml_tensor * dst);

void ggml_compute_forward_gated_delta_net_tree(const struct ggml_compute_params * params, struct ggml_tensor * dst);
void ggml_compute_forward_gated_delta_net_commit(const struct ggml_compute_params * params, struct ggml_tensor * dst);
void ggml_compute_forward_attn_tree(const struct ggml_compute_params * params, struct ggml_tensor * dst);
void ggml_compute_forward_top_logits(const struct ggml_compute_params * params, struct ggml_tensor * dst);

#ifdef __cplusplus
}
#endif
