#pragma once

#include "common.h"

// a copy of a sequence's state; empty if it cannot be had
inline common_state_data common_state_of(llama_context * ctx, llama_seq_id seq_id, llama_state_seq_flags flags) {
    common_state_data data(llama_state_seq_get_size_ext(ctx, seq_id, flags));

    data.resize(llama_state_seq_get_data_ext(ctx, data.data(), data.size(), seq_id, flags));
    return data;
}
