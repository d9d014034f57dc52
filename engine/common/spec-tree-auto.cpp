#include "spec-tree-auto.h"

#include <algorithm>
#include <cmath>

int32_t common_tree_calibration::bin(float prob) {
    return (prob > 0.03f) + (prob > 0.1f) + (prob > 0.3f) + (prob > 0.6f) + (prob > 0.85f);
}

void common_tree_calibration::apply(common_tree_lattice & lattice) const {
    // Each bin leans on the overall ratio until it has evidence of its own, so a useless draft is found out at once.
    const float overall = (total.hits + 0.5f) / (total.expected + 0.5f);

    std::array<float, std::tuple_size_v<decltype(bins)>> factors;
    for (size_t b = 0; b < bins.size(); ++b) {
        factors[b] = (bins[b].hits + 4.0f * overall) / (bins[b].expected + 4.0f);
    }

    for (auto & row : lattice.rows) {
        float previous = 0.99f;
        float rest     = 1.0f;
        for (auto & c : row.candidates) {
            c.prob   = std::min({ c.prob * factors[bin(c.prob)], previous, rest });
            previous = c.prob;
            rest -= c.prob;
        }
    }
}

void common_tree_calibration::learn(const common_tree_lattice::row & row, llama_token token) {
    constexpr float  keep         = 0.995f;  // remembers about the last 200 tokens
    constexpr size_t n_candidates = 8;

    const auto fade = [](tally & t) {
        t.hits *= keep;
        t.expected *= keep;
    };

    fade(total);
    std::for_each(bins.begin(), bins.end(), fade);

    for (size_t i = 0; i < std::min(n_candidates, row.candidates.size()); ++i) {
        const auto & c = row.candidates[i];
        for (tally * t : { &total, &bins[bin(c.prob)] }) {
            t->hits += c.token == token;
            t->expected += c.prob;
        }
    }
}

const std::vector<int32_t> & common_tree_costs::sizes() {
    static const std::vector<int32_t> list = { 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256 };
    return list;
}

void common_tree_costs::learn(int32_t n_seqs, int32_t n_nodes, double t_us) {
    auto & by_size = entries[n_seqs];

    entry & e = by_size[n_nodes];
    if (e.samples.size() == N_SAMPLES_MAX) {
        e.samples.erase(e.samples.begin());
    }
    e.samples.push_back(t_us);
    e.round = ++round;

    for (auto it = by_size.begin(); it != by_size.end();) {
        it = round - it->second.round > AGE_MAX ? by_size.erase(it) : std::next(it);
    }
}

bool common_tree_costs::is_known(int32_t n_seqs, int32_t n_nodes) const {
    const auto by_size = entries.find(n_seqs);

    return by_size != entries.end() && by_size->second.count(n_nodes) &&
           by_size->second.at(n_nodes).samples.size() >= N_SAMPLES_MIN;
}

int32_t common_tree_costs::largest_known(int32_t n_seqs) const {
    int32_t largest = 0;
    if (const auto by_size = entries.find(n_seqs); by_size != entries.end()) {
        for (const auto & [n, e] : by_size->second) {
            largest = e.samples.size() >= N_SAMPLES_MIN ? n : largest;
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
        const double t = *std::min_element(e.samples.begin(), e.samples.end());
        if (n == n_nodes) {
            own = t;
        }
        if (e.samples.size() < N_SAMPLES_MIN) {
            continue;
        }
        if (n == n_nodes) {
            return t;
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

std::vector<size_t> common_tree_choose_sizes(const std::vector<common_tree_claim> & claims,
                                             const common_tree_costs &              costs,
                                             double                                 t_draft_us,
                                             bool                                   ragged,
                                             int32_t                                n_usual) {
    const int32_t n_seqs = claims.size();

    std::vector<size_t> sizes;  // per tree
    std::vector<size_t> best;

    int32_t n_nodes  = 0;
    double  n_tokens = 0.0;  // a node's probability is the chance that it yields a token
    for (const common_tree_claim & c : claims) {
        sizes.push_back(c.is_auto ? 1 : c.tree->nodes.size());
        for (size_t i = 0; i < sizes.back(); ++i) {
            n_tokens += c.tree->nodes[i].prob;
        }
        n_nodes = ragged ? n_nodes + sizes.back() : std::max<int32_t>(n_nodes, n_seqs * sizes.back());
    }

    const auto take = [&](size_t i) {
        n_tokens += claims[i].tree->nodes[sizes[i]++].prob;
    };
    const auto next_prob = [&](size_t i) {
        return sizes[i] < claims[i].tree->nodes.size() ? claims[i].tree->nodes[sizes[i]].prob : -1.0;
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
        const double t_round_us = t_draft_us + costs.estimate(n_seqs, n_nodes);

        // a size that is only guessed has to promise more, for its trial costs a few slow passes
        const double rate = n_tokens / t_round_us * (costs.is_known(n_seqs, n_nodes) ? 1.0 : 0.97);
        if (n_known == 0 || rate > best_rate) {
            best      = sizes;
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

double common_tree_gate::draft_cost_us() const {
    return *std::min_element(t_drafts.begin(), t_drafts.end());
}

bool common_tree_gate::should_draft(double t_plain_us) {
    const double t_draft_us = draft_cost_us();

    if (n_rounds < (int64_t) t_drafts.size() || t_plain_us < 0.0 || n_tokens * t_plain_us > t_pass_us + t_draft_us) {
        n_wait = n_pause = 0;
        return true;
    }

    if (n_wait == 0) {
        // at the longest pause, a probe costs about 1% of the time
        const double n_longest = std::clamp(100.0 * t_draft_us / t_plain_us, 16.0, 512.0);

        n_pause = std::min<int32_t>(std::max(4, 4 * n_pause), n_longest);
        n_wait  = n_pause + 1;
    }
    return --n_wait == 0;
}

void common_tree_gate::learn(double n_tokens, double t_pass_us, double t_draft_us) {
    t_drafts[n_rounds++ % t_drafts.size()] = t_draft_us;

    // a probe stands for a whole pause, and weighs more than one round among many
    const double weight = std::max(n_pause > 0 ? 0.5 : 0.06, 2.0 / (n_rounds + 1));

    this->n_tokens += weight * (n_tokens - this->n_tokens);
    this->t_pass_us += weight * (t_pass_us - this->t_pass_us);
}

void common_tree_gate::restart() {
    n_wait  = std::min(n_wait, N_WARM);
    n_pause = std::min(n_pause, N_WARM);
}
