#include "server-defaults.h"

#include "../../src/llama-ext.h"
#include "llama-tree.h"
#include "server-common.h"
#include "spec/setup/plan.h"

#include <algorithm>
#include <stdexcept>

namespace {

// The real load reports whatever is wrong with a model.
struct quiet_llama {
    ggml_log_callback callback;
    void *            user_data;

    quiet_llama() {
        llama_log_get(&callback, &user_data);
        llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    }

    ~quiet_llama() { llama_log_set(callback, user_data); }
};

// The model and the smallest context that the flags allow, with no memory behind them.
struct rehearsal {
    quiet_llama       quiet;
    common_params     params;
    llama_model_ptr   model;
    llama_context_ptr ctx;

    rehearsal(const common_params & given, bool with_head) : params(given) {
        common_params_speculative & spec = params.speculative;

        spec.tree.enabled = true;
        if (with_head) {
            spec.types.push_back(COMMON_SPECULATIVE_TYPE_DRAFT_MTP);
            spec.tree.draft_kind = common_tree_draft_kind::MTP;
        }
        params.n_outputs_max_per_seq = std::min(params.n_batch, spec.tree.budget_max() + 1);
        params.n_outputs_max         = std::min(params.n_batch, params.n_parallel * params.n_outputs_max_per_seq);

        llama_model_params mparams = common_model_params_to_llama(params);

        mparams.no_alloc  = true;
        mparams.load_mode = LLAMA_LOAD_MODE_NONE;
        if (mparams.split_mode == LLAMA_SPLIT_MODE_TENSOR) {
            mparams.split_mode = LLAMA_SPLIT_MODE_LAYER;  // which the memory fit can measure, and takes about as much
        }

        model.reset(common_model_load(params.model.get_paths(), mparams));
        if (!model || llama_model_tree_refusal(model.get())) {
            return;
        }

        llama_context_params cparams = common_context_params_to_llama(params);
        if (cparams.n_ctx == 0 && params.fit_params) {
            cparams.n_ctx = std::min<uint32_t>(params.fit_params_min_ctx, llama_model_n_ctx_train(model.get())) *
                            (cparams.kv_unified ? 1 : cparams.n_seq_max);
        }
        ctx.reset(llama_init_from_model(model.get(), cparams));
    }

    bool runs_trees() const {
        return ctx && !llama_tree_refusal(ctx.get()) && !llama_model_classifier_free_guidance(model.get()) &&
               common_get_decision_type(model.get()) == COMMON_DECISION_TYPE_NONE;
    }

    // What the model, the trees and the head need beyond the devices' free memory, or the host's if there is no device.
    int64_t n_bytes_short() const {
        const int32_t n_devices = llama_model_n_devices(model.get());

        const llama_context_ptr head = common_tree_draft_context(model.get(), common_tree_draft_kind::MTP,
                                                                 { params.speculative, ctx.get(), nullptr });

        int64_t n_bytes = common_tree_target_bytes(params, nullptr, ctx.get());

        for (const llama_context * each : { ctx.get(), head.get() }) {
            for (const auto & [buft, size] : llama_get_memory_breakdown(each)) {
                if (n_devices == 0 || !ggml_backend_buft_is_host(buft)) {
                    n_bytes += size.total() - (each == head.get() ? size.model : 0);
                }
            }
        }
        for (int32_t i = 0; i < std::max(1, n_devices); ++i) {
            size_t n_free;
            size_t n_total;
            ggml_backend_dev_memory(n_devices > 0 ? llama_model_get_device(model.get(), i) :
                                                    ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU),
                                    &n_free, &n_total);

            n_bytes += (int64_t) params.fit_params_target[i] - (int64_t) n_free;
        }
        return n_bytes;
    }
};

bool is_left_open(const common_params_speculative & spec) {
    return spec.types == std::vector{ COMMON_SPECULATIVE_TYPE_NONE } && !spec.has_dft() && !spec.tree.budget_is_set;
}

bool writes_text(const common_params & params) {
    return !params.embedding &&
           (params.pooling_type == LLAMA_POOLING_TYPE_UNSPECIFIED || params.pooling_type == LLAMA_POOLING_TYPE_NONE) &&
           (params.mmproj.path.empty() || !mtmd_get_cap_from_file(params.mmproj.path.c_str()).gen_audio);
}

// counts a projector as the size of its file
int64_t n_bytes_projector(const common_params & params) {
    std::error_code error;

    const auto n_bytes = std::filesystem::file_size(std::filesystem::u8path(params.mmproj.path), error);

    return error || !params.mmproj_use_gpu ? 0 : n_bytes;
}

bool can_use_head(const common_params & params) {
    const rehearsal trial(params, true);
    if (!trial.runs_trees() || !llama_model_has_mtp(trial.model.get())) {
        return false;
    }

    try {
        const int64_t n_bytes = trial.n_bytes_short() + n_bytes_projector(params);
        if (n_bytes > 0) {
            SRV_WRN("the MTP head does not fit in memory (%.0f MiB short), going on without it; "
                    "lower -c or --fit-target, or insist with --spec-type draft-mtp\n",
                    n_bytes / 1024.0 / 1024.0);
        }
        return n_bytes <= 0;
    } catch (const std::exception & e) {
        SRV_WRN("the MTP head cannot run, going on without it: %s\n", e.what());
        return false;
    }
}

}  // namespace

void server_speculate_by_default(common_params & params) {
    common_params_speculative & spec = params.speculative;

    if (!is_left_open(spec) || !writes_text(params)) {
        return;
    }

    if (common_tree_header(params.model.path).n_mtp == 1 && can_use_head(params)) {
        spec.types.push_back(COMMON_SPECULATIVE_TYPE_DRAFT_MTP);
    } else if (spec.tree.lookup && rehearsal(params, false).runs_trees()) {
        spec.tree.budget_is_set = true;  // as --spec-tree-budget auto
    }
}
