#pragma once

// For states in the formats that name no origin: stock llama.cpp's, and ours before 0.3.38+ddtree.3.

#include "common.h"

// Reads the first tokens of a loaded sequence again, and compares their keys and values. Throws if they differ by more than
// rounding explains, or if a value is not finite; the sequence is then empty. It overwrites the context's outputs.
// `tokens` may be empty, where the cells are not what reading them would give.
void common_state_prove(llama_context * ctx, llama_seq_id seq_id, const llama_tokens & tokens);

// for what LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY has saved
bool common_checkpoint_is_finite(const llama_context * ctx, const uint8_t * data, size_t size);
