#include "planner.h"

#include "choose.h"
#include "llama-tree.h"
#include "memory-fit.h"
#include "header.h"

#include <cmath>

bool common_spec_is_left_open(const common_params_speculative & spec) {
    return spec.types == std::vector{ COMMON_SPECULATIVE_TYPE_NONE } && !spec.has_dft() && !spec.tree.budget;
}

int32_t common_spec_snapshots(const llama_model * model, int32_t n_chain) {
    return llama_model_is_hybrid(model) && llama_model_composes_trees(model) ? n_chain : 0;
}

// the flags, as if they named the default's sources
static common_params with_default_sources(common_params flags, const common_spec_caller & caller, bool with_head) {
    if (with_head) {
        flags.speculative.types.push_back(COMMON_SPECULATIVE_TYPE_DRAFT_MTP);
        flags.speculative.draft.mparams.path = caller.head_path;
    }
    return flags;
}

static common_spec_plan plan_by_default(const common_params &      flags,
                                        const common_spec_caller & caller,
                                        common_spec_rehearsal &    rehearsal) {
    const common_tree_header target(flags.model.path);

    std::vector<std::string> warnings;
    std::string              advice;

    if (target.lacks_mtp() && caller.head_path.empty()) {
        advice = "this file has no MTP head, so only repeated text is guessed; take a file that has one, as in the "
                 "model's -MTP-GGUF repository, or pass a head's file with -md";
    }

    const bool has_head = caller.ctx ? llama_model_has_mtp(llama_get_model(caller.ctx)) && target.n_mtp == 1 :
                                       target.n_mtp == 1 || !caller.head_path.empty();

    for (const bool with_head : { true, false }) {
        if (with_head ? !has_head : !flags.speculative.tree.lookup && caller.has_chains) {
            continue;
        }

        try {
            const common_params named = with_default_sources(flags, caller, with_head);

            common_spec_plan plan = common_spec_choose(named, caller, rehearsal);
            if (plan.mode == common_spec_mode::NONE) {
                return plan;
            }

            const double n_mib_short = common_spec_fit(plan, named, caller, rehearsal) / 1024.0 / 1024.0;

            if (n_mib_short <= 0.0 || (!with_head && !caller.has_chains)) {
                plan.warnings.insert(plan.warnings.end(), warnings.begin(), warnings.end());
                plan.advice = advice.empty() ? plan.advice : advice;
                return plan;
            }
            warnings.push_back(string_format("%s does not fit in memory (%.0f MiB short), going on without it",
                                             with_head ? "the MTP head" : "lookup", std::ceil(n_mib_short)));
            advice = with_head ? "a lower -c or --fit-target would make room for the MTP head; "
                                 "--spec-type draft-mtp insists on it" :
                                 advice;
        } catch (const std::exception & err) {
            if (!with_head) {
                throw;
            }
            warnings.push_back(std::string("the MTP head cannot run, going on without it: ") + err.what());
        }
    }

    common_spec_plan plan = common_spec_plain(flags);

    plan.warnings = warnings;
    plan.advice   = advice;
    return plan;
}

common_spec_plan common_spec_make_plan(const common_params & flags, const common_spec_caller & caller) {
    common_spec_rehearsal rehearsal(caller.ctx);

    if (caller.is_default) {
        return plan_by_default(flags, caller, rehearsal);
    }

    common_spec_plan plan = common_spec_choose(flags, caller, rehearsal);

    if (plan.mode != common_spec_mode::NONE) {
        if (const int64_t n_short = common_spec_fit(plan, flags, caller, rehearsal); n_short > 0) {
            plan.warnings.push_back(string_format(
                "speculation needs %.0f MiB more than the model leaves free: lower the size of the context",
                std::ceil(n_short / 1024.0 / 1024.0)));
        }
    }
    return plan;
}
