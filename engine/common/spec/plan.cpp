#include "plan.h"

#include "llama-tree.h"
#include "log.h"
#include "spec/sources/drafter.h"
#include "speculative.h"

int32_t common_spec_plan::n_nodes() const {
    // Under 'auto', the best pass over a few trees is hardly larger than over one.
    const int32_t n_whole = budget == COMMON_TREE_BUDGET_AUTO ? (n_slots + 3) / 4 : n_slots;

    return std::max(n_slots, std::min({ n_whole * (budget_max + 1), n_ubatch, LLAMA_TREE_MAX_NODES }));
}

bool common_spec_is_ngram(common_speculative_type type) {
    return string_starts_with(common_speculative_type_to_str(type), "ngram");
}

void common_spec_apply(const common_spec_plan & plan, common_params & params) {
    common_params_speculative & spec = params.speculative;

    spec.plan        = std::make_shared<const common_spec_plan>(plan);
    spec.types       = plan.types;
    spec.draft.n_max = plan.n_chain;
    spec.draft.n_min = std::min(spec.draft.n_min, plan.n_chain);

    if (plan.draft_path.empty()) {
        spec.draft.mparams = {};
    } else {
        spec.draft.mparams.path = plan.draft_path;
    }

    params.n_parallel = plan.n_slots;
    params.n_ubatch   = plan.n_ubatch;

    const auto limits = common_speculative_get_output_limits(params.n_batch, plan.n_slots, plan.budget_max);

    params.n_outputs_max_per_seq = limits.per_seq;
    params.n_outputs_max = plan.mode == common_spec_mode::TREES ? std::min(limits.total, plan.n_nodes()) : limits.total;

    for (size_t i = 0; i < plan.n_bytes_beside.size(); ++i) {
        params.fit_params_target[i] += plan.n_bytes_beside[i];
    }
}

bool common_spec_prepare_draft(const common_params_speculative & params,
                               const llama_model *               model_dft,
                               llama_context *                   ctx_tgt,
                               llama_context_params &            cparams_dft) {
    if (!params.plan || !params.plan->drafter) {
        return true;
    }

    try {
        params.plan->drafter->check(model_dft, ctx_tgt, params.plan->draft_path);
    } catch (const std::exception & err) {
        LOG_ERR("%s\n", err.what());
        return false;
    }

    if (params.plan->mode == common_spec_mode::TREES) {
        params.plan->drafter->size(cparams_dft, model_dft, { params, ctx_tgt, nullptr });
    }
    return true;
}
