#pragma once

// A sequence's state in parts, for caches that keep each token once.
//
// Its cells are the keys and values of full attention, which can be cut anywhere. The rest is what
// LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY saves. Ranges are of text, which has one cell at each position.

#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

// The RoPE settings in effect. The text is valid until this thread's next call.
LLAMA_API const char * llama_rope_describe(const struct llama_context * ctx);

// A text that is equal where cells are laid out alike, valid as above. NULL if the memory does not divide into those parts.
LLAMA_API const char * llama_cells_layout(const struct llama_context * ctx);

// The calls below need a layout.

// the bytes of one cell, and its values
LLAMA_API size_t llama_cell_size(const struct llama_context * ctx);
LLAMA_API size_t llama_cell_n_values(const struct llama_context * ctx);

// Copies n cells from position p0 on: as they are stored, or as floats in the order of the layers. False if one is missing.
LLAMA_API bool llama_cells_get(struct llama_context * ctx, llama_seq_id seq_id, llama_pos p0, int32_t n, uint8_t * dst);
LLAMA_API bool llama_cells_get_values(struct llama_context * ctx,
                                      llama_seq_id           seq_id,
                                      llama_pos              p0,
                                      int32_t                n,
                                      float *                dst);

// Replaces all cells from p0 on by those of n tokens. False if there is no room.
LLAMA_API bool llama_cells_set(struct llama_context * ctx,
                               llama_seq_id           seq_id,
                               llama_pos              p0,
                               int32_t                n,
                               const llama_token *    tokens,
                               const uint8_t *        src);

// Returns whether all of the sequence's values are finite. If not, it zeroes them: attention also multiplies unused cells.
LLAMA_API bool llama_cells_scrub(struct llama_context * ctx, llama_seq_id seq_id);

#ifdef __cplusplus
}
#endif
