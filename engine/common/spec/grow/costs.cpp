#include "costs.h"

#include <algorithm>
#include <cmath>

static constexpr int64_t LIFETIME_MAX = 4096;

common_tree_costs common_tree_costs::nominal(bool is_wide) {
    common_tree_costs costs(is_wide);

    costs.is_nominal = true;
    return costs;
}

const std::vector<int32_t> & common_tree_costs::sizes() const {
    static const std::vector<int32_t> wide   = { 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256 };
    static const std::vector<int32_t> narrow = { 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256 };

    return is_wide ? wide : narrow;
}

double common_tree_costs::latest::median() const {
    auto sorted = values;

    std::sort(sorted.begin(), sorted.end());
    return sorted[sorted.size() / 2];
}

void common_tree_costs::learn(int32_t n_seqs, int32_t n_nodes, double t_us) {
    if (is_nominal) {
        return;
    }

    auto &  by_size = entries[n_seqs];
    entry & e       = by_size[n_nodes];

    t_us = std::max(t_us, 1.0);

    // the first size to be known sets the pace
    if (!has_pace && (round == 0 || t_us / prior(n_nodes) < pace_us())) {
        const double change = pace_us() * prior(n_nodes) / t_us;

        for (auto & [n, other] : by_size) {
            other.least *= change;
        }
        paces = latest(t_us / prior(n_nodes));
    }

    const double factor = t_us / pace_us();

    if (e.is_known()) {
        paces.add(t_us / e.factor.median());

        // passes of one size in a row say nothing of how it compares
        if (e.round != round) {
            e.factor.add(factor);
        }
    } else {
        e.least = e.n_passes == 0 ? factor : std::min(e.least, factor);

        if (++e.n_passes == N_FIRST) {
            e.factor = latest(e.least);
            has_pace = true;
        }
    }
    e.round = ++round;

    for (auto & [n, other] : by_size) {
        // a smaller pass that looks dearer than this one was most likely disturbed
        const bool is_doubtful = n < n_nodes && e.is_known() && other.factor.median() > 1.05 * e.factor.median();

        if (other.n_passes > 0 && round - other.round > other.lifetime / (is_doubtful ? 16 : 1)) {
            other.n_passes = 0;
            other.lifetime = std::min(4 * other.lifetime, LIFETIME_MAX);
        }
    }
}

const common_tree_costs::entry * common_tree_costs::find(int32_t n_seqs, int32_t n_nodes) const {
    const auto by_size = entries.find(n_seqs);

    return by_size != entries.end() && by_size->second.count(n_nodes) ? &by_size->second.at(n_nodes) : nullptr;
}

double common_tree_costs::guess(int32_t n_seqs, int32_t n_nodes, bool is_hopeful) const {
    struct point {
        double n      = 0.0;
        double factor = 0.0;
    };

    point   first, below, above, last;
    int32_t n_points = 0;

    if (const auto by_size = entries.find(n_seqs); by_size != entries.end()) {
        for (const auto & [n, e] : by_size->second) {
            if (n != n_nodes && e.is_known()) {
                last  = { (double) n, e.factor.median() };
                first = first.n > 0 ? first : last;
                below = n < n_nodes ? last : below;
                above = n > n_nodes && above.n == 0 ? last : above;
                n_points++;
            }
        }
    }

    const auto slope_of = [](const point & a, const point & b) {
        return (b.factor - a.factor) / (b.n - a.n);
    };

    if (last.n == 0) {
        return prior(n_nodes);
    }
    if (below.n > 0 && above.n > 0) {
        return below.factor + slope_of(below, above) * (n_nodes - below.n);
    }

    const double slope =
        first.n < last.n ? std::max(0.0, slope_of(first, last)) : (prior(2) - 1.0) * last.factor / prior(last.n);

    // the more sizes the line rests on, the less it can be wrong
    const double hope = is_hopeful ? 1.0 - 0.8 / std::max(2, n_points) : 1.0;

    // no pass is cheaper by the node than a larger one
    return below.n > 0 ? below.factor + hope * slope * (n_nodes - below.n) :
                         std::max(above.factor - slope * (above.n - n_nodes), above.factor * n_nodes / above.n) *
                             std::pow(hope, 0.25);
}

double common_tree_costs::estimate(int32_t n_seqs, int32_t n_nodes) const {
    const entry * e = find(n_seqs, n_nodes);

    if (e && e->is_known()) {
        return pace_us() * e->factor.median();
    }

    double factor = guess(n_seqs, n_nodes, /*is_hopeful =*/true);
    if (e && e->has_factor()) {
        factor = std::min(factor, e->factor.median());
    }
    if (e && e->n_passes > 0) {
        factor = std::min(factor, e->least);
    }
    return pace_us() * factor;
}

double common_tree_costs::plain_us(int32_t n_seqs) const {
    const entry * e = find(n_seqs, n_seqs);

    return pace_us() * (e && e->has_factor() ? e->factor.median() : guess(n_seqs, n_seqs, /*is_hopeful =*/false));
}

double common_tree_costs::node_share(int32_t n_seqs) const {
    const double t_plain_us = estimate(n_seqs, n_seqs);

    double least = 1.0;
    for (const int32_t n : sizes()) {
        if (n > n_seqs) {
            least = std::min(least, (estimate(n_seqs, n) / t_plain_us - 1.0) / (n - n_seqs));
        }
    }
    return std::max(0.0, least);
}

bool common_tree_costs::is_known(int32_t n_seqs, int32_t n_nodes) const {
    const entry * e = find(n_seqs, n_nodes);

    return is_nominal || (e && e->is_known());
}

bool common_tree_costs::lacks_plain(int32_t n_seqs) const {
    const entry * e = find(n_seqs, n_seqs);

    return has_pace && entries.count(n_seqs) && !(e && e->has_factor());
}

int32_t common_tree_costs::size_max(int32_t n_seqs, int32_t n_unit) const {
    int32_t n_largest = is_nominal ? INT32_MAX : is_wide ? 16 * n_unit : 3 * n_seqs;

    if (const auto by_size = entries.find(n_seqs); by_size != entries.end()) {
        for (const auto & [n, e] : by_size->second) {
            n_largest = e.has_factor() ? std::max(n, n_largest) : n_largest;
        }
    }
    return *std::upper_bound(sizes().begin(), sizes().end() - 1, n_largest / n_unit);
}
