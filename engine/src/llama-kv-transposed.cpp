#include "llama-kv-transposed.h"

#include "ggml-backend.h"
#include "llama-impl.h"
#include "llama-io.h"

#include <cstring>
#include <vector>

bool llama_kv_read_transposed(llama_io_read_i & io,
                              ggml_tensor *     v,
                              uint32_t          n_embd,
                              const uint32_t *  cells,
                              uint32_t          n_cells) {
    struct {
        int32_t  type;
        uint32_t n_bytes;  // of a value
        uint32_t n_embd;
    } saved;

    io.read(&saved, sizeof(saved));

    const size_t n_bytes = ggml_type_size(v->type);

    if (saved.type != v->type || ggml_is_quantized(v->type) || saved.n_bytes != n_bytes || saved.n_embd != n_embd) {
        LLAMA_LOG_ERROR("%s: mismatched values (%u of type %d instead of %u of type %d)\n", __func__, saved.n_embd,
                        saved.type, n_embd, v->type);
        return false;
    }

    const size_t n_row = n_embd * n_bytes;

    std::vector<uint8_t> column(n_cells * n_bytes);
    std::vector<uint8_t> rows(n_cells * n_row);

    for (uint32_t j = 0; j < n_embd && n_cells > 0; ++j) {
        io.read(column.data(), column.size());
        for (uint32_t i = 0; i < n_cells; ++i) {
            std::memcpy(&rows[i * n_row + j * n_bytes], &column[i * n_bytes], n_bytes);
        }
    }

    for (uint32_t first = 0, end = 1; first < n_cells; first = end++) {
        while (end < n_cells && cells[end] == cells[end - 1] + 1) {
            end++;
        }
        ggml_backend_tensor_set(v, &rows[first * n_row], cells[first] * n_row, (end - first) * n_row);
    }
    return true;
}
