#include "draft.h"

#include "ggml-cpp.h"
#include "gguf.h"
#include "llama-tree.h"
#include "speculative.h"
#include "spec/sources/stepwise.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <stdexcept>

using kind_t = common_tree_draft_kind;

static constexpr int32_t BLOCK_SIZE_MAX = 256;

void common_tree_check_file(const std::string & path) {
    char magic[4] = {};

    std::error_code ignored;
    std::ifstream   file(std::filesystem::u8path(path), std::ios::binary);

    const bool is_folder = std::filesystem::is_directory(std::filesystem::u8path(path), ignored);
    if (!is_folder && !file) {
        throw std::invalid_argument("the draft '" + path + "' cannot be opened");
    }
    if (is_folder || !file.read(magic, sizeof(magic)) || std::string(magic, sizeof(magic)) != GGUF_MAGIC) {
        throw std::invalid_argument("the draft '" + path +
                                    "' is not a GGUF file: convert a checkpoint with "
                                    "`llama-dflash convert CHECKPOINT --target TARGET.gguf -o DRAFT.gguf`");
    }
}

common_tree_header::common_tree_header(const std::string & path) {
    const gguf_context_ptr gguf(gguf_init_from_file(path.c_str(), { /*.no_alloc =*/true, /*.ctx =*/nullptr }));

    const int64_t arch_id = gguf ? gguf_find_key(gguf.get(), "general.architecture") : -1;
    if (arch_id < 0 || gguf_get_kv_type(gguf.get(), arch_id) != GGUF_TYPE_STRING) {
        return;
    }

    arch      = gguf_get_val_str(gguf.get(), arch_id);
    is_dflash = arch == "dflash" || string_ends_with(arch, "dflash-draft");
    has_head  = gguf_find_tensor(gguf.get(), "markov_w1.weight") >= 0;

    for (int64_t i = 0; i < gguf_get_n_kv(gguf.get()); ++i) {
        const std::string key = gguf_get_key(gguf.get(), i);

        const auto read = [&](bool is_it, int32_t & value) {
            if (is_it && gguf_get_kv_type(gguf.get(), i) == GGUF_TYPE_UINT32) {
                value = std::min<uint32_t>(gguf_get_val_u32(gguf.get(), i), INT32_MAX);
            }
        };

        read(string_ends_with(key, "dflash.block_size"), block_size);
        read(key == arch + ".embedding_length", n_embd);
        read(key == arch + ".nextn_predict_layers", n_mtp);

        has_head |= key.find("lilicorr") != std::string::npos;
    }

    // the first part of a split file says nothing about the tensors of the others
    if (gguf_find_key(gguf.get(), "split.count") >= 0) {
        return;
    }

    bool has_mtp = false;

    has_trunk = false;
    for (int64_t i = 0; i < gguf_get_n_tensors(gguf.get()); ++i) {
        const std::string name = gguf_get_tensor_name(gguf.get(), i);

        has_trunk |= string_starts_with(name, "blk.0.");
        has_mtp |= name.find(".nextn.eh_proj.") != std::string::npos;
    }
    n_mtp *= has_mtp;
}

kind_t common_tree_header::kind(int32_t n_embd_tgt, bool wants_mtp) const {
    if (is_dflash) {
        return has_head ? kind_t::CHAIN : kind_t::DFLASH;
    }
    if (arch == "eagle3") {
        return kind_t::EAGLE3;
    }
    // it has no cache of its own
    if (arch == "gemma4-assistant") {
        return kind_t::CHAIN;
    }
    if (n_mtp > 0 && (!has_trunk || (wants_mtp && n_embd == n_embd_tgt))) {
        return n_mtp == 1 ? kind_t::MTP : kind_t::CHAIN;
    }
    return kind_t::MODEL;
}

common_speculative_type common_tree_header::type(kind_t kind) const {
    return is_dflash              ? COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH :
           kind == kind_t::EAGLE3 ? COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3 :
           kind == kind_t::MODEL  ? COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE :
                                    COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
}

std::string common_tree_meta(const llama_model * model, const char * key, const char * fallback) {
    char buf[32];
    return llama_model_meta_val_str(model, key, buf, sizeof(buf)) >= 0 ? buf : fallback;
}

int32_t common_dflash_block_size(const llama_model * model) {
    return std::atoi(common_tree_meta(model, "dflash.block_size", "16").c_str());
}

std::vector<int32_t> common_tree_taps(const llama_model * model) {
    const int32_t * ids = llama_model_target_layer_ids(model);
    return { ids, ids + llama_model_target_layer_ids_n(model) };
}

