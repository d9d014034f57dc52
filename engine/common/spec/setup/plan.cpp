#include "plan.h"

#include "llama-tree.h"
#include "log.h"
#include "speculative.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <stdexcept>

using kind_t = common_tree_draft_kind;

static int32_t parse_auto_or_number(const std::string & text, const char * what, int32_t if_auto, int32_t most) {
    if (text == "auto") {
        return if_auto;
    }

    int32_t n = -1;
    if (std::from_chars(text.data(), text.data() + text.size(), n).ptr != text.data() + text.size() || n < 0 ||
        n > most) {
        throw std::invalid_argument(string_format("%s must be 'auto' or 0 to %d, not '%s'", what, most, text.c_str()));
    }
    return n;
}

int32_t common_tree_parse_budget(const std::string & text) {
    return parse_auto_or_number(text, "the tree budget", COMMON_TREE_BUDGET_AUTO, LLAMA_TREE_MAX_NODES - 1);
}

int32_t common_tree_parse_vocab(const std::string & text) {
    return parse_auto_or_number(text, "the draft's vocabulary", COMMON_TREE_VOCAB_AUTO, 1 << 24);
}

std::string common_tree_budget_str(int32_t budget) {
    return budget == COMMON_TREE_BUDGET_AUTO ? "auto" : std::to_string(budget);
}

namespace {

bool is_dflash_type(common_speculative_type type) {
    return type == COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH || type == COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH2 ||
           type == COMMON_SPECULATIVE_TYPE_DRAFT_DSPARK || type == COMMON_SPECULATIVE_TYPE_DRAFT_LILICORR;
}

// a type that runs the file given with -md, and nothing else
bool needs_file(common_speculative_type type) {
    return is_dflash_type(type) || type == COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE ||
           type == COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3;
}

bool has_type(const common_params_speculative & spec, common_speculative_type type) {
    return std::find(spec.types.begin(), spec.types.end(), type) != spec.types.end();
}

template <typename F> void remove_types(common_params_speculative & spec, F goes) {
    spec.types.erase(std::remove_if(spec.types.begin(), spec.types.end(), goes), spec.types.end());
}

// a chain's snapshots and its draft's blocks each have to fit one ubatch
void clamp_chain(common_params & params, int32_t block_size) {
    auto & draft = params.speculative.draft;

    const int32_t n_ubatch     = std::min(params.n_ubatch, params.n_batch);
    const int32_t n_ubatch_dft = draft.n_ubatch > 0 ? std::min(draft.n_ubatch, params.n_batch) : n_ubatch;
    const int32_t n_fit        = std::min(n_ubatch - 2, n_ubatch_dft / std::max(1, params.n_parallel) - 1);
    const int32_t n_max        = std::min({ draft.n_max, std::max(1, block_size), n_fit });

    const bool is_chain = !params.speculative.tree.enabled || params.speculative.tree.budget == 0;

    if (n_fit < 1 && is_chain) {
        throw std::invalid_argument(
            string_format("a ubatch of %d tokens is too small for a draft on %d sequences: raise -ub",
                          std::min(n_ubatch, n_ubatch_dft), params.n_parallel));
    }
    if (n_max < draft.n_max && is_chain) {
        LOG_WRN("drafting at most %d tokens, not %d: the draft's block is %d, and a ubatch of %d serves %d sequences\n",
                n_max, draft.n_max, block_size, n_ubatch, params.n_parallel);
    }
    draft.n_max = std::max(0, n_max);
    draft.n_min = std::min(draft.n_min, draft.n_max);
}

void use_chains(common_params_speculative & spec) {
    // upstream's drivers have one draft context between them
    if (spec.has_dft() && has_type(spec, COMMON_SPECULATIVE_TYPE_DRAFT_MTP) &&
        std::any_of(spec.types.begin(), spec.types.end(), needs_file)) {
        LOG_WRN("%s", "the target's MTP head is off: a chain has one draft\n");
        remove_types(spec, [](auto type) { return type == COMMON_SPECULATIVE_TYPE_DRAFT_MTP; });
    }

    spec.tree.enabled = !spec.tree.has_own_chains;
    if (spec.tree.enabled) {
        spec.tree.budget = 0;
        if (spec.has_dft() || has_type(spec, COMMON_SPECULATIVE_TYPE_DRAFT_MTP)) {
            spec.tree.n_depth_max = spec.draft.n_max;
        }
    }
}

void fall_back(common_params_speculative & spec, const std::string & reason) {
    const bool has_chains =
        !spec.tree.has_own_chains || std::any_of(spec.types.begin(), spec.types.end(),
                                                 [](auto type) { return type != COMMON_SPECULATIVE_TYPE_NONE; });

    LOG_WRN("%s; %s\n", reason.c_str(), has_chains ? "drafting chains instead" : "speculation is off");
    use_chains(spec);
}

// makes the types agree with the file
void identify_draft(common_params & params, const common_tree_header & draft, const common_tree_header & target) {
    common_params_speculative & spec = params.speculative;

    const std::string & path = spec.draft.mparams.path;

    if (!draft.is_dflash && target.is_dflash) {
        throw std::invalid_argument("'" + params.model.path + "' is a DFlash draft and '" + path +
                                    "' is not: swap -m and -md");
    }

    const bool wants_mtp = has_type(spec, COMMON_SPECULATIVE_TYPE_DRAFT_MTP);

    spec.tree.draft_kind =
        draft.kind(target.n_embd, wants_mtp && !has_type(spec, COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE));

    const common_speculative_type own = draft.type(spec.tree.draft_kind);

    // Where no type was given, the parser has guessed one in place of 'none'. It takes any model with a head for a head.
    if (!has_type(spec, COMMON_SPECULATIVE_TYPE_NONE) && wants_mtp && draft.n_mtp > 0) {
        spec.types = { own };
    }

    for (const common_speculative_type type : spec.types) {
        if (!draft.arch.empty() && needs_file(type) && (is_dflash_type(type) ? !draft.is_dflash : type != own)) {
            throw std::invalid_argument(string_format("the draft '%s' is of type %s, not %s: leave out --spec-type",
                                                      path.c_str(), common_speculative_type_to_str(own).c_str(),
                                                      common_speculative_type_to_str(type).c_str()));
        }
    }
    if (!has_type(spec, own) && std::none_of(spec.types.begin(), spec.types.end(), needs_file)) {
        spec.types.push_back(own);
    }
}

}  // namespace

