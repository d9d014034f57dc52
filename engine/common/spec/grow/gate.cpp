#include "gate.h"

#include <algorithm>

double common_tree_timer::cost_us() const {
    return *std::min_element(samples.begin(), samples.end());
}

double common_tree_gate::t_saved(const sample & round) const {
    return round.n_tokens / round.n_tokens_without * round.t_without * t_plain - (round.t + t_own);
}

bool common_tree_gate::should_run(double t_plain) {
    this->t_plain = t_plain;

    if (n_rounds < N_JUDGED || t_saved(mean) > 0.0) {
        n_wait = n_pause = 0;
        return true;
    }
    if (credit > 0.0) {
        return true;
    }

    if (n_wait == 0) {
        // at the longest pause, probes cost about 1% of the time
        const double n_longest  = std::clamp(100.0 * t_probe / t_plain, 16.0, 1024.0);
        const double n_shortest = std::max<double>(N_SOON, 16.0 * t_own / t_plain);

        n_pause  = std::min(std::max(n_shortest, 4.0 * n_pause), n_longest);
        n_wait   = n_pause + 1;
        n_recent = mean.n_tokens_without;
    }
    return --n_wait == 0;
}

void common_tree_gate::learn(const sample & round, double t_spent_us, double pace_us) {
    // a probe stands for a whole pause, and weighs more than one round among many
    const double weight = std::max(is_paused() ? 0.5 : 0.06, 2.0 / (++n_rounds + 1));

    for (const auto field :
         { &sample::n_tokens, &sample::t, &sample::n_tokens_without, &sample::t_without, &sample::n_levels }) {
        mean.*field += weight * (round.*field - mean.*field);
    }
    t_own    = (t_first.cost_us() + mean.n_levels * t_level.cost_us()) / pace_us;
    t_probe  = t_spent_us / pace_us;
    n_rested = 0;
    credit   = std::clamp(credit + t_saved(round) / t_plain, 0.0, CREDIT_MAX);
}

void common_tree_gate::notice(double n_tokens) {
    n_rested++;
    n_recent += 0.3 * (n_tokens - n_recent);

    if (n_recent < 0.5 * mean.n_tokens_without) {
        n_wait = std::min(n_wait, N_SOON);
    }
}

void common_tree_gate::restart() {
    // early probes cost about 2% of the time at most, however short the requests
    n_wait = std::min<double>(n_wait, std::max<double>(N_SOON, 50.0 * t_probe - n_rested));
}
