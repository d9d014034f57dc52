#pragma once

// The same bits: where a token's logits depend on nothing but the tokens before it. See llama_tree_inexact().

struct llm_graph_context;

// Ties the matmuls of a tree's graph to arithmetic, and to a device, that the number of nodes does not change.
void llama_same_bits_build(const llm_graph_context & graph);
