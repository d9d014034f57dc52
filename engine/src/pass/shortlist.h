#pragma once

// What llama_sampler_candidates() has to know of a sampler.

#include "llama-tree.h"

struct llama_sampler_role {
    enum {
        NONE,    // it changes nothing
        LOWERS,  // it passes all candidates on, in order, and raises none
        TOP_K,
        TOP_P,
        MIN_P,
        OTHER,
    } kind;

    size_t n_keep = 0;  // k, or the least that it keeps
    float  p      = 0.0f;

    float * listed = nullptr;  // tells top-p what share of the probability its next candidates hold
};

llama_sampler_role llama_sampler_role_of(llama_sampler * smpl);
