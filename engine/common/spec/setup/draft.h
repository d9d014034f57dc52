#pragma once

// A draft model of any kind: what it is, whether it suits the target, and the context that it needs.

#include "spec/sources/source.h"

// throws, with advice, unless the draft's path is a GGUF file
void common_tree_check_file(const std::string & path);

// what a file's header says, before the file is loaded
struct common_tree_header {
    std::string arch;  // empty if the file cannot be read

    bool    is_dflash  = false;  // of that family, with or without a head of its own
    bool    has_head   = false;  // DSpark and LiLiCorr pick a chain with one
    bool    has_trunk  = true;
    int32_t n_mtp      = 0;  // blocks whose weights are in the file
    int32_t n_embd     = 0;
    int32_t block_size = 16;

    explicit common_tree_header(const std::string & path);

    // A whole model with an MTP head of the target's width lends that head if wants_mtp, and else drafts by itself.
    common_tree_draft_kind kind(int32_t n_embd_tgt, bool wants_mtp) const;

    // that of upstream's driver for it
    common_speculative_type type(common_tree_draft_kind kind) const;
};

// The overrides to load a draft with: those of `base`, then the target's sizes, which some drafts' files leave out.
std::vector<llama_model_kv_override> common_dflash_overrides(const llama_model *             model_tgt,
                                                             const llama_model_kv_override * base = nullptr);

// Throws if the draft cannot serve this target, naming the file and both values. `model` may be the target's, for its head.
void common_tree_check_draft(const llama_model *    model,
                             common_tree_draft_kind kind,
                             llama_context *        ctx_tgt,
                             const std::string &    path);

// Sizes a draft's context for its source. Its cache holds a window per sequence, whatever the target's holds.
void common_tree_draft_context_params(llama_context_params &  cparams,
                                      const llama_model *     model,
                                      common_tree_draft_kind  kind,
                                      const common_tree_env & env);

// such a context, with the target's threads; throws if there is no memory for it
llama_context_ptr common_tree_draft_context(llama_model *           model,
                                            common_tree_draft_kind  kind,
                                            const common_tree_env & env);

std::string common_tree_meta(const llama_model * model, const char * key, const char * fallback);

// the target's layers whose inputs the draft reads
std::vector<int32_t> common_tree_taps(const llama_model * model);

int32_t common_dflash_block_size(const llama_model * model);

// whether a head's graph gives its state only for the entries that are outputs
bool common_tree_needs_all_outputs(const llama_model * model, common_tree_draft_kind kind);
