#include "memory-fit.h"

#include "../src/llama-ext.h"
#include "llama-tree.h"
#include "plan.h"
#include "spec/sources/stepwise.h"

#include <numeric>
#include <stdexcept>

common_tree_fit::common_tree_fit(const common_params &        params,
                                 llama_model_params           mparams_tgt,
                                 const llama_context_params & cparams_tgt,
                                 const llama_model_params &   mparams_dft) :
    params(params),
    mparams_dft(mparams_dft) {
    mparams_tgt.no_alloc  = true;
    mparams_tgt.load_mode = LLAMA_LOAD_MODE_NONE;

    model.reset(common_model_load(params.model.get_paths(), mparams_tgt));
    ctx.reset(model ? llama_init_from_model(model.get(), cparams_tgt) : nullptr);
    if (!ctx) {
        throw std::runtime_error("failed to create the main context");
    }

    overrides = common_dflash_overrides(model.get(), mparams_dft.kv_overrides);

    this->mparams_dft.kv_overrides = overrides.data();

    n_bytes = common_tree_target_bytes(params, nullptr, ctx.get());
}

void common_tree_fit::prepare(const llama_model * model_dft, llama_context_params & cparams_dft) {
    const common_tree_env env = { params.speculative, ctx.get(), nullptr };

    const auto kind = params.speculative.tree.draft_kind;

    cparams_dft.ctx_other = ctx.get();
    try {
        common_tree_prepare_draft(params, model_dft, ctx.get(), cparams_dft);
    } catch (const std::invalid_argument & err) {
        throw std::runtime_error(err.what());  // which the fit passes over; loading the draft reports it
    }

    n_bytes = common_tree_target_bytes(params, model_dft, ctx.get());
    if (!params.speculative.tree.enabled) {
        return;
    }

    if (kind == common_tree_draft_kind::MODEL) {
        n_bytes += env.n_seq() * llama_model_tree_size(model_dft, common_tree_stepwise::N_PASS_MAX);
    }

    // the target's head beside the draft
    if (env.has_type(COMMON_SPECULATIVE_TYPE_DRAFT_MTP) && kind != common_tree_draft_kind::MTP &&
        kind != common_tree_draft_kind::CHAIN && llama_model_has_mtp(model.get())) {
        const llama_context_ptr head = common_tree_draft_context(model.get(), common_tree_draft_kind::MTP, env);

        for (const auto & [buft, size] : llama_get_memory_breakdown(head.get())) {
            n_bytes += size.context + size.compute;
        }
    }
}

std::vector<size_t> common_tree_fit::n_bytes_beside(const std::vector<size_t> & n_bytes_cache) const {
    const size_t n_record = common_tree_record_bytes(params, ctx.get());
    const double n_caches = std::accumulate(n_bytes_cache.begin(), n_bytes_cache.end(), 1.0);

    std::vector<size_t> shares;
    for (const size_t n_cache : n_bytes_cache) {
        shares.push_back(n_record * (n_cache / n_caches));
    }
    shares.back() += n_bytes - n_record;
    return shares;
}
