#pragma once

// A kind of draft model: which files are of it, whether one suits the target, and the context that it needs.
// Each source that runs a model has one, in its own file.

#include "source.h"
#include "spec/setup/header.h"

class common_tree_drafter {
  public:
    struct traits {
        const char * name;  // of its source

        bool grows_trees  = true;  // or only upstream's drivers run it
        bool needs_target = true;  // or it is a model in its own right
    };

    const traits info;

    explicit common_tree_drafter(const traits & info) : info(info) {}

    virtual ~common_tree_drafter() = default;

    // lends_head: of a whole model, only its MTP head is wanted
    virtual bool takes(const common_tree_header & file, bool lends_head) const = 0;

    // that of upstream's driver for it
    virtual common_speculative_type type(const common_tree_header & file) const = 0;

    // Throws if the draft cannot serve this target, naming the file and both values.
    // `model` may be the target's, for its head.
    void check(const llama_model * model, llama_context * ctx_tgt, const std::string & path) const;

    // Sizes its context for its source. The cache holds a window per sequence, whatever the target's holds.
    void size(llama_context_params & cparams, const llama_model * model, const common_tree_env & env) const;

    // such a context, with the target's threads; throws if there is no memory for it
    llama_context_ptr context(const llama_model * model, const common_tree_env & env) const;

    // the nodes that its source reserves for each sequence, see llama_tree_reserve()
    virtual int32_t n_nodes() const { return 0; }

  protected:
    // What is wrong with the draft, to follow its name in a sentence; empty for nothing.
    virtual std::string fault(const llama_model * model, llama_context * ctx_tgt) const = 0;

    virtual void size_context(llama_context_params &  cparams,
                              const llama_model *     model,
                              const common_tree_env & env) const = 0;

    // Parts of those two.

    // for a draft that reads states of this width, and shares the target's vocabulary
    static std::string width_fault(const llama_model * model, llama_context * ctx_tgt, int32_t n_embd_read);

    // with may_read_output, one past the last layer stands for the target's output
    static std::string taps_fault(const llama_model * model, llama_context * ctx_tgt, bool may_read_output);

    // a round's pass has at most n_pass entries of a sequence, n_outputs of them with logits
    static void size_window(llama_context_params &  cparams,
                            const common_tree_env & env,
                            int32_t                 n_pass,
                            int32_t                 n_outputs);
};

#define COMMON_TREE_DRAFTER(name) const common_tree_drafter & common_tree_drafter_##name();
#include "sources.def"

// the first of sources.def that takes the file
const common_tree_drafter & common_tree_drafter_of(const common_tree_header & file, bool lends_head);

// The overrides to load a draft with: those of `base`, then the target's sizes, which some drafts' files leave out.
std::vector<llama_model_kv_override> common_dflash_overrides(const llama_model *             model_tgt,
                                                             const llama_model_kv_override * base = nullptr);

// The draft that the flags name, or null if it cannot be loaded. With no_alloc it has no memory behind it.
llama_model_ptr common_tree_load_draft(const common_params & params, const llama_model * model_tgt, bool no_alloc);

std::string common_tree_meta(const llama_model * model, const char * key, const char * fallback);

// the target's layers whose inputs the draft reads
std::vector<int32_t> common_tree_taps(const llama_model * model);
