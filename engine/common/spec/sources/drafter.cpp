#include "drafter.h"

#include "llama-tree.h"
#include "speculative.h"

#include <algorithm>
#include <stdexcept>

const common_tree_drafter & common_tree_drafter_of(const common_tree_header & file, bool lends_head) {
    const common_tree_drafter * const all[] = {
#define COMMON_TREE_DRAFTER(name) &common_tree_drafter_##name(),
#include "sources.def"
    };

    return **std::find_if(std::begin(all), std::end(all) - 1, [&](auto * d) { return d->takes(file, lends_head); });
}

std::string common_tree_meta(const llama_model * model, const char * key, const char * fallback) {
    char buf[32];
    return llama_model_meta_val_str(model, key, buf, sizeof(buf)) >= 0 ? buf : fallback;
}

std::vector<int32_t> common_tree_taps(const llama_model * model) {
    const int32_t * ids = llama_model_target_layer_ids(model);
    return { ids, ids + llama_model_target_layer_ids_n(model) };
}

std::vector<llama_model_kv_override> common_dflash_overrides(const llama_model *             model_tgt,
                                                             const llama_model_kv_override * base) {
    std::vector<llama_model_kv_override> overrides;
    for (; base && base->key[0] != 0; ++base) {
        overrides.push_back(*base);
    }

    const auto add = [&](const char * key, int64_t value) {
        llama_model_kv_override & entry = overrides.emplace_back();

        snprintf(entry.key, sizeof(entry.key), "%s", key);
        entry.tag     = LLAMA_KV_OVERRIDE_TYPE_INT;
        entry.val_i64 = value;
    };

    add("dflash.target_block_count", llama_model_n_layer(model_tgt));
    add("dflash.target_vocab_size", llama_vocab_n_tokens(llama_model_get_vocab(model_tgt)));
    add("", 0);  // ends the list

    return overrides;
}

llama_model_ptr common_tree_load_draft(const common_params & params, const llama_model * model_tgt, bool no_alloc) {
    common_params      params_dft = common_base_params_to_speculative(params);
    llama_model_params mparams    = common_model_params_to_llama(params_dft);

    const auto overrides = common_dflash_overrides(model_tgt, mparams.kv_overrides);

    mparams.kv_overrides = overrides.data();
    if (no_alloc) {
        mparams.no_alloc  = true;
        mparams.load_mode = LLAMA_LOAD_MODE_NONE;
    }
    return llama_model_ptr(common_model_load(params_dft.model.get_paths(), mparams));
}

void common_tree_drafter::check(const llama_model * model, llama_context * ctx_tgt, const std::string & path) const {
    if (const std::string problem = fault(model, ctx_tgt); !problem.empty()) {
        throw std::invalid_argument((model == llama_get_model(ctx_tgt) ? "the target " : "the draft '" + path + "' ") +
                                    problem);
    }
}

std::string common_tree_drafter::width_fault(const llama_model * model, llama_context * ctx_tgt, int32_t n_embd_read) {
    const int32_t n_embd      = llama_model_n_embd(llama_get_model(ctx_tgt));
    const int32_t n_vocab     = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx_tgt)));
    const int32_t n_vocab_dft = llama_vocab_n_tokens(llama_model_get_vocab(model));

    if (n_embd_read != n_embd) {
        return string_format("has width %d and the target %d: it was made for another model", n_embd_read, n_embd);
    }
    if (n_vocab_dft != n_vocab) {
        return string_format("has %d tokens and the target %d: convert it again with this target", n_vocab_dft,
                             n_vocab);
    }
    return {};
}

std::string common_tree_drafter::taps_fault(const llama_model * model, llama_context * ctx_tgt, bool may_read_output) {
    const int32_t n_layer = llama_model_n_layer(llama_get_model(ctx_tgt));

    for (const int32_t tap : common_tree_taps(model)) {
        if (!llama_has_layer_inp(ctx_tgt, tap) && !(may_read_output && tap == n_layer)) {
            return string_format("reads the input of layer %d, which this target of %d layers does not offer", tap,
                                 n_layer);
        }
    }
    return common_tree_taps(model).empty() ? "names no target layers" : "";
}

void common_tree_drafter::size(llama_context_params &  cparams,
                               const llama_model *     model,
                               const common_tree_env & env) const {
    cparams.n_seq_max = env.n_seq();
    cparams.n_rs_seq  = 0;
    cparams.ctx_other = env.ctx_tgt;

    size_context(cparams, model, env);
}

void common_tree_drafter::size_window(llama_context_params &  cparams,
                                      const common_tree_env & env,
                                      int32_t                 n_pass,
                                      int32_t                 n_outputs) {
    const int64_t n_seq    = env.n_seq();
    const int64_t n_window = std::min<int64_t>(llama_n_ctx_seq(env.ctx_tgt), env.params.tree.window);

    // room for a round's guesses, or for a padded path, comes on top of the window
    cparams.n_ctx         = n_seq * (n_window + LLAMA_TREE_MAX_NODES);
    cparams.n_batch       = std::max<int64_t>(128, n_seq * n_pass);  // small, and so are the compute buffers
    cparams.n_ubatch      = cparams.n_batch;
    cparams.n_outputs_max = n_seq * n_outputs;
    cparams.kv_unified    = true;  // otherwise each sequence takes a pass of its own
    cparams.swa_full      = false;
    cparams.ctx_type      = LLAMA_CONTEXT_TYPE_DEFAULT;
}

llama_context_ptr common_tree_drafter::context(const llama_model * model, const common_tree_env & env) const {
    llama_context_params cparams = llama_context_default_params();

    cparams.n_threads       = llama_n_threads(env.ctx_tgt);
    cparams.n_threads_batch = llama_n_threads_batch(env.ctx_tgt);
    cparams.type_k          = env.params.draft.cache_type_k;
    cparams.type_v          = env.params.draft.cache_type_v;

    size(cparams, model, env);

    // an F32 draft is for comparing with a reference: round nothing on the way
    if (llama_model_ftype(model) == LLAMA_FTYPE_ALL_F32) {
        cparams.type_k = cparams.type_v = GGML_TYPE_F32;
        cparams.flash_attn_type         = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }

    llama_context_ptr ctx(llama_init_from_model(const_cast<llama_model *>(model), cparams));
    if (!ctx) {
        throw std::runtime_error("there is no memory for the draft's context");
    }
    return ctx;
}
