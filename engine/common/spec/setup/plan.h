#pragma once

// From the command line to the mode of speculation, for the programs that can run trees.

#include "common.h"
#include "draft.h"

// "auto" or 0 to 255; throws std::invalid_argument
int32_t common_tree_parse_budget(const std::string & text);

// "auto" or a number of tokens; throws std::invalid_argument
int32_t common_tree_parse_vocab(const std::string & text);

std::string common_tree_budget_str(int32_t budget);

// Call before anything is sized or loaded. Finds the draft's kind and completes speculative.types with it. Sets
// speculative.tree.enabled if the engine is to run, and clamps the length of a chain to what the draft and the batch
// allow. Throws, with advice, for files that cannot work.
void common_tree_setup(common_params & params);

// Call between loading the target and creating its context. Falls back to chains, saying so, if trees cannot run.
void common_tree_check_target(common_params & params, const llama_model * model, llama_context_params & cparams);

// The same once the context exists, for the caches that only a context reveals.
void common_tree_check_context(common_params & params, const llama_context * ctx);

// Checks a loaded draft, or the target's own head, against the target, and sizes its context for the mode.
// Throws if they do not match.
void common_tree_prepare_draft(const common_params &  params,
                               const llama_model *    model_dft,
                               llama_context *        ctx_tgt,
                               llama_context_params & cparams_dft);

// the same, which logs the reason and returns false
bool common_tree_try_prepare_draft(const common_params &  params,
                                   const llama_model *    model_dft,
                                   llama_context *        ctx_tgt,
                                   llama_context_params & cparams_dft);

// of the trees' record, for all sequences
size_t common_tree_record_bytes(const common_params & params, const llama_context * ctx_tgt);

// an allowance for the target's kept graphs
size_t common_tree_graph_bytes(const common_params & params, const llama_context * ctx_tgt);

// The device memory that speculation adds to the target's context: features and, for trees, the record and the graphs.
// model_dft may be null.
size_t common_tree_target_bytes(const common_params & params,
                                const llama_model *   model_dft,
                                const llama_context * ctx_tgt);
