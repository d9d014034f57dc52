#pragma once

// Attention that reads a sequence's keys in the order of their positions, wherever in the cache they lie.

#include "llama-graph.h"
#include "llama-kv-cache.h"

// Whether ggml_attn_tree() can stand in for the masked attention of a layer over these views of the cache.
bool llama_tree_attn_runs(const llama_model & model, const ggml_tensor * k, const ggml_tensor * v, int32_t il);

// The attention of a tree ubatch, as llm_graph_context::build_attn_mha() gives it. Null where that has to use the mask.
ggml_tensor * llama_tree_attn_build(const llm_graph_context & graph,
                                    llm_attn_mask &           attn_mask,
                                    ggml_tensor *             q,
                                    ggml_tensor *             k,
                                    ggml_tensor *             v,
                                    float                     scale,
                                    int32_t                   il);

void llama_tree_attn_set_input(const llama_kv_cache &            kv,
                               const llama_kv_cache::slot_info & sinfo,
                               const llm_attn_mask &             attn_mask,
                               const llama_ubatch &              ubatch);

// Puts the cell lists of an ordinary ubatch in that order too. False, changing nothing, if sequences share a list.
bool llama_tree_attn_list_cells(const llama_kv_cache & kv, ggml_tensor * rows, const llama_ubatch & ubatch);
