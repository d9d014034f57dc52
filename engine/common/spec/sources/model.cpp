// A small language model with the target's vocabulary.

#include "drafter.h"
#include "speculative.h"
#include "stepwise.h"

namespace {

struct source_model : common_tree_stepwise {
    explicit source_model(const common_tree_env & env) : common_tree_stepwise("draft", env, env.ctx_dft, {}) {}
};

struct drafter_model : common_tree_drafter {
    drafter_model() : common_tree_drafter({ "draft", /*.grows_trees =*/true, /*.needs_target =*/false }) {}

    bool takes(const common_tree_header &, bool) const override { return true; }

    common_speculative_type type(const common_tree_header &) const override {
        return COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE;
    }

    int32_t n_nodes() const override { return common_tree_stepwise::N_PASS_MAX; }

    std::string fault(const llama_model * model, llama_context * ctx_tgt) const override {
        const llama_model * target = llama_get_model(ctx_tgt);

        if (!llama_model_has_decoder(model) || llama_model_has_encoder(model)) {
            return "is not a causal language model";
        }
        if (!common_speculative_are_compatible(target, model)) {
            return string_format("has another vocabulary than the target (%d tokens and %d): take one of its family",
                                 llama_vocab_n_tokens(llama_model_get_vocab(model)),
                                 llama_vocab_n_tokens(llama_model_get_vocab(target)));
        }
        return {};
    }

    void size_context(llama_context_params & cparams, const llama_model *, const common_tree_env & env) const override {
        size_window(cparams, env, common_tree_stepwise::N_PASS_MAX, COMMON_TREE_FRONTIER_MAX);
    }
};

}  // namespace

const common_tree_drafter & common_tree_drafter_model() {
    static const drafter_model kind;
    return kind;
}

common_tree_source_ptr common_tree_source_model(const common_tree_env & env) {
    return env.has_draft(common_tree_drafter_model()) ? std::make_unique<source_model>(env) : nullptr;
}
