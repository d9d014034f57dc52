#include "synth.h"

#include "log.h"
#include "speculative.h"

#include <algorithm>

namespace {

// from the chances to get so far to those to take each step
std::vector<double> steps_of(const std::vector<double> & rates) {
    std::vector<double> steps;
    for (size_t d = 0; d < rates.size(); ++d) {
        steps.push_back(rates[d] > 0.0 ? rates[d] / (d > 0 ? rates[d - 1] : 1.0) : 0.0);
    }
    return steps;
}

// of the chain that the settings describe; where no depth is named, a list of rates gives it
int32_t chain_depth(const common_tree_env & env, int32_t n_depth) {
    const bool by_rates = !env.params.synth_rates.empty() && env.plan().n_depth_max == INT32_MAX;

    return std::min<int32_t>(n_depth, by_rates ? env.params.synth_rates.size() : env.plan().n_depth_max);
}

std::vector<double> steps_under_auto(const common_tree_env & env, int32_t n_depth) {
    const int32_t n_chain = chain_depth(env, n_depth);

    if (!env.params.synth_rates.empty()) {
        return steps_of(common_speculative_synth_rates_resolve(&env.params, n_chain));
    }

    const int32_t n_usual = std::min(n_chain, env.plan().n_chain);
    const auto    rates =
        common_speculative_synth_rates_resolve(&env.params, env.params.synth_len <= n_usual + 1 ? n_usual : n_chain);

    return std::vector<double>(n_chain, rates.at(0));
}

class source_synth : public common_tree_source {
  public:
    source_synth(common_tree_source_ptr inner, float best) :
        common_tree_source(inner->info),
        inner(std::move(inner)),
        best(best) {}

    std::vector<common_tree_lattice> propose(const std::vector<common_tree_anchor> & anchors) override {
        auto lattices = inner->propose(anchors);
        for (common_tree_lattice & lattice : lattices) {
            sharpen(lattice, 0);
        }
        return lattices;
    }

    void expand(const std::vector<common_tree_frontier> & frontiers) override {
        std::vector<size_t> n_rows;
        for (const common_tree_frontier & f : frontiers) {
            n_rows.push_back(f.lattice->rows.size());
        }

        inner->expand(frontiers);

        for (size_t i = 0; i < frontiers.size(); ++i) {
            sharpen(*frontiers[i].lattice, n_rows[i]);
        }
    }

    void observe(const std::vector<common_tree_run> & runs, common_tree_phase phase) override {
        inner->observe(runs, phase);
    }

    void learn(llama_seq_id seq_id, const llama_tokens & sampled) override { inner->learn(seq_id, sampled); }

    void unlearn() override { inner->unlearn(); }

    void begin(llama_seq_id seq_id) override { inner->begin(seq_id); }

    common_tree_cache * cache() override { return inner->cache(); }

  private:
    // the other candidates only fill the budget
    void sharpen(common_tree_lattice & lattice, size_t first_row) const {
        for (size_t r = first_row; r < lattice.rows.size(); ++r) {
            auto & candidates = lattice.rows[r].candidates;
            for (size_t i = 0; i < candidates.size(); ++i) {
                candidates[i].prob = i == 0 ? best : 1e-4f / i;
            }
        }
    }

    const common_tree_source_ptr inner;
    const float                  best;
};

}  // namespace

common_tree_source_ptr common_tree_source_synth(const common_tree_env & env, common_tree_source_ptr inner) {
    const double best =
        env.plan().budget == COMMON_TREE_BUDGET_AUTO ? steps_under_auto(env, inner->info.n_depth).at(0) : 1.0;

    return std::make_unique<source_synth>(std::move(inner), std::clamp(best, 0.01, 0.98));
}

common_tree_synth_sampler::common_tree_synth_sampler(const common_tree_env & env, int32_t n_depth) :
    vocab(llama_model_get_vocab(llama_get_model(env.ctx_tgt))),
    probs_auto(steps_under_auto(env, n_depth)),
    rngs(env.n_seq()) {
    LOG_WRN("%s", "synthetic speculative acceptance is enabled for benchmarking; generated output is not valid\n");

    common_params_speculative params = env.params;

    probs.resize(chain_depth(env, n_depth) + 1);
    for (size_t n = 1; n < probs.size(); ++n) {
        params.synth_len = std::min(env.params.synth_len, n + 1.0);

        probs[n] =
            params.synth_rates.empty() ? steps_of(common_speculative_synth_rates_resolve(&params, n)) : probs_auto;
    }
}

void common_tree_synth_sampler::seed(llama_seq_id seq_id, uint32_t seed) {
    rngs[seq_id].seed(seed == LLAMA_DEFAULT_SEED ? std::random_device{}() : seed);
}

llama_token common_tree_synth_sampler::steer(const common_tree_walk & w, llama_token sampled) {
    if (w.request.tree || w.path.empty() || sampled == LLAMA_TOKEN_NULL) {
        return sampled;
    }

    const llama_tokens chain = w.lattices[0].best_chain();

    // Under 'auto' a guess may be right without being in the tree, or else it would learn that small trees guess badly.
    size_t n_chain = w.is_auto ? std::min(chain.size(), probs_auto.size()) : 0;
    for (int32_t node = 0; !w.is_auto && n_chain < std::min(chain.size(), probs.size() - 1) &&
                           (node = w.tree.child(node, chain[n_chain])) >= 0;) {
        n_chain++;
    }

    const size_t depth = w.sampled.size();

    if (depth < n_chain &&
        std::bernoulli_distribution(w.is_auto ? probs_auto[depth] : probs[n_chain][depth])(rngs[w.request.seq_id]) &&
        !llama_vocab_is_eog(vocab, chain[depth])) {
        return chain[depth];
    }

    // any token that leaves the tree
    const int32_t n_vocab = llama_vocab_n_tokens(vocab);

    llama_token token = sampled;
    for (int32_t i = 1; i < n_vocab && (w.tree.child(w.path.back(), token) >= 0 ||
                                        (token != sampled && llama_vocab_is_eog(vocab, token)));
         ++i) {
        token = (sampled + i) % n_vocab;
    }
    return token;
}
