#pragma once

// How much of the vocabulary a draft scores. A tokeniser numbers its tokens roughly by how common they are, so English
// and code keep to the first part. While the text does, the draft skips the rest of its largest matrix.

#include "llama.h"

#include <array>
#include <vector>

class common_tree_vocab_cut {
  public:
    // `setting` is common_params_speculative_tree::n_vocab. A cut may leave out this share of the text's tokens.
    common_tree_vocab_cut(const llama_vocab * vocab, int32_t setting, float tolerance);

    void observe(const std::vector<llama_token> & tokens);

    void forget();

    // for llama_batch_ext_cut_vocab()
    int32_t size() const { return n_vocab; }

  private:
    const llama_vocab * vocab;
    const int32_t       setting;
    const float         tolerance;

    std::array<int32_t, 2> sizes;   // ascending
    std::array<float, 2>   misses;  // of the recent tokens, those past each size
    float                  n_recent;

    int32_t n_vocab;
};
