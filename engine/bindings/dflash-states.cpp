#include "dflash-states.h"

#include "dflash-guard.h"
#include "states/checkpoints.h"
#include "states/origin.h"
#include "states/proof.h"

static thread_local std::string last_text;

const char * llama_dflash_origin(const llama_context *        ctx,
                                 const char *                 path,
                                 const llama_model_params *   mparams,
                                 const llama_context_params * cparams,
                                 const char *                 lora,
                                 float                        lora_scale) {
    return guarded_or_null([&] {
        common_params params;

        params.model.path      = path;
        params.cache_type_k    = cparams->type_k;
        params.cache_type_v    = cparams->type_v;
        params.flash_attn_type = cparams->flash_attn_type;

        for (const llama_model_kv_override * entry = mparams->kv_overrides; entry && entry->key[0] != '\0'; ++entry) {
            params.kv_overrides.push_back(*entry);
        }
        if (lora) {
            params.lora_adapters.push_back({ lora, lora_scale, "", "", nullptr });
        }
        return (last_text = common_state_namer(params, ctx).origin(params.lora_adapters).text()).c_str();
    });
}

const char * llama_dflash_origin_conflict(const char * saved, const char * here) {
    return guarded_or_null([&] {
        return (last_text = common_state_origin::parse(saved).conflict(common_state_origin::parse(here))).c_str();
    });
}

bool llama_dflash_prove(llama_context * ctx, const llama_token * tokens, int32_t n_tokens) {
    return guarded(false, [&] {
        common_state_prove(ctx, 0, llama_tokens(tokens, tokens + n_tokens));
        return true;
    });
}

bool llama_dflash_checkpoint_is_finite(const llama_context * ctx, const uint8_t * data, size_t size) {
    return common_checkpoint_is_finite(ctx, data, size);
}

static common_checkpoint_plan plan_of(const llama_dflash_outline & prompt) {
    return {
        { prompt.n_tokens, prompt.reply, { std::begin(prompt.turns), std::end(prompt.turns) }, { prompt.parting } },
        { prompt.n_step, (size_t) prompt.n_count, SIZE_MAX }
    };
}

int32_t llama_dflash_next_checkpoint(const llama_dflash_outline * prompt, int32_t n_last, int32_t start) {
    return guarded(LLAMA_DFLASH_ERROR, [&] {
        const common_checkpoint_plan plan = plan_of(*prompt);

        while (start < prompt->n_tokens && !plan.wants(n_last, start)) {
            start++;
        }
        return std::min(start, prompt->n_tokens);
    });
}

bool llama_dflash_sift_checkpoints(const llama_dflash_outline * prompt,
                                   int32_t *                    positions,
                                   const int32_t *              uses,
                                   int32_t                      n) {
    return guarded(false, [&] {
        std::vector<common_checkpoint_entry> held;
        for (int32_t i = 0; i < n; ++i) {
            held.push_back({ positions[i], 0, uses[i] });
        }
        for (const int64_t position : plan_of(*prompt).surplus(held)) {
            std::replace(positions, positions + n, (int32_t) position, 0);
        }
        return true;
    });
}
