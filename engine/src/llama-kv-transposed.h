#pragma once

#include <cstdint>

struct ggml_tensor;
class llama_io_read_i;

// Reads one layer's values from a state that was saved without flash attention, and so holds them transposed, into these
// cells of a cache that keeps them in rows. Logs the reason if it returns false.
bool llama_kv_read_transposed(llama_io_read_i & io,
                              ggml_tensor *     v,
                              uint32_t          n_embd,
                              const uint32_t *  cells,
                              uint32_t          n_cells);
