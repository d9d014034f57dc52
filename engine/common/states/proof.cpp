#include "proof.h"

#include "data.h"
#include "llama-states.h"

#include <cmath>
#include <cstring>
#include <stdexcept>

namespace {

constexpr size_t N_TOKENS = 32;

// Kernels round in their own ways, and that grows with depth: so much more is allowed in each quarter of the layers.
constexpr size_t N_PARTS            = 4;
constexpr double TOLERANCE_PER_PART = 0.04;
constexpr double TOLERANCE_COARSE   = 0.12;  // more, for a cache of under 8 bits

std::vector<float> values_of(llama_context * ctx, llama_seq_id seq_id, size_t n_tokens) {
    std::vector<float> values(n_tokens * llama_cell_n_values(ctx));

    if (!llama_cells_get_values(ctx, seq_id, 0, n_tokens, values.data())) {
        throw std::runtime_error("is damaged: it lacks some of its first positions");
    }
    return values;
}

void compare(const std::vector<float> & saved, const std::vector<float> & fresh, bool is_coarse) {
    for (size_t part = 0; part < N_PARTS; ++part) {
        double difference = 0.0;
        double norm       = 0.0;
        for (size_t i = saved.size() * part / N_PARTS; i < saved.size() * (part + 1) / N_PARTS; ++i) {
            difference += std::pow((double) saved[i] - fresh[i], 2);
            norm += std::pow(fresh[i], 2);
        }

        if (const double error = std::sqrt(difference / norm);
            error > (part + 1) * TOLERANCE_PER_PART + is_coarse * TOLERANCE_COARSE) {
            throw std::runtime_error(string_format("was saved with other weights, adapters or RoPE settings, or is "
                                                   "damaged: its first keys and values are %.0f%% off",
                                                   100.0 * error));
        }
    }
}

// In place of an image, the server has LLAMA_TOKEN_NULL. Python has 0, or whatever its memory held.
size_t text_length(const llama_context * ctx, const llama_tokens & tokens) {
    const int32_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));

    size_t n = 0;
    while (n < tokens.size() && tokens[n] >= (n > 0) && tokens[n] < n_vocab) {
        n++;
    }
    return n;
}

void prove(llama_context * ctx, llama_seq_id seq_id, const llama_tokens & tokens) {
    const common_state_data partial = common_state_of(ctx, seq_id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);

    if (!llama_cells_scrub(ctx, seq_id) || !common_checkpoint_is_finite(ctx, partial.data(), partial.size())) {
        throw std::runtime_error("is damaged: some of its values are not finite");
    }

    const size_t n_tokens = std::min<size_t>({ text_length(ctx, tokens), N_TOKENS, llama_n_batch(ctx) });

    if (n_tokens == 0 || llama_cell_size(ctx) == 0) {
        return;
    }

    const std::vector<float> saved = values_of(ctx, seq_id, n_tokens);
    const common_state_data  whole = common_state_of(ctx, seq_id, LLAMA_STATE_SEQ_FLAGS_NONE);

    common_batch batch(ctx);
    for (size_t i = 0; i < n_tokens; ++i) {
        batch.add(tokens[i], i, seq_id, false);
    }

    llama_memory_seq_rm(llama_get_memory(ctx), seq_id, -1, -1);
    if (llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
        throw std::runtime_error("is damaged: its first tokens cannot be read");
    }
    compare(saved, values_of(ctx, seq_id, n_tokens), llama_cell_size(ctx) < llama_cell_n_values(ctx));

    if (llama_state_seq_set_data(ctx, whole.data(), whole.size(), seq_id) == 0) {
        throw std::runtime_error("is damaged: it does not load a second time");
    }
}

}  // namespace

void common_state_prove(llama_context * ctx, llama_seq_id seq_id, const llama_tokens & tokens) {
    try {
        if (llama_cells_layout(ctx)) {
            prove(ctx, seq_id, tokens);
        }
    } catch (const std::exception & err) {
        llama_memory_seq_rm(llama_get_memory(ctx), seq_id, -1, -1);
        throw std::runtime_error(std::string("the state ") + err.what());
    }
}

bool common_checkpoint_is_finite(const llama_context * ctx, const uint8_t * data, size_t size) {
    // A recurrent state is F32, between small integers that pass as floats. A sliding window's is in the cache's types.
    for (size_t at = 0; llama_model_n_swa(llama_get_model(ctx)) == 0 && at + sizeof(float) <= size;
         at += sizeof(float)) {
        float value;
        std::memcpy(&value, data + at, sizeof(value));

        if (!(std::fabs(value) < 1e9f)) {
            return false;
        }
    }
    return true;
}
