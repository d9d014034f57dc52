#pragma once

// DDTree: the most probable continuations that the sources offer, as a tree.

#include "mixture.h"

// The nodes come best first, so every prefix of the result is the best tree of its size.
// There is a lattice per source, which may be empty. That of source `without` is left out.
// With the sampler's noise, the probabilities are those given that noise.
common_tree common_tree_build(llama_token                              root,
                              const std::vector<common_tree_lattice> & lattices,
                              const common_tree_mixture &              mixture,
                              const common_tree_limits &               limits,
                              size_t                                   without = SIZE_MAX,
                              const std::optional<common_tree_noise> & noise   = {});
