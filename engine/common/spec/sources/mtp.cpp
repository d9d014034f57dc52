// The multi-token prediction head: one more block, fed the next token and the target's last hidden state.

#include "spec/setup/draft.h"
#include "stepwise.h"

#include <stdexcept>

namespace {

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

        return { (size_t) llama_model_n_embd_out(model), /*.as_embd =*/false,
                 common_tree_needs_all_outputs(model, common_tree_draft_kind::MTP), /*.reads_first =*/true };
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

}  // namespace

common_tree_source_ptr common_tree_source_mtp(const common_tree_env & env) {
    if (env.has_draft(common_tree_draft_kind::MTP)) {
        return std::make_unique<source_mtp>(env, nullptr);
    }
    if (!env.has_type(COMMON_SPECULATIVE_TYPE_DRAFT_MTP) || env.has_draft(common_tree_draft_kind::CHAIN)) {
        return nullptr;
    }

    // the target's own head, beside another draft or none
    auto * model = const_cast<llama_model *>(llama_get_model(env.ctx_tgt));

    common_tree_check_draft(model, common_tree_draft_kind::MTP, env.ctx_tgt, "");

    return std::make_unique<source_mtp>(env, common_tree_draft_context(model, common_tree_draft_kind::MTP, env));
}
