// Lookup: where the last tokens repeat earlier text, what followed there is likely to follow again.
// A request's prediction is searched like such text.

#include "source.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

namespace {

constexpr int32_t LENGTH_MIN  = 1;
constexpr int32_t LENGTH_MAX  = 32;
constexpr int32_t LENGTH_SURE = 8;  // such a match says where in the prediction the answer is
constexpr size_t  N_MATCHES   = 8;
constexpr double  PROB_USEFUL = 1e-3;  // a path that is less likely is not followed

// what the caller expects the answer to be
struct prediction {
    llama_tokens tokens;
    int32_t      cursor = 0;  // where the answer last followed it
};

// a place that ends as the text does now: earlier in the text, or in the prediction
struct match {
    int32_t              end;  // the index of its last token
    int32_t              length;
    const llama_tokens * predicted;  // null for the text
};

// The longest. Of equally long ones, the prediction's next after its cursor, then the text's latest.
std::vector<match> find_matches(const common_tree_anchor & a, const prediction & p) {
    std::vector<match> best;

    const auto length_to_beat = [&] {
        return best.size() < N_MATCHES ? LENGTH_MIN - 1 : best.back().length;
    };

    const auto consider = [&](const llama_token * tokens, int32_t end, const llama_tokens * predicted) {
        if (tokens[end] != a.token) {
            return;
        }

        const int32_t length_max = std::min({ end + 1, a.n_history + 1, LENGTH_MAX });

        int32_t length = 1;
        while (length < length_max && tokens[end - length] == a.history[a.n_history - length]) {
            length++;
        }

        // the prediction's start stands for all that came before the answer
        if (predicted && length == end + 1 && p.cursor <= end) {
            length = LENGTH_MAX;
        }

        if (length > length_to_beat()) {
            best.resize(std::min(best.size(), N_MATCHES - 1));
            best.insert(std::find_if(best.begin(), best.end(), [&](const match & m) { return m.length < length; }),
                        { end, length, predicted });
        }
    };

    const int32_t n_predicted = p.tokens.size();

    for (int32_t i = 0; i < n_predicted && length_to_beat() < LENGTH_MAX; ++i) {
        consider(p.tokens.data(), (p.cursor + i) % n_predicted, &p.tokens);
    }

    // a deep context is searched in every round, and few of its tokens are the anchor
    const std::reverse_iterator<const llama_token *> latest(a.history + a.n_history), none(a.history);

    for (auto it = latest; length_to_beat() < LENGTH_MAX && (it = std::find(it, none, a.token)) != none; ++it) {
        consider(a.history, none - it - 1, nullptr);
    }
    return best;
}

llama_token token_after(const common_tree_anchor & a, const match & m, int32_t depth) {
    if (m.predicted) {
        const size_t i = m.end + 1 + depth;

        return i < m.predicted->size() ? (*m.predicted)[i] : LLAMA_TOKEN_NULL;
    }

    // a copy that reaches the anchor goes on with itself, as a repeating pattern does
    const int32_t i = m.end + 1 + depth % (a.n_history - m.end);

    return i < a.n_history ? a.history[i] : a.token;
}

class source_lookup : public common_tree_source {
  public:
    explicit source_lookup(bool is_auto) : common_tree_source({ "lookup", 255, /*.is_free =*/true }), is_auto(is_auto) {
        source_lookup::unlearn();
    }

    void unlearn() override {
        constexpr float by_length[N_LENGTHS] = { 0.1f, 0.2f, 0.3f, 0.5f, 0.75f, 0.875f, 0.95f };
        constexpr float predicted[N_LENGTHS] = { 0.3f, 0.6f, 0.8f, 0.9f, 0.95f, 0.97f, 0.98f };

        for (int32_t i = 0; i < N_LENGTHS; ++i) {
            const float p = by_length[i];

            rates[ALONE][i]  = rate::expecting(p);
            rates[AGREED][i] = rate::expecting(1.0f - 0.6f * (1.0f - p));
            rates[FIRST][i]  = rate::expecting(0.9f * p);
            rates[LATER][i]  = rate::expecting(0.6f * p);

            rates[PREDICTED][i] = rate::expecting(predicted[i]);
        }
    }

    // How well repeats go on depends on the task: what an edit has taught would waste large trees on the prose after it.
    // A fixed budget spends its nodes anyway, and mixes better with steady rates.
    void begin(llama_seq_id /*seq_id*/) override {
        if (!is_auto) {
            return;
        }
        for (auto & by_length : rates) {
            for (rate & r : by_length) {
                r.doubt();
            }
        }
    }

    void predict(llama_seq_id seq_id, const llama_tokens & tokens) override { predictions[seq_id] = { tokens }; }

