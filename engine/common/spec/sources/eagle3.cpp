// EAGLE-3: one decoder layer, fed the next token and an encoding of three of the target's layers.
//
// Upstream's driver puts that pair at the position of the features, and this at the token's. RoPE sees no difference.

#include "drafter.h"
#include "stepwise.h"

#include <algorithm>
#include <stdexcept>

namespace {

class source_eagle3 : public common_tree_stepwise {
  public:
    explicit source_eagle3(const common_tree_env & env) :
        common_tree_stepwise("eagle3",
                             env,
                             env.ctx_dft,
                             { (size_t) llama_model_n_embd(llama_get_model(env.ctx_dft)), /*.as_embd =*/true,
                               /*.all_outputs =*/true, /*.reads_first =*/false }),
        ctx_tgt(env.ctx_tgt),
        taps(common_tree_taps(llama_get_model(ctx))),
        n_embd_tgt(llama_model_n_embd(llama_get_model(ctx_tgt))),
        batch(ctx) {
        set_taps(true);
    }

    ~source_eagle3() override { set_taps(false); }

    // the encoder is a pass of its own, too dear for tokens that a pause would drop
    void observe(const std::vector<common_tree_run> & runs, common_tree_phase phase) override {
        if (phase != common_tree_phase::PAUSE) {
            common_tree_stepwise::observe(runs, phase);
        }
    }

  private:
    // one past the last layer stands for the target's output
    bool is_output(int32_t tap) const { return tap == llama_model_n_layer(llama_get_model(ctx_tgt)); }

    void set_taps(bool on) {
        for (const int32_t tap : taps) {
            if (is_output(tap)) {
                llama_set_embeddings_nextn(ctx_tgt, on, /*masked =*/false);
            } else {
                llama_set_embeddings_layer_inp(ctx_tgt, tap, on);
            }
        }
    }

    std::vector<float> read_states(const common_tree_run & run) override {
        const size_t n_features = taps.size() * n_embd_tgt;

        std::vector<float> features(run.rows.size() * n_features);
        for (size_t t = 0; t < taps.size(); ++t) {
            const float * layer = is_output(taps[t]) ? llama_get_embeddings_nextn(ctx_tgt) :
                                                       llama_get_embeddings_layer_inp(ctx_tgt, taps[t]);
            if (!layer) {
                throw std::runtime_error("the target has given no hidden states");
            }
            for (size_t i = 0; i < run.rows.size(); ++i) {
                std::copy_n(layer + run.rows[i] * n_embd_tgt, n_embd_tgt, &features[i * n_features + t * n_embd_tgt]);
            }
        }

        std::vector<float> states;
        for (size_t first = 0; first < run.rows.size(); first += batch.size()) {
            // the encoder ignores positions, but the batch has to follow the cache
            llama_pos pos = llama_memory_seq_pos_max(llama_get_memory(ctx), run.seq_id) + 1;

            batch.clear();
            for (size_t i = first; i < std::min<size_t>(run.rows.size(), first + llama_n_ubatch(ctx)); ++i, ++pos) {
                batch.add_embd({ &features[i * n_features], 1, n_features }, &pos, run.seq_id, true);
            }
            if (const int32_t status = llama_process(ctx, LLAMA_PROCESS_TYPE_ENCODE, batch.get())) {
                throw std::runtime_error(string_format("its encoder failed with status %d", status));
            }

            const float * encoded = llama_get_embeddings_nextn(ctx);
            states.insert(states.end(), encoded, encoded + batch.size() * llama_model_n_embd(llama_get_model(ctx)));
        }
        return states;
    }

    llama_context * ctx_tgt;

    const std::vector<int32_t> taps;
    const size_t               n_embd_tgt;

    common_batch batch;
};

struct drafter_eagle3 : common_tree_drafter {
    drafter_eagle3() : common_tree_drafter({ "eagle3" }) {}

    bool takes(const common_tree_header & file, bool) const override { return file.arch == "eagle3"; }

    common_speculative_type type(const common_tree_header &) const override {
        return COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3;
    }

    std::string fault(const llama_model * model, llama_context * ctx_tgt) const override {
        const int32_t     n_embd_read = std::atoi(common_tree_meta(model, "eagle3.target_hidden_size", "0").c_str());
        const std::string problem     = width_fault(model, ctx_tgt, n_embd_read);

        return problem.empty() ? taps_fault(model, ctx_tgt, /*may_read_output =*/true) : problem;
    }

    void size_context(llama_context_params & cparams, const llama_model *, const common_tree_env & env) const override {
        size_window(cparams, env, common_tree_stepwise::N_PASS_MAX, common_tree_stepwise::N_PASS_MAX);
    }
};

}  // namespace

const common_tree_drafter & common_tree_drafter_eagle3() {
    static const drafter_eagle3 kind;
    return kind;
}

common_tree_source_ptr common_tree_source_eagle3(const common_tree_env & env) {
    return env.has_draft(common_tree_drafter_eagle3()) ? std::make_unique<source_eagle3>(env) : nullptr;
}
