#pragma once

// The attention mask of a tree ubatch: a node sees its sequence's context, its ancestors and itself.

#include "llama-graph.h"
#include "llama-kv-cache.h"

// On a long cache, replaces the mask by one that the device expands from one row per tree and the pairs of nodes.
// The host's work then does not grow with nodes x context. Not for the mask of a sliding window, whose cache is
// short and whose rows differ with the depth.
void llama_tree_mask_build(const llm_graph_context & graph, llm_attn_mask & attn_mask);

// In place of llama_kv_cache::set_input_attn_mask(), for either kind of mask.
void llama_tree_mask_set_input(const llama_kv_cache &            kv,
                               const llama_kv_cache::slot_info & sinfo,
                               const llm_attn_mask &             attn_mask,
                               const llama_ubatch &              ubatch);
