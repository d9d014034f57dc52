// Lookup: where the last tokens repeat earlier text, what followed there is likely to follow again.
//
// Each repeat votes for its follower. Long ones take most of the probability, and leave the rest to shorter ones, down
// to the text's commonest tokens. A logistic model, which learns from every sampled token, corrects the result.

#include "source.h"

#include "corpus.h"
#include "corrector.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <queue>
#include <utility>

namespace {

using namespace common_lookup;

using match = common_lookup_index::match;

constexpr int32_t LENGTH_SURE  = 8;   // such a match says which place is being copied
constexpr int32_t LENGTH_SHOWN = 3;   // and such a one may show in which form
constexpr int32_t N_NEAR       = 64;  // tokens after that place in which a copy may go on
constexpr int32_t N_LOST       = 96;  // tokens of an edit, after which the place says nothing
constexpr size_t  N_CANDIDATES = 24;
constexpr double  PROB_USEFUL  = 4e-3;  // a path that is less likely is not followed

// The votes that a level leaves to those below it. One repeat alone so has a chance of 1 / (1 + this).
constexpr float ESCAPES[N_LEVELS] = { 0.0f, 3.0f, 2.0f, 1.5f, 1.0f, 0.5f, 0.25f, 0.12f, 0.06f };

struct ballot {
    llama_token token;
    int32_t     level;
    backing     backed;
    float       weight;
};

// a path from the root
struct context {
    common_lookup_tail  tail;
    common_lookup_place place;

    int32_t depth = 0;
};

class source_lookup : public common_tree_source {
  public:
    source_lookup(const llama_vocab * vocab, bool doubts) :
        common_tree_source({ "lookup", 255, /*.is_free =*/true }),
        vocab(vocab),
        doubts(doubts) {}

    void unlearn() override { rates.scale(0.0f); }

    // How well repeats go on depends on the task: what an edit has taught would waste large trees on the prose after it.
    // A fixed budget spends its nodes anyway, and mixes better with steady rates.
    void begin(llama_seq_id seq_id) override {
        rates.scale(doubts ? 0.5f : 1.0f);
        corpora[seq_id].begin();
    }

    void predict(llama_seq_id seq_id, const llama_tokens & tokens) override { corpora[seq_id].predict(tokens); }

    std::vector<common_tree_lattice> propose(const std::vector<common_tree_anchor> & anchors) override {
        std::vector<common_tree_lattice> lattices;

        for (const common_tree_anchor & a : anchors) {
            common_lookup_corpus & corpus = corpora[a.seq_id];

            corpus.follow(a, vocab);
            if (const match * longest = search(corpus, corpus.tail, corpus.place);
                longest && longest->length >= LENGTH_SHOWN) {
                corpus.reshape(*longest, vocab);
            }
            lattices.push_back(grow(corpus, a.limits, proposed[a.seq_id]));
        }
        return lattices;
    }

    void learn(llama_seq_id seq_id, const llama_tokens & sampled) override {
        const auto & rows = proposed[seq_id];

        int32_t row = rows.empty() ? common_tree_lattice::NONE : 0;
        for (size_t d = 0; d < sampled.size() && row >= 0; ++d) {
            for (const corrector::trial & t : rows[std::exchange(row, common_tree_lattice::NONE)]) {
                rates.learn(t, t.token == sampled[d]);

                if (t.token == sampled[d]) {
                    row = t.next;
                    break;
                }
            }
        }
    }

  private:
    using trials = std::vector<std::vector<corrector::trial>>;  // by row

    // Fills `matches` and returns the longest, or null. Moves the place there if that is sure.
    const match * search(const common_lookup_corpus & corpus,
                         const common_lookup_tail &   tail,
                         common_lookup_place &        place) {
        matches.clear();

        // first, so that they win among equals
        if (place.in && place.n_missed < N_LOST) {
            const int32_t n_span = place.n_missed == 0 ? 1 : N_NEAR;

            for (int32_t next = place.next; next < place.next + n_span && place.in->has(next); ++next) {
                if (const int32_t n = place.in->length(next, tail); n > 0 || next == place.next + place.n_missed) {
                    matches.push_back({ place.in, next, n, (int32_t) matches.size() });
                }
            }
        }
        n_near = matches.size();

        // in the middle of a copy, short repeats get next to no probability
        const bool is_hasty = place.n_missed == 0 && n_near > 0 && matches[0].length >= 3 * LENGTH_SURE;

        for (const common_lookup_index * index : { &corpus.prediction, &corpus.forms, &corpus.text }) {
            index->find(tail, is_hasty, matches);
        }

        const auto longest =
            std::max_element(matches.begin(), matches.end(), [](auto & a, auto & b) { return a.length < b.length; });
        if (longest == matches.end()) {
            return nullptr;
        }
        if (longest->length >= LENGTH_SURE) {
            place = { longest->in, longest->next };
        }
        return &*longest;
    }

