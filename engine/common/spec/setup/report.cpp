#include "report.h"

#include "llama-tree.h"
#include "rehearsal.h"

#include <stdexcept>

std::string common_spec_inexact(const common_params & params, const llama_context * ctx) {
    const common_spec_mode mode = params.speculative.plan->mode;

    if (mode == common_spec_mode::CHAINS) {
        return "chains are verified in ordinary batches";
    }
    if (mode == common_spec_mode::TREES && llama_model_composes_trees(llama_get_model(ctx))) {
        return "a device lacks the ops for trees";
    }
    if (const char * reason = llama_tree_inexact(ctx)) {
        return reason;
    }
    return mode == common_spec_mode::NONE && params.sampling.backend_sampling ? "backend sampling is on" : "";
}

static std::string sizes(const common_spec_plan & plan, const llama_context * ctx) {
    const llama_placement placement = llama_model_placement(llama_get_model(ctx));

    std::string where = "no layer on a GPU";
    if (placement.n_layers_device > 0) {
        where = string_format("%d of %d layers on the GPU", placement.n_layers_device, placement.n_layers);
        where += placement.n_bytes_host > 0 ?
                     string_format(", %zu MiB of weights on the CPU", placement.n_bytes_host >> 20) :
                     "";
    }
    return string_format("context %u, %s, %d slot%s, ubatch %u", llama_n_ctx(ctx), where.c_str(), plan.n_slots,
                         plan.n_slots == 1 ? "" : "s", llama_n_ubatch(ctx));
}

static std::string speculation(const common_spec_plan & plan, int32_t window) {
    const double      mib   = plan.n_bytes / 1024.0 / 1024.0;
    const std::string names = string_join(plan.sources, " + ");

    if (plan.mode == common_spec_mode::TREES) {
        const std::string draft = plan.drafter ? string_format(", draft window %d", window) : "";

        return string_format("trees, budget %s (at most %d nodes), from %s%s, %.0f MiB",
                             common_tree_budget_str(plan.budget).c_str(), plan.budget_max, names.c_str(), draft.c_str(),
                             mib);
    }
    return plan.mode == common_spec_mode::CHAINS ?
               string_format("chains of at most %d tokens, from %s, %.0f MiB", plan.budget_max, names.c_str(), mib) :
               "off";
}

std::vector<std::string> common_spec_report(const common_params & params, const llama_context * ctx) {
    const common_spec_plan & plan    = *params.speculative.plan;
    const std::string        inexact = common_spec_inexact(params, ctx);

    std::vector<std::string> lines = {
        "plan: " + sizes(plan, ctx),
        "speculation: " + speculation(plan, params.speculative.tree.window) +
            (inexact.empty() ? "; exact" : "; not exact to the bit: " + inexact),
    };
    if (!plan.advice.empty()) {
        lines.push_back("for more: " + plan.advice);
    }
    return lines;
}

std::vector<std::string> common_spec_foretell(common_params params) {
    llama_model_params   mparams = common_model_params_to_llama(params);
    llama_context_params cparams = common_context_params_to_llama(params);

    common_fit_apply(params, mparams, cparams);

    const common_spec_quiet quiet(GGML_LOG_LEVEL_ERROR);

    const llama_model_ptr   model = common_spec_rehearse_model(params, mparams);
    const llama_context_ptr ctx(model ? llama_init_from_model(model.get(), cparams) : nullptr);

    if (!ctx) {
        throw std::runtime_error("'" + params.model.path + "' cannot be loaded with these flags");
    }
    return common_spec_report(params, ctx.get());
}
