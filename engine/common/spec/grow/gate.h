#pragma once

// Whether a source pays.

#include <array>
#include <cstddef>
#include <cstdint>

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
// Its times are in the paces of common_tree_costs, so that a slow spell changes no verdict.
class common_tree_gate {
  public:
    // A round in which the source ran, and the best that the other sources would have made of it.
    // Tokens are the expected ones per sequence. The times include the other sources', and not this one's.
    struct sample {
        double n_tokens;
        double t;
        double n_tokens_without;
        double t_without;  // in passes without drafted nodes, whose cost may still be a guess
        double n_levels;   // of expand()
    };

    common_tree_timer t_first;  // of observe() and propose()
    common_tree_timer t_level;

    // t_plain is the cost of a pass without drafted nodes
    bool should_run(double t_plain);

    // t_spent_us is all that the source has taken since the last sample
    void learn(const sample & round, double t_spent_us, double pace_us);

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

    // The plain passes that a source may lose before it pauses. One that needs a hit in eight rounds to pay can miss a
    // dozen times by chance, and probes would take hundreds of rounds to clear it.
    static constexpr double CREDIT_MAX = 2.0;

    // against the time that the others would have taken for as many tokens
    double t_saved(const sample & round) const;

    sample  mean     = {};  // moving averages
    double  n_recent = 0.0;
    int64_t n_rounds = 0;

    double t_plain = 1.0;
    double t_own   = 0.0;  // of a usual round
    double t_probe = 0.0;
    double credit  = CREDIT_MAX;

    int32_t n_wait   = 0;  // rounds until the next probe
    int32_t n_pause  = 0;  // length of the current pause
    int32_t n_rested = 0;  // rounds since the source ran
};
