#pragma once

// Sampling with noise that the tree knows beforehand.
//
// The token with the largest logit + g, where g is Gumbel noise, is an exact sample. Here g is a hash of a key, the
// number of the draw and the token, so the noise of the next positions can guide the tree. It does not touch the walk.

#include "lattice.h"

#include <optional>

struct common_tree_noise {
    uint64_t key;
    uint64_t n_accepted;  // numbers the next draw

    // Of the draw `depth` tokens later. A draw that a grammar refuses is made again, with the next attempt.
    double uniform(int32_t depth, llama_token token, uint32_t attempt = 0) const;
    float  gumbel(int32_t depth, llama_token token) const;
};

// Makes a chain that ends in 'dist' draw with such noise. Any other stays as it is.
void common_tree_add_noise(llama_sampler * chain, uint64_t key);

std::optional<common_tree_noise> common_tree_noise_of(llama_sampler * chain);

// Learns how far the noise moves the chances of a calibrated row. The noise often favours a lesser candidate, so this also
// learns what a row that ignores the path is still worth behind one.
class common_tree_foresight {
  public:
    // the row that follows a node, given the noise of its position, best first
    common_tree_lattice::row apply(const common_tree_lattice::row & row,
                                   const common_tree_noise &        noise,
                                   const common_tree::node &        parent) const;

    void learn(const common_tree_lattice::row & row,
               const common_tree_noise &        noise,
               const common_tree::node &        parent,
               llama_token                      token);

  private:
    // A candidate's score is a weighted sum of these.
    enum feature {
        LOG_PROB,
        NOISE,
        IS_OTHER,    // the last candidate stands for all tokens that the row does not list
        NOISE_NEAR,  // the same, over the depth
        IS_OTHER_NEAR,
        LOG_PROB_ADRIFT,  // the same, times the path's drift
        IS_OTHER_ADRIFT,
        REPEATS,  // the parent's token, which a block draft often lists for two positions
        N_FEATURES,
    };

    using features = std::array<float, N_FEATURES>;

    static std::vector<features> features_of(const common_tree_lattice::row & row,
                                             const common_tree_noise &        noise,
                                             const common_tree::node &        parent);

    static std::vector<float> chances(const std::vector<features> & all, const features & weights);

    // For rows that follow the path, and for those that ignore it. They were fitted on the demo pair, with other prompts
    // than the demo's.
    static constexpr std::array<features, 2> FIRST_WEIGHTS = { {
        { 1.1f, 0.6f, 0.3f },
        { 1.15f, 0.25f, -0.7f, 0.45f, 0.9f, -0.4f, 2.5f, -2.4f },
    } };

    std::array<features, 2> weights = FIRST_WEIGHTS;
};
