#include "policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

const std::vector<int32_t> & common_tree_costs::sizes() {
    static const std::vector<int32_t> list = { 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256 };
    return list;
}

// The mean, since a pass of experts costs what its routing makes it. Samples far above the least had a graph to build, or
// had to wait.
double common_tree_costs::entry::cost_us() const {
    const double limit = 1.3 * *std::min_element(samples.begin(), samples.end());

    double sum = 0.0;
    double n   = 0.0;
    for (const double t : samples) {
        sum += t <= limit ? t : 0.0;
        n += t <= limit;
    }
    return hope * sum / n;
}

void common_tree_costs::learn(int32_t n_seqs, int32_t n_nodes, double t_us) {
    auto & by_size = entries[n_seqs];

    entry & e = by_size[n_nodes];

    const double hope        = std::exchange(e.hope, 1.0) * std::exchange(e.retry, 1.0);
    const double t_before_us = e.is_known() ? e.cost_us() : 0.0;

    // as far as this pass bears the hope out, the earlier ones were too slow
    for (double & t : e.samples) {
        t *= t_before_us > 0.0 ? std::clamp(t_us / t_before_us, hope, 1.0) : 1.0;
    }
    if (e.samples.size() == N_SAMPLES_MAX) {
        e.samples.erase(e.samples.begin());
    }
    e.samples.push_back(t_us);
    e.round = ++round;

    const double change = t_before_us > 0.0 ? e.cost_us() / t_before_us : 1.0;

    e.rise     = std::max(1.0, e.rise * change);
    e.patience = e.rise < 1.05 ? PATIENCE_MIN : e.patience;

    for (auto it = by_size.begin(); it != by_size.end();) {
        entry &       other = it->second;
        const int64_t age   = round - other.round;

        if (age > 0) {
            other.hope = std::min(1.0, other.hope * change);
        }
        if (age >= other.patience) {
            other.hope = std::min(other.hope, 1.0 / other.rise);
            other.patience *= 3;
        }
        if (round == 2 * N_COLD && other.round <= N_COLD) {
            other.retry = 0.125;
        }
        it = age > AGE_MAX ? by_size.erase(it) : std::next(it);
    }
}

void common_tree_costs::assume(const common_tree_nominal_costs & nominal) {
    round = 2 * N_COLD;

    for (const int32_t n_nodes : sizes()) {
        entries[1][n_nodes].round = round;
        entries[1][n_nodes].samples.assign(N_SAMPLES_MIN, nominal.t_pass_us(n_nodes));
    }
}

bool common_tree_costs::is_known(int32_t n_seqs, int32_t n_nodes) const {
    const auto by_size = entries.find(n_seqs);

    return by_size != entries.end() && by_size->second.count(n_nodes) && by_size->second.at(n_nodes).is_known();
}

double common_tree_costs::measured(int32_t n_seqs, int32_t n_nodes) const {
    if (!is_known(n_seqs, n_nodes)) {
        return 0.0;
    }

    const entry & e = entries.at(n_seqs).at(n_nodes);

    return e.cost_us() / e.hope;
}

int32_t common_tree_costs::largest_known(int32_t n_seqs) const {
    int32_t largest = 0;
    if (const auto by_size = entries.find(n_seqs); by_size != entries.end()) {
        for (const auto & [n, e] : by_size->second) {
            largest = e.is_known() ? n : largest;
        }
    }
    return largest;
}

double common_tree_costs::estimate(int32_t n_seqs, int32_t n_nodes) const {
    const auto by_size = entries.find(n_seqs);
    if (by_size == entries.end()) {
        return -1.0;
    }

    double own   = INFINITY;
    double below = -1.0;
    double above = -1.0;

    for (const auto & [n, e] : by_size->second) {
        const double t = e.cost_us();
        if (n == n_nodes) {
            own = t;
        }
        if (!e.is_known()) {
            continue;
        }
        if (n == n_nodes) {
            return t * e.retry;
        }
        if (n < n_nodes) {
            below = t;
        } else if (above < 0.0) {
            above = t * std::sqrt((double) n_nodes / n);
        }
    }

    const double guess = std::max(below, above);

    return guess < 0.0 ? -1.0 : std::min(guess, own);
}

