#pragma once

// Synthetic acceptance, for timing rounds on weights that guess nothing: a source that makes another look sure of its
// best chain, and a sampler that follows that chain at set rates. The text is not valid.
//
// Under a fixed budget, walks have the mean length that is set, whatever the tree. Under 'auto' that would reward the
// smallest tree. There each guess is right with one chance, at any depth: that which gives the length to a chain of
// --spec-draft-n-max tokens, or else of 3, or of the source's whole depth if 3 are too few.

#include "spec/sources/source.h"
#include "walk.h"

#include <random>

// runs `inner`, so that drafting costs what it would
common_tree_source_ptr common_tree_source_synth(const common_tree_env & env, common_tree_source_ptr inner);

class common_tree_synth_sampler {
  public:
    // n_depth is that of the first source. Throws if the rates do not suit it.
    common_tree_synth_sampler(const common_tree_env & env, int32_t n_depth);

    void seed(llama_seq_id seq_id, uint32_t seed);

    // the token that the walk takes next, in place of the sampled one
    llama_token steer(const common_tree_walk & w, llama_token sampled);

  private:
    const llama_vocab * vocab;

    // the chance to accept one more token, by the length of the chain, then by depth
    std::vector<std::vector<double>> probs;

    const std::vector<double> probs_auto;  // by depth

    std::vector<std::mt19937> rngs;  // by sequence
};
