#include "rehearsal.h"

#include "../src/llama-ext.h"
#include "llama-tree.h"
#include "spec/sources/drafter.h"
#include "speculative.h"

common_spec_quiet::common_spec_quiet(ggml_log_level shown) : shown(shown) {
    llama_log_get(&callback, &user_data);
    llama_log_set(
        [](ggml_log_level level, const char * text, void * data) {
            if (const auto & self = *(const common_spec_quiet *) data;
                level == self.shown && level != GGML_LOG_LEVEL_NONE) {
                self.callback(level, text, self.user_data);
            }
        },
        this);
}

llama_model_ptr common_spec_rehearse_model(const common_params & params, llama_model_params mparams) {
    mparams.no_alloc          = true;
    mparams.load_mode         = LLAMA_LOAD_MODE_NONE;
    mparams.progress_callback = nullptr;

    return llama_model_ptr(common_model_load(params.model.get_paths(), mparams));
}

static common_params planned(const common_spec_plan & plan, common_params params) {
    common_spec_apply(plan, params);

    // which takes about as much, and can be measured
    if (params.split_mode == LLAMA_SPLIT_MODE_TENSOR) {
        params.split_mode = LLAMA_SPLIT_MODE_LAYER;
    }
    return params;
}

static llama_context_ptr context_of(const llama_model * model, const common_params & params, uint32_t n_ctx) {
    llama_context_params cparams = common_context_params_to_llama(params);

    cparams.n_ctx = n_ctx;

    return llama_context_ptr(model ? llama_init_from_model(const_cast<llama_model *>(model), cparams) : nullptr);
}

const llama_model * common_spec_rehearsal::target(const common_spec_plan & plan, const common_params & flags) {
    if (loaded) {
        return llama_get_model(loaded);
    }

    const common_spec_quiet quiet;

    common_params            params  = planned(plan, flags);
    const llama_model_params mparams = common_model_params_to_llama(params);

    const auto [entry, is_new] = targets.try_emplace(mparams.load_mtp);
    if (is_new) {
        entry->second = common_spec_rehearse_model(params, mparams);
    }
    return entry->second.get();
}

common_spec_target common_spec_rehearsal::examine(const common_spec_plan & plan, const common_params & flags) {
    const common_spec_quiet quiet;

    common_spec_target facts = { target(plan, flags), {}, false };

    const llama_context_ptr own = loaded ? nullptr : context_of(facts.model, planned(plan, flags), 256 * plan.n_slots);
    const llama_context *   ctx = loaded ? loaded : own.get();

    if (!ctx) {
        return facts;
    }

    const char * refusal = llama_tree_refusal(ctx);

    if (!refusal && !loaded && flags.split_mode == LLAMA_SPLIT_MODE_TENSOR) {
        common_params params = flags;

        const llama_model_ptr split = common_spec_rehearse_model(params, common_model_params_to_llama(params));

        refusal = split ? llama_model_tree_refusal(split.get()) : nullptr;
    }

    facts.refusal     = refusal ? refusal : "";
    facts.writes_text = !llama_model_classifier_free_guidance(facts.model) &&
                        common_get_decision_type(facts.model) == COMMON_DECISION_TYPE_NONE;
    return facts;
}

// the index of a buffer type's device among the target's; anything else counts as the host
static size_t index_of(const llama_model * target, ggml_backend_buffer_type_t buft) {
    int32_t i = 0;
    while (
        i < llama_model_n_devices(target) &&
        (ggml_backend_buft_is_host(buft) || ggml_backend_buft_get_device(buft) != llama_model_get_device(target, i))) {
        i++;
    }
    return i;
}

// the context that upstream's drivers would run the draft in
static llama_context_ptr chain_context(const llama_model *   model,
                                       const common_params & params,
                                       llama_context *       ctx_tgt) {
    llama_context_params cparams = common_context_params_to_llama(common_base_params_to_speculative(params));

    cparams.n_ctx     = llama_n_ctx(ctx_tgt);
    cparams.n_rs_seq  = 0;
    cparams.ctx_other = ctx_tgt;
    if (params.speculative.plan->has_type(COMMON_SPECULATIVE_TYPE_DRAFT_MTP)) {
        cparams.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    }
    return llama_context_ptr(llama_init_from_model(const_cast<llama_model *>(model), cparams));
}

std::optional<common_spec_usage> common_spec_rehearsal::measure(const common_spec_plan & plan,
                                                                const common_params &    flags,
                                                                uint32_t                 n_ctx) {
    const common_spec_quiet quiet;
    const common_params     params = planned(plan, flags);

    const llama_model *     model = target(plan, flags);
    const llama_context_ptr own   = loaded ? nullptr : context_of(model, params, n_ctx);
    llama_context *         ctx   = loaded ? loaded : own.get();

    if (!ctx) {
        return {};
    }

    const size_t n_devices = llama_model_n_devices(model);
    const size_t i_output =
        n_devices > 0 && llama_model_placement(model).n_layers_device > 0 ? n_devices - 1 : n_devices;

    common_spec_usage usage = { std::vector<int64_t>(n_devices + 1), std::vector<int64_t>(n_devices + 1) };

    const auto count = [&](std::vector<int64_t> & bytes, const llama_context * of, bool with_weights, int sign = 1) {
        for (const auto & [buft, size] : llama_get_memory_breakdown(of)) {
            bytes[index_of(model, buft)] += sign * (int64_t) (size.total() - (with_weights ? 0 : size.model));
        }
    };

    const bool has_record = plan.mode == common_spec_mode::TREES && !llama_tree_refusal(ctx);

    if (loaded) {
        usage.beside[i_output] += has_record ? llama_model_tree_size(model, plan.n_nodes()) : 0;
    } else {
        count(usage.target, ctx, true);
        count(usage.beside, ctx, true, -1);
        llama_tree_reserve(ctx, has_record ? plan.n_nodes() : 0);
        count(usage.beside, ctx, true);
    }
    usage.n_snapshots = llama_model_recurrent_size(model) * llama_n_rs_seq(ctx) * plan.n_slots;

    if (!plan.drafter) {
        return usage;
    }

    const llama_model * draft = model;
    if (!plan.draft_path.empty()) {
        const auto [entry, is_new] = drafts.try_emplace(plan.draft_path);
        if (is_new) {
            entry->second = common_tree_load_draft(params, model, /*no_alloc =*/true);
        }
        if (!(draft = entry->second.get())) {
            return {};
        }
    }

    const common_tree_env env = { params.speculative, ctx, nullptr };

    plan.drafter->check(draft, ctx, plan.draft_path);

    const llama_context_ptr ctx_dft =
        plan.mode == common_spec_mode::TREES ? plan.drafter->context(draft, env) : chain_context(draft, params, ctx);
    if (!ctx_dft) {
        return {};
    }
    if (plan.mode == common_spec_mode::TREES && !llama_tree_refusal(ctx_dft.get())) {
        llama_tree_reserve(ctx_dft.get(), plan.n_slots * plan.drafter->n_nodes());
    }
    count(usage.beside, ctx_dft.get(), draft != model);

    if (plan.adds_head) {
        common_tree_drafter_mtp().check(model, ctx, "");
        count(usage.beside, common_tree_drafter_mtp().context(model, env).get(), false);
    }

    // the target's features, for a whole batch
    usage.beside[i_output] +=
        sizeof(float) * common_tree_taps(draft).size() * llama_model_n_embd(model) * llama_n_batch(ctx);

    return usage;
}
