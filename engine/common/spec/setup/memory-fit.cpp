#include "memory-fit.h"

#include "../src/llama-ext.h"
#include "choose.h"
#include "llama-tree.h"

#include <numeric>

namespace {

// Shares of plain decoding's context. Smaller trees and fewer slots cost little, and a smaller ubatch slows prompts.
constexpr double SHARE_WANTED = 0.9;
constexpr double SHARE_LEAST  = 0.7;

constexpr int32_t BUDGET_USUAL = 63;  // larger trees get only memory that no context wants
constexpr int32_t BUDGET_LEAST = 15;
constexpr int32_t UBATCH_LEAST = 256;

// Of the weights on the host, for a chain with snapshots. It speeds their work up by about as much.
constexpr double HOST_GROWTH_MAX = 1.25;

// what a driver takes as it goes, of a margin that nothing else will keep
constexpr int64_t MARGIN_LEAST = 512 << 20;

// Of a margin that no flag has named. Layers move whole, so without this a few MiB could send one more to the host.
constexpr int64_t MARGIN_LENT = 128 << 20;

int64_t sum(const std::vector<int64_t> & bytes, size_t n) {
    return std::accumulate(bytes.begin(), bytes.begin() + n, int64_t(0));
}

// Plans against the memory of the target's devices, or of the host if it has none.
class scales {
  public:
    scales(const common_params &      flags,
           const common_spec_caller & caller,
           common_spec_rehearsal &    rehearsal,
           const llama_model *        model) :
        n_places(std::max(1, llama_model_n_devices(model))),
        flags(flags),
        rehearsal(rehearsal) {
        for (size_t i = 0; i < n_places; ++i) {
            size_t n_free  = 0;
            size_t n_total = 0;
            ggml_backend_dev_memory(llama_model_n_devices(model) > 0 ?
                                        llama_model_get_device(model, i) :
                                        ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU),
                                    &n_free, &n_total);

            const int64_t margin = flags.fit_params_target[i];

            n_room += (int64_t) n_free - margin;
            n_slack += std::max<int64_t>(0, std::min<int64_t>(margin, 1024 << 20) - MARGIN_LEAST);
        }

        const uint32_t n_streams = flags.kv_unified ? 1 : flags.n_parallel;
        const uint32_t n_train   = llama_model_n_ctx_train(model);

        n_ctx_max = caller.ctx ? llama_n_ctx(caller.ctx) : flags.n_ctx > 0 ? flags.n_ctx : n_train * n_streams;
        n_ctx_min = caller.ctx || flags.n_ctx > 0 || !flags.fit_params ?
                        n_ctx_max :
                        std::min<uint32_t>(flags.fit_params_min_ctx, n_train) * n_streams;

        const auto & overrides = flags.tensor_buft_overrides;

        moves_layers = !caller.ctx && flags.fit_params && llama_model_n_devices(model) > 0 &&
                       flags.n_gpu_layers == -1 && flags.split_mode != LLAMA_SPLIT_MODE_TENSOR &&
                       (overrides.empty() || !overrides[0].pattern);
    }

    // the bytes that are left over; negative if the plan does not fit
    int64_t surplus(const common_spec_plan & plan, uint32_t n_ctx) const {
        const auto usage = rehearsal.measure(plan, flags, n_ctx);

        return usage ? n_room - sum(usage->target, n_places) - sum(usage->beside, n_places) : 0;
    }

    // the largest context that fits, as llama.cpp finds it; 0 for none
    uint32_t context(const common_spec_plan & plan) const {
        const int64_t at_max = surplus(plan, n_ctx_max);
        const int64_t at_min = at_max >= 0 || n_ctx_min == n_ctx_max ? at_max : surplus(plan, n_ctx_min);

        return at_max >= 0 ? n_ctx_max :
               at_min < 0  ? 0 :
                             n_ctx_min + (n_ctx_max - n_ctx_min) * at_min / (at_min - at_max);
    }

    const size_t n_places;

    uint32_t n_ctx_min;
    uint32_t n_ctx_max;

    bool    moves_layers;  // whether llama.cpp's fit makes room that way
    int64_t n_slack = 0;   // of the margins, for where it does not

  private:
    const common_params &   flags;
    common_spec_rehearsal & rehearsal;

    int64_t n_room = 0;
};

// Each makes the plan one step smaller, or returns false.

bool shrink_trees(common_spec_plan & plan) {
    if (plan.budget != COMMON_TREE_BUDGET_AUTO || plan.budget_max <= BUDGET_LEAST) {
        return false;
    }
    plan.budget_max = std::max(BUDGET_LEAST, plan.budget_max / 2);
    return true;
}

bool shrink_slots(common_spec_plan & plan, const common_spec_caller & caller) {
    if (!caller.picks_slots || plan.n_slots == 1) {
        return false;
    }
    plan.n_slots /= 2;
    return true;
}