bool common_tree_needs_all_outputs(const llama_model * model, kind_t kind) {
    return kind == kind_t::EAGLE3 ||
           (kind == kind_t::MTP && !string_starts_with(common_tree_meta(model, "general.architecture", ""), "qwen35"));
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

void common_tree_check_draft(const llama_model * model,
                             kind_t              kind,
                             llama_context *     ctx_tgt,
                             const std::string & path) {
    const llama_model * model_tgt = llama_get_model(ctx_tgt);

    const auto require = [&](bool ok, const std::string & problem) {
        if (!ok) {
            throw std::invalid_argument((model == model_tgt ? "the target " : "the draft '" + path + "' ") + problem);
        }
    };

    const llama_vocab * vocab = llama_model_get_vocab(model);

    const int32_t n_embd  = llama_model_n_embd(model_tgt);
    const int32_t n_layer = llama_model_n_layer(model_tgt);
    const int32_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model_tgt));

    if (kind == kind_t::CHAIN) {
        return;
    }
    if (kind == kind_t::MODEL) {
        require(llama_model_has_decoder(model) && !llama_model_has_encoder(model), "is not a causal language model");
        require(common_speculative_are_compatible(model_tgt, model),
                string_format("has another vocabulary than the target (%d tokens and %d): take one of its family",
                              llama_vocab_n_tokens(vocab), n_vocab));
        return;
    }

    const int32_t n_embd_read = kind == kind_t::EAGLE3 ?
                                    std::atoi(common_tree_meta(model, "eagle3.target_hidden_size", "0").c_str()) :
                                    llama_model_n_embd(model);

    require(n_embd_read == n_embd,
            string_format("has width %d and the target %d: it was made for another model", n_embd_read, n_embd));
    require(llama_vocab_n_tokens(vocab) == n_vocab,
            string_format("has %d tokens and the target %d: convert it again with this target",
                          llama_vocab_n_tokens(vocab), n_vocab));

    if (kind == kind_t::MTP) {
        require(llama_model_has_mtp(model), "has no MTP head, or was loaded without it");
        require(llama_model_n_layer_nextn(model) == 1, "has several MTP blocks, and a tree's source runs one");
        return;
    }

    if (kind == kind_t::DFLASH) {
        const int32_t mask  = llama_vocab_mask(vocab);
        const int32_t block = common_dflash_block_size(model);

        require(mask != LLAMA_TOKEN_NULL && mask < n_vocab,
                string_format("has no mask token among the target's %d tokens (tokenizer.ggml.mask_token_id is %s)",
                              n_vocab, common_tree_meta(model, "tokenizer.ggml.mask_token_id", "missing").c_str()));
        require(block >= 2 && block <= BLOCK_SIZE_MAX,
                string_format("has block size %d, outside 2 to %d", block, BLOCK_SIZE_MAX));
    }

    require(!common_tree_taps(model).empty(), "names no target layers");

    for (const int32_t tap : common_tree_taps(model)) {
        require(
            llama_has_layer_inp(ctx_tgt, tap) || (kind == kind_t::EAGLE3 && tap == n_layer),
            string_format("reads the input of layer %d, which this target of %d layers does not offer", tap, n_layer));
    }
}

void common_tree_draft_context_params(llama_context_params &  cparams,
                                      const llama_model *     model,
                                      kind_t                  kind,
                                      const common_tree_env & env) {
    const int64_t n_seq = env.n_seq();

    cparams.n_seq_max = n_seq;
    cparams.n_rs_seq  = 0;
    cparams.ctx_other = env.ctx_tgt;

    if (kind == kind_t::CHAIN) {
        cparams.n_ctx = llama_n_ctx(env.ctx_tgt);
        return;
    }

    const bool is_block = kind == kind_t::DFLASH;

    // These graphs have logits for every token of a batch, so a small batch keeps their compute buffers small.
    const bool all_outputs = common_tree_needs_all_outputs(model, kind);

    const int64_t n_pass    = is_block ? common_dflash_block_size(model) : common_tree_stepwise::N_PASS_MAX;
    const int64_t n_outputs = is_block || all_outputs ? n_pass : COMMON_TREE_FRONTIER_MAX;
    const int64_t n_window  = std::min<int64_t>(llama_n_ctx_seq(env.ctx_tgt), env.params.tree.window);

    // room for a round's guesses, or for a padded path, comes on top of the window
    cparams.n_ctx         = n_seq * (n_window + LLAMA_TREE_MAX_NODES);
    cparams.n_batch       = std::max<int64_t>(is_block || all_outputs ? 128 : 512, n_seq * n_pass);
    cparams.n_ubatch      = cparams.n_batch;
    cparams.n_outputs_max = n_seq * n_outputs;
    cparams.kv_unified    = true;  // otherwise each sequence takes a pass of its own
    cparams.swa_full      = false;
    cparams.ctx_type      = kind == kind_t::MTP ? LLAMA_CONTEXT_TYPE_MTP : LLAMA_CONTEXT_TYPE_DEFAULT;
}

llama_context_ptr common_tree_draft_context(llama_model * model, kind_t kind, const common_tree_env & env) {
    llama_context_params cparams = llama_context_default_params();

    cparams.n_threads       = llama_n_threads(env.ctx_tgt);
    cparams.n_threads_batch = llama_n_threads_batch(env.ctx_tgt);
    cparams.type_k          = env.params.draft.cache_type_k;
    cparams.type_v          = env.params.draft.cache_type_v;

    if (kind == kind_t::CHAIN && env.has_type(COMMON_SPECULATIVE_TYPE_DRAFT_MTP)) {
        cparams.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    }
    common_tree_draft_context_params(cparams, model, kind, env);

    // an F32 draft is for comparing with a reference: round nothing on the way
    if (llama_model_ftype(model) == LLAMA_FTYPE_ALL_F32) {
        cparams.type_k = cparams.type_v = GGML_TYPE_F32;
        cparams.flash_attn_type         = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }

    llama_context_ptr ctx(llama_init_from_model(model, cparams));
    if (!ctx) {
        throw std::runtime_error("there is no memory for the draft's context");
    }
    return ctx;
}
