#pragma once

// The automatic budget: what a pass costs, which size to run, and whether a source pays.

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

// Costs that no clock has measured, for trees that have to come out the same every time.
struct common_tree_nominal_costs {
    static constexpr double T_PLAIN_US = 1e4;

    double              per_node;     // in plain passes
    std::vector<double> t_source_us;  // of one pass of each source

    double t_pass_us(int32_t n_nodes) const { return T_PLAIN_US * (1.0 + per_node * (n_nodes - 1)); }
};

// The time of a target pass, with its commit, by the number of sequences and of nodes. Roots count as nodes here.
class common_tree_costs {
  public:
    // Sizes come from a short list, so that graphs are reused and each size is measured often.
    static const std::vector<int32_t> & sizes();

    void learn(int32_t n_seqs, int32_t n_nodes, double t_us);

    // takes all sizes of one sequence as measured
    void assume(const common_tree_nominal_costs & nominal);

    // A size that is not measured yet gets a hopeful guess from its neighbour, so that it is tried if it could win.
    // Negative if no size is known.
    double estimate(int32_t n_seqs, int32_t n_nodes) const;

    bool is_known(int32_t n_seqs, int32_t n_nodes) const;

    // what a known size has cost, whatever is hoped of it; else 0
    double measured(int32_t n_seqs, int32_t n_nodes) const;

    // 0 if no size is known
    int32_t largest_known(int32_t n_seqs) const;

  private:
    // The first passes of a shape build and capture its graph, and any pass can be disturbed: take the least of a few.
    static constexpr size_t  N_SAMPLES_MIN = 3;
    static constexpr size_t  N_SAMPLES_MAX = 6;
    static constexpr int64_t AGE_MAX       = 1024;  // rounds; costs change as the context grows
    static constexpr int64_t PATIENCE_MIN  = 16;
    static constexpr int64_t N_COLD        = 24;  // rounds; what only these have measured is tried once more

    // A size that was measured while the machine was busy looks dear, and so would never be measured again. Until its next
    // pass it is therefore hoped to have gained what the sizes in use have gained and, ever more rarely, to have lost its rise.
    struct entry {
        std::vector<double> samples;

        int64_t round    = 0;
        int64_t patience = PATIENCE_MIN;  // rounds without a pass, until the rise is doubted
        double  rise     = 1.0;           // of the cost over its lowest
        double  hope     = 1.0;           // a factor of the cost, at most 1
        double  retry    = 1.0;           // another, after the cold rounds, which says nothing of the neighbours

        bool   is_known() const { return samples.size() >= N_SAMPLES_MIN; }
        double cost_us() const;
    };

    std::map<int32_t, std::map<int32_t, entry>> entries;

    int64_t round = 0;
};

// One sequence's claim on the nodes of a pass.
struct common_tree_claim {
    std::vector<double> probs;    // of its nodes, descending past any stem: the chance that each yields a token
    bool                is_auto;  // otherwise it stays whole
    bool                is_full;  // it has all the nodes that its budget allows
};

struct common_tree_choice {
    std::vector<size_t> sizes;  // the nodes to keep of each tree

    double n_tokens  = 0.0;  // expected of them all
    double t_pass_us = 0.0;  // negative while no cost is known
};

// The round with the most expected tokens per second, its draft included.
// A pass that is not ragged pads its trees to the largest. While no cost is known, a pass has n_usual nodes: in all if it
// is ragged, and otherwise per tree.
common_tree_choice common_tree_choose_sizes(const std::vector<common_tree_claim> & claims,
                                            const common_tree_costs &              costs,
                                            double                                 t_draft_us,
                                            bool                                   ragged,
                                            int32_t                                n_usual);

// The least of the latest few times, since first passes build graphs and any can be disturbed; 0 until there are enough.
class common_tree_timer {
  public:
    void learn(double t_us) { samples[n++ % samples.size()] = t_us; }

    double cost_us() const;

  private:
    std::array<double, 3> samples = {};

    size_t n = 0;
};

// Pauses one source while rounds would be faster without it, and probes ever more rarely.
class common_tree_gate {
  public:
    // A round in which the source ran, and the best that the other sources would have made of it.
    // Tokens are the expected ones per sequence. The times include the other sources', and not this one's.
    struct sample {
        double n_tokens;
        double t_us;
        double n_tokens_without;
        double t_without;  // in passes without drafted nodes, whose cost may still be a guess
        double n_levels;   // of expand()
    };

    common_tree_timer t_first;  // of observe() and propose()
    common_tree_timer t_level;

    // Of a pass without drafted nodes: what it is expected to cost, and what it has cost, or 0.
    bool should_run(double t_plain_us, double t_plain_measured_us);

    // t_spent_us is all that the source has taken since the last sample
    void learn(const sample & round, double t_spent_us);

    // a round without the source: if the others have begun to yield much less, the next probe comes soon
    void notice(double n_tokens);

    bool is_paused() const { return n_pause > 0; }

    // false far from the next probe, when the source need not even be shown the new tokens
    bool needs_tokens() const { return n_wait < N_WARM; }

    // the text has changed, so the next probe comes as soon as the last is paid for
    void restart();

    // another source has paused, so what this one adds has to be found out again
    void forget() { n_rounds = 0; }

  private:
    static constexpr int32_t N_WARM   = 16;
    static constexpr int32_t N_SOON   = 4;
    static constexpr int64_t N_JUDGED = 3;  // rounds before a verdict

    sample  mean     = {};  // moving averages
    double  n_recent = 0.0;
    int64_t n_rounds = 0;

    double t_probe_us    = 0.0;
    double t_measured_us = 0.0;  // the last t_plain_measured_us

    int32_t n_wait   = 0;  // rounds until the next probe
    int32_t n_pause  = 0;  // length of the current pause
    int32_t n_rested = 0;  // rounds since the source ran
};
