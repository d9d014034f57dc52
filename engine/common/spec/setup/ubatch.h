#pragma once

// The size of a ubatch, where the user names none. CUDA reads a prompt faster in large ones.

#include "common.h"

#include <cstring>

// what the fit may raise n_ubatch to
inline uint32_t common_fit_ubatch_max(const common_params & params) {
    const bool is_default = !params.n_ubatch_is_set && params.n_ubatch == common_params().n_ubatch;

    return is_default && !params.embedding ? std::min(params.n_batch, 2048) : 0;
}

// The largest doubling of n_ubatch, up to n_max, for which a device has the memory. Its compute buffers grow at most in
// proportion.
inline uint32_t common_fit_ubatch(ggml_backend_dev_t device,
                                  uint32_t           n_ubatch,
                                  uint32_t           n_max,
                                  int64_t            n_bytes_compute,
                                  int64_t            n_bytes_spare) {
    if (strcmp(ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)), "CUDA") != 0) {
        return n_ubatch;
    }

    uint32_t factor = 1;
    while (2 * factor * n_ubatch <= n_max && (2 * factor - 1) * n_bytes_compute <= n_bytes_spare) {
        factor *= 2;
    }
    return factor * n_ubatch;
}