    // Best first. Only the first may be less likely than prob_least.
    const std::vector<candidate> & vote(const common_lookup_corpus & corpus, context & at, float prob_least) {
        const common_lookup_place place = at.place;

        search(corpus, at.tail, at.place);

        ballots.clear();
        all.clear();

        std::array<float, N_LEVELS> totals = {};

        for (size_t i = 0; i < matches.size(); ++i) {
            const match & m = matches[i];

            const bool is_in_step   = i < n_near && m.next == place.next + place.n_missed;
            const bool is_predicted = m.in == &corpus.prediction;

            // A match near the place is worth a longer one elsewhere. A prediction's start stands for all before the answer.
            int32_t length = m.length;
            if (is_predicted && is_in_step && place.n_missed == 0) {
                length = common_lookup_tail::LENGTH_MAX;
            } else if (i < n_near && place.n_missed > 0) {
                length += is_in_step && place.n_missed <= 2 ? 2 : length > 0;
            }
            length *= is_predicted ? 4 : 1;

            if (length > 0) {
                ballots.push_back({ m.follower(), level_of(length),
                                    is_predicted ? PREDICTED :
                                    is_in_step   ? IN_STEP :
                                    i < n_near   ? NEAR :
                                                   NOTHING,
                                    1.0f / (1.0f + 0.2f * m.rank) });
                totals[ballots.back().level] += ballots.back().weight;
            }
        }

        // from here on, what one vote of each level is worth
        float rest = 1.0f;
        for (int32_t level = N_LEVELS - 1; level > 0; --level) {
            const float escape = ESCAPES[level] + 0.1f * totals[level];

            totals[level] = rest / (totals[level] + escape);
            rest          = totals[level] * escape;
        }
        totals[0] = rest;

        for (const auto & [token, share] : corpus.common) {
            ballots.push_back({ token, 0, NOTHING, share });
        }

        // an open table, which is never full
        std::array<int16_t, 1024> slots = {};

        for (const ballot & b : ballots) {
            size_t i = b.token % slots.size();
            while (slots[i] > 0 && all[slots[i] - 1].token != b.token) {
                i = (i + 1) % slots.size();
            }
            if (slots[i] == 0) {
                all.push_back({ b.token });
                slots[i] = all.size();
            }

            candidate & c = all[slots[i] - 1];

            c.prob += b.weight * totals[b.level];
            c.n_votes = b.level > c.level ? 1 : c.n_votes + (b.level == c.level);
            c.level   = std::max(c.level, b.level);
            c.backed  = std::max(c.backed, b.backed);
        }

        const auto is_better = [](const candidate & a, const candidate & b) {
            return a.prob != b.prob ? a.prob > b.prob : a.token < b.token;
        };

        if (!all.empty()) {
            std::iter_swap(all.begin(), std::min_element(all.begin(), all.end(), is_better));
            all.erase(std::remove_if(all.begin() + 1, all.end(), [&](auto & c) { return c.prob < prob_least; }),
                      all.end());
            std::sort(all.begin() + 1, all.end(), is_better);
        }
        all.resize(std::min(all.size(), N_CANDIDATES));
        return all;
    }

    // Adds rows after the likeliest paths, until no other could enter the tree.
    common_tree_lattice grow(const common_lookup_corpus & corpus, const common_tree_limits & limits, trials & tried) {
        struct bud {
            double  prob;
            int32_t row;
            int32_t rank;

            bool operator<(const bud & other) const { return prob < other.prob; }
        };

        common_tree_lattice      lattice;
        std::vector<context>     contexts;
        std::priority_queue<bud> buds;

        const auto add_row = [&](context at, double prob_path) {
            auto & own        = tried.emplace_back();
            auto & candidates = lattice.rows.emplace_back().candidates;

            float rest_voted = 1.0f;
            float rest       = 1.0f;

            const auto & voted = vote(corpus, at, PROB_USEFUL / 4 / prob_path);

            own.reserve(voted.size());
            candidates.reserve(voted.size());
            for (const candidate & c : voted) {
                if ((int32_t) own.size() > limits.n_nodes) {
                    break;
                }
                own.push_back(corrector::trial_of(c, own.size(), rest_voted, at.tail, at.place.n_missed));
                candidates.push_back({ c.token, rest * rates.chance(own.back()) });

                rest_voted = std::max(rest_voted - c.prob, 1e-4f);
                rest -= candidates.back().prob;

                if (const double prob = prob_path * candidates.back().prob;
                    prob >= std::max(PROB_USEFUL, limits.prob_least) &&
                    at.depth + 1 < std::min(limits.n_nodes, limits.n_depth)) {
                    buds.push({ prob, (int32_t) contexts.size(), (int32_t) own.size() - 1 });
                }
            }
            contexts.push_back(at);
        };

        tried.clear();
        add_row({ corpus.tail, corpus.place }, 1.0);

        // a chain takes only first candidates
        while (!buds.empty() && (int32_t) contexts.size() < limits.n_nodes) {
            const bud best = buds.top();
            buds.pop();
            if (best.rank >= limits.n_width) {
                continue;
            }

            context at = contexts[best.row];

            at.tail.push(tried[best.row][best.rank].token);
            at.place.advance(at.tail.tokens[0]);
            at.depth++;

            tried[best.row][best.rank].next = lattice.rows[best.row].candidates[best.rank].next = contexts.size();
            add_row(at, best.prob);
        }

        for (auto & row : lattice.rows) {
            std::sort(row.candidates.begin(), row.candidates.end(), [](auto & a, auto & b) { return a.prob > b.prob; });
        }
        return lattice;
    }

    const llama_vocab * vocab;
    const bool          doubts;

    corrector rates;

    std::map<llama_seq_id, common_lookup_corpus> corpora;
    std::map<llama_seq_id, trials>               proposed;  // of the last lattice

    std::vector<match> matches;     // of the last search
    size_t             n_near = 0;  // the first of them, which lie after the place

    // of the last vote
    std::vector<ballot>    ballots;
    std::vector<candidate> all;
};

}  // namespace

common_tree_source_ptr common_tree_lookup(const llama_vocab * vocab, bool doubts) {
    return std::make_unique<source_lookup>(vocab, doubts);
}

common_tree_source_ptr common_tree_source_lookup(const common_tree_env & env) {
    return env.params.tree.lookup ? common_tree_lookup(llama_model_get_vocab(llama_get_model(env.ctx_tgt)),
                                                       env.plan().budget == COMMON_TREE_BUDGET_AUTO) :
                                    nullptr;
}
