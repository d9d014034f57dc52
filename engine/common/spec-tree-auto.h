#pragma once

// The automatic budget: what a draft's probability is worth, what a pass costs, which size to run, and whether drafting pays.

#include "spec-tree-build.h"

#include <array>
#include <map>

// Maps the draft's probabilities to rates of acceptance, for one range of temperatures.
class common_tree_calibration {
  public:
    void apply(common_tree_lattice & lattice) const;

    // the target sampled `token` where the draft proposed `row`
    void learn(const common_tree_lattice::row & row, llama_token token);

  private:
    struct tally {
        float hits     = 0.0f;
        float expected = 0.0f;
    };

    static int32_t bin(float prob);

    tally                total;
    std::array<tally, 6> bins;
};

// The time of a target pass, with its commit, by the number of sequences and of nodes. Roots count as nodes here.
class common_tree_costs {
  public:
    // Sizes come from a short list, so that graphs are reused and each size is measured often.
    static const std::vector<int32_t> & sizes();

    void learn(int32_t n_seqs, int32_t n_nodes, double t_us);

    // A size that is not measured yet gets a hopeful guess from its neighbour, so that it is tried if it could win.
    // Negative if no size is known.
    double estimate(int32_t n_seqs, int32_t n_nodes) const;

    bool is_known(int32_t n_seqs, int32_t n_nodes) const;

    // 0 if no size is known
    int32_t largest_known(int32_t n_seqs) const;

  private:
    // The first passes of a shape build and capture its graph, and any pass can be disturbed: take the least of a few.
    static constexpr size_t  N_SAMPLES_MIN = 3;
    static constexpr size_t  N_SAMPLES_MAX = 6;
    static constexpr int64_t AGE_MAX       = 1024;  // rounds; costs change as the context grows

    struct entry {
        std::vector<double> samples;
        int64_t             round = 0;
    };

    std::map<int32_t, std::map<int32_t, entry>> entries;

    int64_t round = 0;
};

// One sequence's claim on the nodes of a pass.
struct common_tree_claim {
    const common_tree * tree;     // its likeliest nodes first
    bool                is_auto;  // otherwise it stays whole
    bool                is_full;  // it has all the nodes that its budget allows
};

// The nodes to keep of each tree, for the round with the most expected tokens per second, its draft included.
// A pass that is not ragged pads its trees to the largest. While no cost is known, a pass has n_usual nodes: in all if it
// is ragged, and otherwise per tree.
std::vector<size_t> common_tree_choose_sizes(const std::vector<common_tree_claim> & claims,
                                             const common_tree_costs &              costs,
                                             double                                 t_draft_us,
                                             bool                                   ragged,
                                             int32_t                                n_usual);

// Stops the draft while it loses time against plain decoding, and probes ever more rarely.
class common_tree_gate {
  public:
    // t_plain_us is the cost of a pass without drafted nodes
    bool should_draft(double t_plain_us);

    // a round that ran the draft: its expected tokens per sequence and the cost of its pass
    void learn(double n_tokens, double t_pass_us, double t_draft_us);

    // the least of the latest few; 0 until there are that many
    double draft_cost_us() const;

    // false far from the next probe, when the draft need not even be shown the new tokens
    bool needs_features() const { return n_wait < N_WARM; }

    // the text has changed, so the next probe comes soon
    void restart();

  private:
    static constexpr int32_t N_WARM = 16;

    std::array<double, 3> t_drafts = {};  // the latest

    double  n_tokens  = 0.0;  // moving averages
    double  t_pass_us = 0.0;
    int64_t n_rounds  = 0;

    int32_t n_wait  = 0;  // rounds until the next probe
    int32_t n_pause = 0;  // length of the current pause
};
