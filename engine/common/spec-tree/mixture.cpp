#include "mixture.h"

#include <algorithm>

static constexpr size_t N_JUDGED = 8;  // of a row's candidates

int32_t common_tree_calibration::bin(float prob) {
    return (prob > 0.03f) + (prob > 0.1f) + (prob > 0.3f) + (prob > 0.6f) + (prob > 0.85f);
}

float common_tree_calibration::rate(float prob) const {
    // Each bin leans on the overall ratio until it has evidence of its own, so a useless source is found out at once.
    const float   overall = (total.hits + trust) / (total.expected + trust);
    const tally & own     = bins[bin(prob)];

    return std::min(0.99f, prob * (own.hits + 4.0f * overall) / (own.expected + 4.0f));
}

void common_tree_calibration::apply(common_tree_lattice::row & row) const {
    float previous = 1.0f;
    float rest     = 1.0f;
    for (auto & c : row.candidates) {
        c.raw    = c.prob;
        c.prob   = std::min({ rate(c.raw), previous, 0.995f * rest });
        previous = c.prob;
        rest -= c.prob;
    }
}

void common_tree_calibration::fade() {
    constexpr float keep = 0.995f;  // remembers about the last 200 tokens

    const auto fade_one = [](tally & t) {
        t.hits *= keep;
        t.expected *= keep;
    };

    fade_one(total);
    std::for_each(bins.begin(), bins.end(), fade_one);
}

void common_tree_calibration::count(float prob, bool hit) {
    for (tally * t : { &total, &bins[bin(prob)] }) {
        t->hits += hit;
        t->expected += prob;
    }
}

void common_tree_calibration::learn(const common_tree_lattice::row & row, llama_token token) {
    fade();
    for (size_t i = 0; i < std::min(N_JUDGED, row.candidates.size()); ++i) {
        count(row.candidates[i].raw, row.candidates[i].token == token);
    }
}

// null if the source has nothing to say there
static const common_tree_lattice::row * row_of(const std::vector<common_tree_lattice> & lattices,
                                               const common_tree_cursors &              rows,
                                               size_t                                   source) {
    const auto * row = rows[source] >= 0 ? &lattices[source].rows[rows[source]] : nullptr;

    return row && !row->candidates.empty() ? row : nullptr;
}

static size_t count_rows(const std::vector<common_tree_lattice> & lattices, const common_tree_cursors & rows) {
    size_t n = 0;
    for (size_t s = 0; s < lattices.size(); ++s) {
        n += row_of(lattices, rows, s) != nullptr;
    }
    return n;
}

std::vector<common_tree_mixture::pooled> common_tree_mixture::pool(const std::vector<common_tree_lattice> & lattices,
                                                                   const common_tree_cursors &              rows) {
    std::vector<pooled> pool;  // of the sources so far
    std::vector<float>  added;

    float    weight  = 0.0f;
    uint32_t present = 0;

    for (size_t s = 0; s < lattices.size(); ++s) {
        const auto * row = row_of(lattices, rows, s);
        if (!row) {
            continue;
        }

        // the probability that each side lists, and the part of it for tokens that both list
        float sum_pool = 0.0f, shared_pool = 0.0f;
        float sum_row = 0.0f, shared_row = 0.0f;

        const size_t n_pool = pool.size();
        for (const pooled & p : pool) {
            sum_pool += p.prob;
        }

        added.assign(n_pool, -1.0f);
        for (const auto & c : row->candidates) {
            const size_t i =
                std::find_if(pool.begin(), pool.begin() + n_pool, [&](const auto & p) { return p.token == c.token; }) -
                pool.begin();
            const uint32_t first = &c == row->candidates.data() ? 1u << s : 0;

            sum_row += c.prob;
            if (i < n_pool) {
                shared_pool += pool[i].prob;
                shared_row += c.prob;
                added[i] = c.prob;
                pool[i].support |= first;
            } else {
                added.push_back(c.prob);
                pool.push_back({ c.token, -1.0f, first });
            }
        }

        const float best  = row->candidates[0].prob;
        const float odds  = best / (1.0f - best) + 1e-6f;
        const float share = odds / (weight + odds);

        const float lent_by_pool = std::max(0.0f, 1.0f - sum_pool) / std::max(1e-6f, 1.0f - shared_row);
        const float lent_by_row  = std::max(0.0f, 1.0f - sum_row) / std::max(1e-6f, 1.0f - shared_pool);

        for (size_t i = 0; i < pool.size(); ++i) {
            const float by_pool = pool[i].prob >= 0.0f ? pool[i].prob : lent_by_pool * added[i];
            const float by_row  = added[i] >= 0.0f ? added[i] : lent_by_row * pool[i].prob;

            pool[i].prob = by_pool + share * (by_row - by_pool);
        }

        weight += odds;
        present |= 1u << s;
    }

    for (pooled & p : pool) {
        p.support |= present << COMMON_TREE_SOURCES_MAX;
    }
    std::stable_sort(pool.begin(), pool.end(), [](const auto & a, const auto & b) { return a.prob > b.prob; });

    return pool;
}

const common_tree_lattice::row * common_tree_mixture::mix(const std::vector<common_tree_lattice> & lattices,
                                                          const common_tree_cursors &              rows,
                                                          common_tree_lattice::row &               scratch) const {
    if (count_rows(lattices, rows) <= 1) {
        for (size_t s = 0; s < lattices.size(); ++s) {
            if (const auto * row = row_of(lattices, rows, s)) {
                return row;
            }
        }
        return nullptr;
    }

    auto & candidates = scratch.candidates;

    float sum = 0.0f;
    for (const pooled & p : pool(lattices, rows)) {
        const auto known = by_support.find(p.support);

        candidates.push_back({ p.token, known == by_support.end() ? p.prob : known->second.rate(p.prob) });
        sum += candidates.back().prob;
    }
    for (auto & c : candidates) {
        c.prob /= std::max(1.0f, sum);
    }
    std::stable_sort(candidates.begin(), candidates.end(),
                     [](const auto & a, const auto & b) { return a.prob > b.prob; });

    return &scratch;
}

void common_tree_mixture::learn(const std::vector<common_tree_lattice> & lattices,
                                const common_tree_cursors &              rows,
                                llama_token                              token) {
    if (count_rows(lattices, rows) > 1) {
        constexpr float trust = 8.0f;  // the parts are calibrated already

        const auto pooled = pool(lattices, rows);

        std::vector<uint32_t> faded;
        for (size_t i = 0; i < std::min(N_JUDGED, pooled.size()); ++i) {
            auto & calibration = by_support.try_emplace(pooled[i].support, trust).first->second;

            if (std::find(faded.begin(), faded.end(), pooled[i].support) == faded.end()) {
                faded.push_back(pooled[i].support);
                calibration.fade();
            }
            calibration.count(pooled[i].prob, pooled[i].token == token);
        }
    }

    for (size_t s = 0; s < lattices.size(); ++s) {
        if (const auto * row = row_of(lattices, rows, s)) {
            own[s].learn(*row, token);
        }
    }
}