bool shrink_ubatch(common_spec_plan & plan, const common_params & flags, const common_spec_caller & caller) {
    // an image may have to fit one
    if (caller.ctx || flags.n_ubatch_is_set || !flags.mmproj.path.empty() || plan.n_ubatch <= UBATCH_LEAST) {
        return false;
    }
    plan.n_ubatch = UBATCH_LEAST;
    return true;
}

// n_ctx is what the plan gets with the whole model on the devices
std::string advise(const common_spec_plan &   plan,
                   const common_params &      flags,
                   const common_spec_caller & caller,
                   common_spec_rehearsal &    rehearsal,
                   const scales &             memory,
                   uint32_t                   n_ctx) {
    const llama_model * model = rehearsal.target(plan, flags);

    if (caller.ctx || n_ctx == memory.n_ctx_max) {
        return {};
    }

    for (const ggml_type type : { GGML_TYPE_Q8_0, GGML_TYPE_Q4_0 }) {
        if (ggml_row_size(type, 256) >= ggml_row_size(flags.cache_type_k, 256) ||
            flags.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED) {
            continue;
        }

        common_params finer = flags;
        finer.cache_type_k = finer.cache_type_v = type;

        const uint32_t n_more = rehearsal.measure(plan, finer, memory.n_ctx_min) ?
                                    scales(finer, caller, rehearsal, model).context(plan) :
                                    0;

        if (n_more > n_ctx) {
            const std::string flag = string_format("-ctk %s -ctv %s", ggml_type_name(type), ggml_type_name(type));

            return n_ctx == 0 ? flag + " would keep the whole model on the GPU" :
                                flag + string_format(" would give a context of about %u", n_more / 1000 * 1000);
        }
    }
    if (caller.picks_slots && plan.n_slots > 1) {
        return "-np 1 would give a larger context";
    }
    if (flags.fit_params && (int64_t) flags.fit_params_target[0] >= 2 * MARGIN_LEAST) {
        return string_format(
            "--fit-target %d would %s, if no other program needs the memory", (int) (MARGIN_LEAST >> 20),
            n_ctx == 0 && memory.moves_layers ? "put more of the model on the GPU" : "give a larger context");
    }
    return {};
}

}  // namespace

int64_t common_spec_fit(common_spec_plan &         plan,
                        const common_params &      flags,
                        const common_spec_caller & caller,
                        common_spec_rehearsal &    rehearsal) {
    const llama_model * model = rehearsal.target(plan, flags);
    if (!model) {
        return 0;
    }

    const scales memory(flags, caller, rehearsal, model);

    int64_t  n_short = 0;
    int64_t  n_lent  = 0;  // by each device's margin
    uint32_t n_ctx   = memory.context(plan);

    if (n_ctx < memory.n_ctx_max && plan.budget_max > BUDGET_USUAL && shrink_trees(plan)) {
        n_ctx = memory.context(plan);
    }
    if (n_ctx < memory.n_ctx_max) {
        const common_spec_plan plain   = common_spec_plain(flags);
        const uint32_t         n_plain = memory.context(plain);

        const auto falls_under = [&](double share) {
            return n_ctx == 0 || n_ctx < share * n_plain;
        };

        while (falls_under(SHARE_WANTED) && (shrink_trees(plan) || shrink_slots(plan, caller))) {
            n_ctx = memory.context(plan);
        }
        // Weights on the host are copied to the GPU for each ubatch of a prompt, so there it stays.
        if (common_spec_plan small = plan;
            n_plain > 0 && falls_under(SHARE_LEAST) && shrink_ubatch(small, flags, caller)) {
            if (const uint32_t n_more = memory.context(small); n_more > n_ctx) {
                plan  = small;
                n_ctx = n_more;
            }
        }

        // Where layers are on the host anyway, a saved pass is worth far more than one of them. Snapshots displace several.
        const bool is_split = memory.moves_layers && n_plain == 0;

        n_lent = is_split && !flags.fit_params_target_is_set ? MARGIN_LENT : 0;

        if (n_ctx == 0 && (!is_split || plan.n_snapshots > 0)) {
            int64_t n_allowed = 0;

            if (is_split) {
                common_spec_plan without = plain;

                without.n_slots = plan.n_slots;
                n_allowed       = HOST_GROWTH_MAX * std::max<int64_t>(0, -memory.surplus(without, memory.n_ctx_min));
            } else if (!memory.moves_layers) {
                n_allowed = std::max(memory.n_slack, -memory.surplus(plain, memory.n_ctx_min));
            }

            n_short = std::max<int64_t>(0, -memory.surplus(plan, memory.n_ctx_min) - n_allowed);
        }
    }

    if (const auto usage = rehearsal.measure(plan, flags, std::max(n_ctx, memory.n_ctx_min))) {
        plan.advice  = advise(plan, flags, caller, rehearsal, memory, n_ctx);
        plan.n_bytes = sum(usage->beside, usage->beside.size()) + usage->n_snapshots;

        plan.n_bytes_beside.resize(memory.n_places);
        for (size_t i = 0; i < memory.n_places; ++i) {
            plan.n_bytes_beside[i] = std::max<int64_t>(0, usage->beside[i] - n_lent);
        }
    }
    return n_short;
}