void common_tree_setup(common_params & params) {
    common_params_speculative & spec = params.speculative;

    const auto is_none = [](auto type) {
        return type == COMMON_SPECULATIVE_TYPE_NONE;
    };

    // the list starts as one 'none', and the flag adds to it
    if (spec.types.size() > 1 && std::all_of(spec.types.begin(), spec.types.end(), is_none)) {
        if (spec.has_dft()) {
            LOG_WRN("%s", "the draft is not loaded: --spec-type is none\n");
        }
        spec.draft.mparams = {};
        spec.tree.enabled  = false;
        return;
    }

    const std::string & path = spec.draft.mparams.path;

    if (path.empty() && std::any_of(spec.types.begin(), spec.types.end(), needs_file)) {
        LOG_WRN("%s", "a type of speculation is off: it needs a draft, pass one with -md DRAFT.gguf\n");
        remove_types(spec, needs_file);
    }
    if (path.empty() && std::all_of(spec.types.begin(), spec.types.end(), is_none) &&
        !(spec.tree.budget_is_set && spec.tree.budget != 0 && spec.tree.lookup)) {
        return;
    }
    if (!path.empty()) {
        common_tree_check_file(path);
    }

    const common_tree_header target(params.model.path);

    std::optional<common_tree_header> draft;
    if (!path.empty()) {
        identify_draft(params, draft.emplace(path), target);
    }

    const bool uses_own_head = has_type(spec, COMMON_SPECULATIVE_TYPE_DRAFT_MTP) &&
                               (!draft || draft->type(spec.tree.draft_kind) != COMMON_SPECULATIVE_TYPE_DRAFT_MTP);

    if (uses_own_head && target.n_mtp == 0 && !target.arch.empty()) {
        throw std::invalid_argument("'" + params.model.path +
                                    "' has no MTP head: pass a file with one with -md, or leave out draft-mtp");
    }
    if (uses_own_head && !draft) {
        spec.tree.draft_kind = target.n_mtp > 1 ? kind_t::CHAIN : kind_t::MTP;
    }

    spec.tree.enabled = true;

    if (spec.tree.budget == 0 || (spec.draft.probabilistic && !spec.tree.budget_is_set)) {
        use_chains(spec);
    } else if (spec.tree.draft_kind == kind_t::CHAIN) {
        fall_back(spec, "trees do not support this kind of draft");
    }

    if (draft && draft->is_dflash) {
        clamp_chain(params, draft->block_size);
    }
}

