#include "server-plan.h"

#include "server-common.h"
#include "spec/setup/names.h"
#include "spec/setup/planner.h"
#include "spec/setup/report.h"
#include "spec/setup/stand-in.h"

#include <cstdio>

static bool writes_text(const common_params & params) {
    return !params.embedding &&
           (params.pooling_type == LLAMA_POOLING_TYPE_UNSPECIFIED || params.pooling_type == LLAMA_POOLING_TYPE_NONE) &&
           (params.mmproj.path.empty() || !mtmd_get_cap_from_file(params.mmproj.path.c_str()).gen_audio);
}

// the flags, with the projector in the first device's margin, where loading it will put it
static common_params with_projector(common_params params) {
    if (params.mmproj.path.empty() || !params.mmproj_use_gpu) {
        return params;
    }

    mtmd_context_params mparams = mtmd_context_params_default();

    mparams.device           = params.mmproj_device;
    mparams.flash_attn_type  = params.flash_attn_type;
    mparams.warmup           = params.warmup;
    mparams.image_min_tokens = params.image_min_tokens;
    mparams.image_max_tokens = params.image_max_tokens;
    mparams.batch_max_tokens = params.mtmd_batch_max_tokens;

    size_t n_most = 0;  // on a GPU, if there is one
    for (const auto & [device, n_bytes] :
         mtmd_get_memory_usage(params.mmproj.path.c_str(), mparams).backend_mem_usage) {
        n_most = std::max(n_most, n_bytes);
    }
    params.fit_params_target[0] += n_most;
    return params;
}

bool server_make_plan(common_params & params) {
    common_spec_caller caller;

    caller.is_default = common_spec_is_left_open(params.speculative) && writes_text(params);
    caller.head_path  = caller.is_default ? common_models_fetch_head(params) : "";
    caller.has_chains = true;

    // with these flags, the user counts on the slots
    caller.picks_slots = params.n_parallel_is_auto && params.kv_unified_per_slot == 0 && params.slot_save_path.empty();

    try {
        common_spec_apply(common_spec_make_plan(with_projector(params), caller), params);
    } catch (const std::exception & e) {
        SRV_ERR("%s\n", e.what());
        return false;
    }

    for (const std::string & warning : params.speculative.plan->warnings) {
        SRV_WRN("%s\n", warning.c_str());
    }
    return true;
}

// Leaves the first GPU that much memory. A GeForce stands in for one that is missing.
static void assume_free(common_params & params, size_t n_bytes) {
    ggml_backend_dev_t device =
        params.devices.empty() ? ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) : params.devices[0];

    if (!device) {
        device = common_spec_stand_in(n_bytes);
    }

    size_t n_free  = 0;
    size_t n_total = 0;
    ggml_backend_dev_memory(device, &n_free, &n_total);

    params.devices                   = { device, nullptr };
    params.speculative.draft.devices = params.devices;
    params.fit_params_target[0] += n_free - n_bytes;
}

int server_print_plan(common_params & params, common_models_handler & handler) {
    try {
        common_models_resolve(handler, params);

        if (params.model.path.empty()) {
            throw std::invalid_argument("a plan needs a model: pass one with -m FILE");
        }
        if (*params.print_plan_mib >= 0) {
            assume_free(params, (size_t) *params.print_plan_mib << 20);
        }
        if (!server_make_plan(params)) {
            return 1;
        }
        for (const std::string & line : common_spec_foretell(with_projector(params))) {
            std::printf("%s\n", line.c_str());
        }
    } catch (const std::exception & e) {
        SRV_ERR("%s\n", e.what());
        return 1;
    }
    return 0;
}
