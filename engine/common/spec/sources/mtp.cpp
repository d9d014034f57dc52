// The multi-token prediction head: one more block, fed the next token and the target's last hidden state.

#include "drafter.h"
#include "llama-tree.h"
#include "stepwise.h"

#include <stdexcept>

namespace {

// whether the graph gives its state only for the entries that are outputs
bool needs_all_outputs(const llama_model * model) {
    return !string_starts_with(common_tree_meta(model, "general.architecture", ""), "qwen35");
}

// a base of its own, so that the context outlives the source's other parts
struct owner {
    llama_context_ptr owned;
};

class source_mtp : owner, public common_tree_stepwise {
  public:
    // `own` is null where the draft's context runs the head
    source_mtp(const common_tree_env & env, llama_context_ptr own) :
        owner{ std::move(own) },
        common_tree_stepwise("mtp", env, owned ? owned.get() : env.ctx_dft, head_of(env)),
        ctx_tgt(env.ctx_tgt),
        n_embd(head_of(env).n_state) {
        llama_set_embeddings_nextn(ctx_tgt, true, /*masked =*/false);
    }

    ~source_mtp() override { llama_set_embeddings_nextn(ctx_tgt, false, /*masked =*/false); }

  private:
    static head head_of(const common_tree_env & env) {
        const llama_model * model = llama_get_model(env.ctx_tgt);

        return { (size_t) llama_model_n_embd_out(model), /*.as_embd =*/false, needs_all_outputs(model),
                 /*.reads_first =*/true };
    }

    std::vector<float> read_states(const common_tree_run & run) override {
        const float * all = llama_get_embeddings_nextn(ctx_tgt);
        if (!all) {
            throw std::runtime_error("the target has given no hidden states");
        }

        std::vector<float> states;
        states.reserve(run.rows.size() * n_embd);
        for (const int32_t row : run.rows) {
            states.insert(states.end(), all + row * n_embd, all + (row + 1) * n_embd);
        }
        return states;
    }

    llama_context * ctx_tgt;
    const size_t    n_embd;
};

struct drafter_mtp : common_tree_drafter {
    drafter_mtp() : common_tree_drafter({ "mtp" }) {}

    bool takes(const common_tree_header & file, bool lends_head) const override {
        return file.n_mtp == 1 && (!file.has_trunk || lends_head);
    }

    common_speculative_type type(const common_tree_header &) const override {
        return COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
    }

    std::string fault(const llama_model * model, llama_context * ctx_tgt) const override {
        if (std::string problem = width_fault(model, ctx_tgt, llama_model_n_embd(model)); !problem.empty()) {
            return problem;
        }
        if (!llama_model_has_mtp(model)) {
            return "has no MTP head, or was loaded without it";
        }
        return llama_model_n_layer_nextn(model) == 1 ? "" : "has several MTP blocks, and a tree's source runs one";
    }

    void size_context(llama_context_params &  cparams,
                      const llama_model *     model,
                      const common_tree_env & env) const override {
        constexpr int32_t n_pass = common_tree_stepwise::N_PASS_MAX;

        size_window(cparams, env, n_pass, needs_all_outputs(model) ? n_pass : COMMON_TREE_FRONTIER_MAX);
        cparams.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    }
};

}  // namespace

const common_tree_drafter & common_tree_drafter_mtp() {
    static const drafter_mtp kind;
    return kind;
}

common_tree_source_ptr common_tree_source_mtp(const common_tree_env & env) {
    const common_tree_drafter & kind = common_tree_drafter_mtp();

    if (env.has_draft(kind)) {
        return std::make_unique<source_mtp>(env, nullptr);
    }
    if (!env.plan().adds_head) {
        return nullptr;
    }

    const llama_model * model = llama_get_model(env.ctx_tgt);

    kind.check(model, env.ctx_tgt, "");

    return std::make_unique<source_mtp>(env, kind.context(model, env));
}
