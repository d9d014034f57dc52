#include "synth.h"

#include "log.h"
#include "speculative.h"

#include <algorithm>

namespace {

class source_synth : public common_tree_source {
  public:
    explicit source_synth(common_tree_source_ptr inner) : common_tree_source(inner->info), inner(std::move(inner)) {}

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
    static void sharpen(common_tree_lattice & lattice, size_t first_row) {
        for (size_t r = first_row; r < lattice.rows.size(); ++r) {
            auto & candidates = lattice.rows[r].candidates;
            for (size_t i = 0; i < candidates.size(); ++i) {
                candidates[i].prob = i == 0 ? 0.98f : 1e-4f / i;
            }
        }
    }

    const common_tree_source_ptr inner;
};

}  // namespace

common_tree_source_ptr common_tree_source_synth(common_tree_source_ptr inner) {
    return std::make_unique<source_synth>(std::move(inner));
}

common_tree_synth_sampler::common_tree_synth_sampler(const common_tree_env & env, int32_t n_depth) :
    vocab(llama_model_get_vocab(llama_get_model(env.ctx_tgt))),
    rngs(env.n_seq()) {
    common_params_speculative params = env.params;

    // where no depth is named, a list of rates gives it
    const bool by_rates = !params.synth_rates.empty() && params.tree.n_depth_max == INT32_MAX;

    n_depth = std::min<int32_t>(n_depth, by_rates ? params.synth_rates.size() : params.tree.n_depth_max);

    const std::vector<double> all    = common_speculative_synth_rates_resolve(&params, n_depth);
    const double              length = params.synth_len;

    LOG_WRN("%s", "synthetic speculative acceptance is enabled for benchmarking; generated output is not valid\n");

    probs.resize(n_depth + 1);
    for (int32_t n = 1; n <= n_depth; ++n) {
        params.synth_len = std::min(length, n + 1.0);

        const auto rates = params.synth_rates.empty() ? common_speculative_synth_rates_resolve(&params, n) : all;
        for (int32_t d = 0; d < n; ++d) {
            probs[n].push_back(rates[d] > 0.0 ? rates[d] / (d > 0 ? rates[d - 1] : 1.0) : 0.0);
        }
    }
}

void common_tree_synth_sampler::seed(llama_seq_id seq_id, uint32_t seed) {
    rngs[seq_id].seed(seed == LLAMA_DEFAULT_SEED ? std::random_device{}() : seed);
}

llama_token common_tree_synth_sampler::steer(const common_tree_walk & w, llama_token sampled) {
    if (w.request.tree || w.path.empty() || sampled == LLAMA_TOKEN_NULL) {
        return sampled;
    }

    // as much of the best chain as the tree holds
    const llama_tokens chain = w.lattices[0].best_chain();

    size_t n_chain = 0;
    for (int32_t node = 0;
         n_chain < std::min(chain.size(), probs.size() - 1) && (node = w.tree.child(node, chain[n_chain])) >= 0;) {
        n_chain++;
    }

    const size_t depth = w.sampled.size();

    if (depth < n_chain && std::bernoulli_distribution(probs[n_chain][depth])(rngs[w.request.seq_id]) &&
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
