// Upstream's drafters, each of which gives one chain: the n-gram types, and the drafts that have no source of their own.

#include "cache.h"
#include "drafter.h"
#include "speculative.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace {

bool keeps_a_table(common_speculative_type type) {
    return type == COMMON_SPECULATIVE_TYPE_NGRAM_MOD || type == COMMON_SPECULATIVE_TYPE_NGRAM_CACHE;
}

// the settings with only the n-gram types, or only the others
common_params_speculative select(const common_tree_env & env, bool ngram) {
    common_params_speculative params = env.params;

    auto & types = params.types;
    types.erase(
        std::remove_if(types.begin(), types.end(),
                       [&](auto t) { return t == COMMON_SPECULATIVE_TYPE_NONE || common_spec_is_ngram(t) != ngram; }),
        types.end());

    params.synth_len = -1.0;
    params.synth_rates.clear();
    params.draft.ctx_tgt = env.ctx_tgt;
    params.draft.ctx_dft = ngram ? nullptr : env.ctx_dft;

    return params;
}

class source_upstream : public common_tree_source {
  public:
    source_upstream(const char * name, bool is_free, common_params_speculative params, uint32_t n_seq) :
        common_tree_source({ name, common_speculative_n_max(&params), is_free,
                             std::any_of(params.types.begin(), params.types.end(), keeps_a_table) }),
        spec(common_speculative_init(params, n_seq)),
        sequences(n_seq) {
        if (!spec) {
            throw std::invalid_argument("the type of this draft is not known: pass --spec-type");
        }
    }

    void begin(llama_seq_id seq_id) override { sequences.at(seq_id).is_new = true; }

    std::vector<common_tree_lattice> propose(const std::vector<common_tree_anchor> & anchors) override {
        for (const common_tree_anchor & a : anchors) {
            sequence & s = sequences.at(a.seq_id);

            // the n-gram maps abort on a text that has become shorter, as after a context shift
            const size_t n_before = s.history.size();

            s.history.clear();
            std::remove_copy(a.history, a.history + a.n_history, std::back_inserter(s.history), LLAMA_TOKEN_NULL);
            s.is_new |= s.history.size() < n_before;
            s.chain.clear();

            if (std::exchange(s.is_new, false)) {
                common_speculative_begin(spec.get(), a.seq_id, s.history);
            }

            // an n-gram type judges itself by its whole guess, and a model pays for each token
            const int32_t n_max = info.is_free ? -1 : std::min(a.limits.n_nodes, a.limits.n_depth);

            common_speculative_get_draft_params(spec.get(), a.seq_id) = { true,    n_max,      a.pos,
                                                                          a.token, &s.history, &s.chain };
        }

        common_speculative_draft(spec.get());

        std::vector<common_tree_lattice> lattices;
        for (const common_tree_anchor & a : anchors) {
            const llama_tokens & chain = sequences[a.seq_id].chain;

            // There are no probabilities. These fall into three bins of the calibration, which finds the true ones.
            auto & rows = lattices.emplace_back().rows;
            for (size_t d = 0; d < chain.size(); ++d) {
                const int32_t next = d + 1 < chain.size() ? d + 1 : common_tree_lattice::NONE;

                rows.push_back({ { { chain[d], d == 0 ? 0.55f : d == 1 ? 0.8f : 0.9f, next } } });
            }
        }
        return lattices;
    }

    void learn(llama_seq_id seq_id, const llama_tokens & sampled) override {
        const llama_tokens & chain = sequences.at(seq_id).chain;
        if (chain.empty()) {
            return;
        }

        const size_t n_right =
            std::mismatch(chain.begin(), chain.end(), sampled.begin(), sampled.end()).first - chain.begin();

        // a guess that the tree cut short was not wrong
        common_speculative_accept(spec.get(), seq_id, n_right == sampled.size() ? chain.size() : n_right);
    }

  protected:
    const common_speculative_ptr spec;

  private:
    struct sequence {
        bool         is_new = true;
        llama_tokens history;
        llama_tokens chain;
    };

    std::vector<sequence> sequences;
};

// Upstream's drivers read the target's states by their place in its batch. So this serves one sequence, on chains.
class source_chain : public source_upstream, public common_tree_cache {
  public:
    explicit source_chain(const common_tree_env & env) :
        source_upstream("draft", /*is_free =*/false, select(env, false), 1),
        common_tree_cache(env, env.ctx_dft, /*n_sinks =*/INT32_MAX, /*cut_tolerance =*/0.0f),
        seen(env.ctx_tgt) {}

    common_tree_cache * cache() override { return this; }

    void observe(const std::vector<common_tree_run> & runs, common_tree_phase phase) override {
        for (const common_tree_run & run : runs) {
            seen.clear();
            for (size_t i = 0; i < run.rows.size(); ++i) {
                const llama_pos pos = run.pos + i;

                if (run.rows[i] != (int32_t) i) {
                    throw std::runtime_error("it reads only whole batches of tokens");
                }
                seen.add(run.tokens[i], pos, run.seq_id, phase != common_tree_phase::PROMPT || pos + 1 == run.pos_end);
            }

            remove(run.seq_id, run.pos, -1);
            if (!common_speculative_process(spec.get(), seen)) {
                throw std::runtime_error("its pass failed");
            }
        }
    }

  private:
    common_batch seen;
};

// DSpark and LiLiCorr, which pick a chain with a head; Gemma 4's assistants, which have no cache; heads of several blocks
struct drafter_chain : common_tree_drafter {
    drafter_chain() : common_tree_drafter({ "draft", /*.grows_trees =*/false }) {}

    bool takes(const common_tree_header & file, bool lends_head) const override {
        return (file.is_dflash && file.has_head) || file.arch == "gemma4-assistant" ||
               (file.n_mtp > 1 && (!file.has_trunk || lends_head));
    }

    common_speculative_type type(const common_tree_header & file) const override {
        return file.is_dflash ? COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH : COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
    }

    std::string fault(const llama_model *, llama_context *) const override { return {}; }

    void size_context(llama_context_params & cparams, const llama_model *, const common_tree_env & env) const override {
        cparams.n_ctx = llama_n_ctx(env.ctx_tgt);
        if (env.plan().has_type(COMMON_SPECULATIVE_TYPE_DRAFT_MTP)) {
            cparams.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
        }
    }
};

}  // namespace

const common_tree_drafter & common_tree_drafter_chain() {
    static const drafter_chain kind;
    return kind;
}

common_tree_source_ptr common_tree_source_ngram(const common_tree_env & env) {
    if (std::none_of(env.params.types.begin(), env.params.types.end(), common_spec_is_ngram)) {
        return nullptr;
    }
    return std::make_unique<source_upstream>("ngram", /*is_free =*/true, select(env, true), env.n_seq());
}

common_tree_source_ptr common_tree_source_chain(const common_tree_env & env) {
    if (!env.has_draft(common_tree_drafter_chain())) {
        return nullptr;
    }
    if (env.plan().budget != 0 || env.n_seq() != 1) {
        throw std::invalid_argument("this kind of draft gives only chains, on one sequence");
    }
    return std::make_unique<source_chain>(env);
}