void common_tree_check_target(common_params & params, const llama_model * model, llama_context_params & cparams) {
    common_params_speculative & spec = params.speculative;

    if (const char * reason = spec.tree.commits_trees() ? llama_model_tree_refusal(model) : nullptr) {
        fall_back(spec, reason);
        spec.tree.rolls_back = true;
        cparams.n_rs_seq     = spec.need_n_rs_seq();
    }
}

void common_tree_check_context(common_params & params, const llama_context * ctx) {
    common_params_speculative & spec = params.speculative;

    if (const char * reason = spec.tree.commits_trees() ? llama_tree_refusal(ctx) : nullptr) {
        fall_back(spec, reason);
        spec.tree.rolls_back = true;
    }
}

void common_tree_prepare_draft(const common_params &  params,
                               const llama_model *    model_dft,
                               llama_context *        ctx_tgt,
                               llama_context_params & cparams_dft) {
    const common_params_speculative & spec = params.speculative;

    // a program that has not called common_tree_setup() leaves the kind at its default
    if (spec.tree.draft_kind == kind_t::DFLASH) {
        const llama_dflash_variant variant = llama_model_dflash_variant(model_dft);
        if (variant != LLAMA_DFLASH_VARIANT_DFLASH && variant != LLAMA_DFLASH_VARIANT_DFLASH2) {
            return;
        }
    }

    common_tree_check_draft(model_dft, spec.tree.draft_kind, ctx_tgt, spec.draft.mparams.path);

    if (spec.tree.enabled) {
        common_tree_draft_context_params(cparams_dft, model_dft, spec.tree.draft_kind, { spec, ctx_tgt, nullptr });
    }
}

bool common_tree_try_prepare_draft(const common_params &  params,
                                   const llama_model *    model_dft,
                                   llama_context *        ctx_tgt,
                                   llama_context_params & cparams_dft) {
    try {
        common_tree_prepare_draft(params, model_dft, ctx_tgt, cparams_dft);
        return true;
    } catch (const std::exception & err) {
        LOG_ERR("%s\n", err.what());
        return false;
    }
}

static size_t n_nodes_max(const common_params & params, const llama_context * ctx_tgt) {
    const common_params_speculative_tree & tree = params.speculative.tree;

    return tree.commits_trees() ? std::min<size_t>(tree.budget_max() + 1, llama_n_ubatch(ctx_tgt)) : 0;
}

size_t common_tree_record_bytes(const common_params & params, const llama_context * ctx_tgt) {
    return llama_n_seq_max(ctx_tgt) * llama_model_tree_size(llama_get_model(ctx_tgt), n_nodes_max(params, ctx_tgt));
}

size_t common_tree_graph_bytes(const common_params & params, const llama_context * ctx_tgt) {
    const size_t n_rows =
        std::min<size_t>(llama_n_seq_max(ctx_tgt) * n_nodes_max(params, ctx_tgt), LLAMA_TREE_MAX_NODES);

    // they hold mostly logits; count the largest one twice, for the smaller ones
    return 2 * sizeof(float) * n_rows * llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx_tgt)));
}

size_t common_tree_target_bytes(const common_params & params,
                                const llama_model *   model_dft,
                                const llama_context * ctx_tgt) {
    const llama_model * model = llama_get_model(ctx_tgt);

    const size_t n_taps   = model_dft ? llama_model_target_layer_ids_n(model_dft) : 0;
    const size_t n_inputs = n_taps * llama_model_n_embd(model) * llama_n_batch(ctx_tgt);

    return sizeof(float) * n_inputs + common_tree_graph_bytes(params, ctx_tgt) +
           common_tree_record_bytes(params, ctx_tgt);
}