common_tree_choice common_tree_choose_sizes(const std::vector<common_tree_claim> & claims,
                                            const common_tree_costs &              costs,
                                            double                                 t_draft_us,
                                            bool                                   ragged,
                                            int32_t                                n_usual) {
    const int32_t n_seqs = claims.size();

    std::vector<size_t> sizes;  // per tree
    common_tree_choice  best;

    int32_t n_nodes  = 0;
    double  n_tokens = 0.0;
    for (const common_tree_claim & c : claims) {
        sizes.push_back(c.is_auto ? 1 : c.probs.size());
        for (size_t i = 0; i < sizes.back(); ++i) {
            n_tokens += c.probs[i];
        }
        n_nodes = ragged ? n_nodes + sizes.back() : std::max<int32_t>(n_nodes, n_seqs * sizes.back());
    }

    const auto take = [&](size_t i) {
        n_tokens += claims[i].probs[sizes[i]++];
    };
    const auto next_prob = [&](size_t i) {
        return sizes[i] < claims[i].probs.size() ? claims[i].probs[sizes[i]] : -1.0;
    };

    // Where trees can differ in size, each node goes to the sequence that gains the most from it.
    const auto add_nodes = [&]() {
        size_t pick = 0;
        for (size_t i = 1; i < claims.size(); ++i) {
            pick = next_prob(i) > next_prob(pick) ? i : pick;
        }
        if (next_prob(pick) < 0.0) {
            return false;
        }

        const size_t n_before = n_nodes / n_seqs;
        for (size_t i = 0; i < claims.size(); ++i) {
            while (next_prob(i) >= 0.0 && !ragged && sizes[i] <= n_before) {
                take(i);
            }
        }
        if (ragged) {
            take(pick);
        }
        n_nodes = ragged ? n_nodes + 1 : n_seqs * *std::max_element(sizes.begin(), sizes.end());
        return true;
    };

    const int32_t n_unit  = ragged ? 1 : n_seqs;
    const int32_t n_known = costs.largest_known(n_seqs);

    // Trees that end short of their budget, as a branch does at the end of a request, have ever new sizes. Each costs a graph.
    const bool all_full =
        std::all_of(claims.begin(), claims.end(), [](const auto & c) { return c.is_full || !c.is_auto; });

    double best_rate = 0.0;

    const auto consider = [&]() {
        const double t_pass_us = costs.estimate(n_seqs, n_nodes);

        // a size that is only guessed has to promise more, for its trial costs a few slow passes
        const double rate = n_tokens / (t_draft_us + t_pass_us) * (costs.is_known(n_seqs, n_nodes) ? 1.0 : 0.97);
        if (n_known == 0 || rate > best_rate) {
            best      = { sizes, n_tokens, t_pass_us };
            best_rate = rate;
        }
    };

    // up to the first size beyond the measured ones
    consider();
    for (const int32_t size : common_tree_costs::sizes()) {
        if (n_known > 0 ? n_nodes > n_known : n_nodes >= n_usual * n_unit) {
            break;
        }

        const int32_t n_before = n_nodes;
        while (n_nodes < size * n_unit && add_nodes()) {
        }
        if (n_nodes > n_before && (n_nodes >= size * n_unit || all_full)) {
            consider();
        }
    }

    return best;
}

double common_tree_timer::cost_us() const {
    return *std::min_element(samples.begin(), samples.end());
}

bool common_tree_gate::should_run(double t_plain_us, double t_plain_measured_us) {
    // What slows the passes during a pause, a busy machine or a longer context, would slow the source's rounds too.
    // A hope that comes to nothing would not.
    if (is_paused() && t_plain_measured_us > 0.0 && t_measured_us > 0.0) {
        mean.t_us *= t_plain_measured_us / t_measured_us;
    }
    t_measured_us = t_plain_measured_us;

    const double t_own_us = t_first.cost_us() + mean.n_levels * t_level.cost_us();

    if (n_rounds < N_JUDGED || t_plain_us < 0.0 ||
        mean.n_tokens * mean.t_without * t_plain_us > mean.n_tokens_without * (mean.t_us + t_own_us)) {
        n_wait = n_pause = 0;
        return true;
    }

    if (n_wait == 0) {
        // at the longest pause, probes cost about 1% of the time
        const double n_longest  = std::clamp(100.0 * t_probe_us / t_plain_us, 16.0, 1024.0);
        const double n_shortest = std::max<double>(N_SOON, 16.0 * t_own_us / t_plain_us);

        n_pause  = std::min(std::max(n_shortest, 4.0 * n_pause), n_longest);
        n_wait   = n_pause + 1;
        n_recent = mean.n_tokens_without;
    }
    return --n_wait == 0;
}

void common_tree_gate::learn(const sample & round, double t_spent_us) {
    // a probe stands for a whole pause, and weighs more than one round among many
    const double weight = std::max(is_paused() ? 0.5 : 0.06, 2.0 / (++n_rounds + 1));

    for (const auto field :
         { &sample::n_tokens, &sample::t_us, &sample::n_tokens_without, &sample::t_without, &sample::n_levels }) {
        mean.*field += weight * (round.*field - mean.*field);
    }
    t_probe_us = t_spent_us;
    n_rested   = 0;
}

void common_tree_gate::notice(double n_tokens) {
    n_rested++;
    n_recent += 0.3 * (n_tokens - n_recent);

    if (n_recent < 0.5 * mean.n_tokens_without) {
        n_wait = std::min(n_wait, N_SOON);
    }
}

void common_tree_gate::restart() {
    // early probes cost about 3% of the time at most, however short the requests
    const double n_paid = t_measured_us > 0.0 ? 30.0 * t_probe_us / t_measured_us : 0.0;

    n_wait = std::min<double>(n_wait, std::max<double>(N_SOON, n_paid - n_rested));
}