    std::vector<common_tree_lattice> propose(const std::vector<common_tree_anchor> & anchors) override {
        std::vector<common_tree_lattice> lattices(anchors.size());

        for (size_t i = 0; i < anchors.size(); ++i) {
            prediction & p = predictions[anchors[i].seq_id];

            const std::vector<match> matches = find_matches(anchors[i], p);
            if (!matches.empty() && matches[0].predicted && matches[0].length >= LENGTH_SURE) {
                p.cursor = matches[0].end + 1;
            }

            proposed[anchors[i].seq_id].clear();
            follow(anchors[i], matches, 0, 1.0, lattices[i]);
        }
        return lattices;
    }

    void learn(llama_seq_id seq_id, const llama_tokens & sampled) override {
        constexpr float keep = 0.995f;  // remembers about the last 200 trials

        const auto & rows = proposed[seq_id];

        int32_t row = rows.empty() ? common_tree_lattice::NONE : 0;
        for (size_t d = 0; d < sampled.size() && row >= 0; ++d) {
            for (const trial & t : rows[std::exchange(row, common_tree_lattice::NONE)]) {
                t.of->hits   = keep * t.of->hits + (t.token == sampled[d]);
                t.of->trials = keep * t.of->trials + 1.0f;

                if (t.token == sampled[d]) {
                    row = t.next;
                    break;
                }
            }
        }
    }

  private:
    // How a continuation stands among those of a row: the only match's, that of all matches, that of the longest of
    // several that differ, or another; or that of the longest, if it is in the prediction.
    enum standing { ALONE, AGREED, FIRST, LATER, PREDICTED, N_STANDINGS };

    // 1, 2, 3, 4 to 7, 8 to 15, 16 to 31, longer
    static constexpr int32_t N_LENGTHS = 7;

    static int32_t bin(int32_t n) { return std::min(n, 4) - 1 + (n >= 8) + (n >= 16) + (n >= LENGTH_MAX); }

    // how often such a continuation came true, where those before it in its row did not
    struct rate {
        static constexpr float N_PRIOR = 4.0f;  // the trials that a belief is worth

        float prior;
        float hits;
        float trials;

        static rate expecting(float prob) { return { prob, N_PRIOR * prob, N_PRIOR }; }

        void doubt() { *this = { prior, N_PRIOR * 0.5f * (prior + hits / trials), N_PRIOR }; }
    };

    struct trial {
        llama_token token;
        int32_t     next;
        rate *      of;
    };

    // adds the row for matches that have agreed for `depth` tokens, and those after it
    int32_t follow(const common_tree_anchor & a,
                   std::vector<match>         matches,
                   int32_t                    depth,
                   double                     prob_path,
                   common_tree_lattice &      lattice) {
        if (matches.empty() || depth >= std::min(a.limits.n_nodes, a.limits.n_depth) || prob_path < PROB_USEFUL) {
            return common_tree_lattice::NONE;
        }

        auto & trials = proposed[a.seq_id];

        const int32_t row = lattice.rows.size();
        lattice.rows.emplace_back();
        trials.emplace_back();

        for (float rest = 1.0f; !matches.empty();) {
            const llama_token token = token_after(a, matches[0], depth);

            const auto others = std::stable_partition(
                matches.begin(), matches.end(), [&](const match & m) { return token_after(a, m, depth) == token; });

            std::vector<match> group(matches.begin(), others);
            matches.erase(matches.begin(), others);

            if (token == LLAMA_TOKEN_NULL) {
                continue;  // an image, or the prediction's end
            }

            const standing place = !trials[row].empty() ? LATER :
                                   group[0].predicted   ? PREDICTED :
                                   !matches.empty()     ? FIRST :
                                   group.size() > 1     ? AGREED :
                                                          ALONE;

            rate &        r    = rates[place][bin(group[0].length + depth)];
            const float   prob = rest * r.hits / r.trials;
            const int32_t next = follow(a, std::move(group), depth + 1, prob_path * prob, lattice);

            lattice.rows[row].candidates.push_back({ token, prob, next });
            trials[row].push_back({ token, next, &r });
            rest -= prob;
        }

        auto & candidates = lattice.rows[row].candidates;
        std::stable_sort(candidates.begin(), candidates.end(),
                         [](const auto & x, const auto & y) { return x.prob > y.prob; });
        return row;
    }

    const bool is_auto;

    rate rates[N_STANDINGS][N_LENGTHS];

    std::map<llama_seq_id, prediction> predictions;

    std::map<llama_seq_id, std::vector<std::vector<trial>>> proposed;  // the last lattice's rows, longest match first
};

}  // namespace

common_tree_source_ptr common_tree_source_lookup(const common_tree_env & env) {
    return env.params.tree.lookup ? std::make_unique<source_lookup>(env.plan().budget == COMMON_TREE_BUDGET_AUTO) :
                                    nullptr;
}
