#include "server-tree.h"

#include "../../src/llama-ext.h"
#include "llama-tree.h"
#include "sampling.h"
#include "server-slot-sched.h"
#include "server-task.h"
#include "spec/setup/plan.h"
#include "spec/engine.h"
#include "speculative.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <deque>
#include <utility>

static void count(server_tree_slot & slot, const common_tree_walk & walk) {
    const size_t n_accepted = walk.path.size() - 1;

    slot.stats.n_draft_tokens += walk.tree.nodes.size() - 1;
    slot.stats.n_draft_accepted += n_accepted;
    slot.stats.n_draft_verif_steps += 1;

    slot.n_accepted_per_pos.resize(std::max(slot.n_accepted_per_pos.size(), n_accepted));
    for (size_t pos = 0; pos < n_accepted; ++pos) {
        slot.n_accepted_per_pos[pos]++;
    }
}

bool server_tree_round(common_tree_engine &                                       engine,
                       llama_context *                                            ctx,
                       std::vector<server_tree_slot> &                            slots,
                       const std::function<void(const std::function<void()> &)> & wait) {
    std::deque<llama_tokens>         texts;  // without their images
    std::vector<common_tree_request> requests;

    for (const server_tree_slot & slot : slots) {
        const llama_tokens & history =
            slot.tokens.has_mtmd ? texts.emplace_back(slot.tokens.get_text_tokens()) : slot.tokens.get_tokens();

        requests.push_back({ slot.id, slot.sampled, slot.tokens.pos_next(), history.data(), (int32_t) history.size(),
                             slot.n_draft_max, slot.params.sampling.temp, slot.params.tree_budget, nullptr,
                             common_tree_noise_of(common_sampler_get(slot.sampler)) });
    }

    bool has_walked = false;

    const auto guarded = [&](server_tree_slot & slot, const auto & body) {
        try {
            body();
        } catch (const std::exception & e) {
            slot.error = std::string("got exception: ") + e.what();
        }
    };

    const auto sample = [&](size_t i, int32_t row) {
        llama_token token = LLAMA_TOKEN_NULL;

        has_walked = true;
        guarded(slots[i], [&] { token = common_sampler_sample(slots[i].sampler, ctx, row); });
        return token;
    };

    const auto emit = [&](size_t i, int32_t row, llama_token token) {
        server_tree_slot & slot = slots[i];

        slot.tokens.push_back(std::exchange(slot.sampled, token));
        if (slot.error.empty()) {
            guarded(slot, [&] { slot.has_stopped = !slot.accept(token, row); });
        }
        return slot.error.empty() && !slot.has_stopped;
    };

    std::string failure;
    try {
        if (!engine.round(requests, sample, emit, wait)) {
            return false;
        }
    } catch (const std::exception & e) {
        if (!has_walked) {
            throw;
        }
        failure = e.what();  // of a commit, so the walks say whose
    }

    for (size_t i = 0; i < slots.size(); ++i) {
        const common_tree_walk & walk = engine.get_walks()[i];

        // an answer that has ended is whole, even so
        slots[i].is_lost = walk.is_lost;
        if (walk.is_lost && !slots[i].has_stopped) {
            slots[i].error = failure;
        }
        if (!walk.path.empty()) {
            count(slots[i], walk);
        }
    }
    return true;
}

std::vector<llama_token_data> server_top_probabilities(llama_context * ctx,
                                                       int32_t         row,
                                                       size_t          n_top,
                                                       llama_token     token) {
    const llama_top_logits top = llama_get_top_logits_ith(ctx, row);

    std::vector<llama_token_data> result;

    const auto add = [&](llama_token id, float logit) {
        result.push_back({ id, logit, std::exp(logit - top.log_sum) });
    };

    for (int32_t i = 0; n_top <= (size_t) top.k && i < top.k; ++i) {
        add(top.tokens[i], top.logits[i]);
    }
    if (!result.empty() && std::none_of(result.begin(), result.end(), [&](auto & c) { return c.id == token; })) {
        add(token, llama_get_logits_ith(ctx, row)[token]);
    }
    return result;
}

static std::string source_name(common_speculative_type type) {
    const std::string name = common_speculative_type_to_str(type);

    return string_starts_with(name, "ngram")            ? "ngram" :
           type == COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE ? "draft" :
           type == COMMON_SPECULATIVE_TYPE_DRAFT_MTP    ? "mtp" :
           type == COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3 ? "eagle3" :
                                                          "dflash";
}

static size_t compute_bytes(const llama_context * ctx) {
    size_t n_bytes = 0;
    for (const auto & [buft, size] : llama_get_memory_breakdown(ctx)) {
        n_bytes += size.compute;
    }
    return n_bytes;
}

void server_speculation::describe(const common_params &      params,
                                  const common_tree_engine * engine,
                                  int32_t                    n_chain,
                                  llama_context *            ctx_tgt,
                                  llama_context *            ctx_dft) {
    server_speculation blank;
    blank.n_bytes = n_bytes;
    *this         = blank;

    if (engine) {
        mode       = "tree";
        budget     = params.speculative.tree.budget;
        budget_max = engine->budget_max();
        window     = params.speculative.tree.window;
        lookup     = params.speculative.tree.lookup;
        drafts     = engine->sources().contexts();

        for (size_t s = 0; s < engine->sources().size(); ++s) {
            sources.push_back(engine->sources().info(s).name);
        }
    } else if (n_chain > 0) {
        mode   = "chain";
        budget = budget_max = n_chain;
        drafts.assign(ctx_dft != nullptr, ctx_dft);

        for (const common_speculative_type type : params.speculative.types) {
            if (type != COMMON_SPECULATIVE_TYPE_NONE &&
                std::find(sources.begin(), sources.end(), source_name(type)) == sources.end()) {
                sources.push_back(source_name(type));
            }
        }
    }

    if (mode == "chain") {
        inexact = "chains are verified in ordinary batches";
    } else if (const char * reason = llama_tree_inexact(ctx_tgt)) {
        inexact = reason;
    } else if (!engine && params.sampling.backend_sampling) {
        inexact = "backend sampling is on";
    }

    target      = ctx_tgt;
    n_compute   = compute_bytes(ctx_tgt);
    n_allowance = common_tree_graph_bytes(params, ctx_tgt);
    n_fixed     = common_tree_target_bytes(params, ctx_dft ? llama_get_model(ctx_dft) : nullptr, ctx_tgt) - n_allowance;

    // a chain rolls a recurrent state back from snapshots, each as large as the state
    n_fixed +=
        llama_model_recurrent_size(llama_get_model(ctx_tgt)) * llama_n_rs_seq(ctx_tgt) * llama_n_seq_max(ctx_tgt);

    count({}, nullptr);
}

void server_speculation::count(std::vector<const server_prompt *> prompts, const server_prompt_cache * cache) {
    size_t total = n_fixed + std::max(n_compute + n_allowance, compute_bytes(target)) - n_compute;

    for (const llama_context * ctx : drafts) {
        for (const auto & [buft, size] : llama_get_memory_breakdown(ctx)) {
            total += size.total() - (llama_get_model(ctx) == llama_get_model(target) ? size.model : 0);
        }
    }

    if (cache) {
        for (const server_prompt_cache_state & state : cache->states) {
            prompts.push_back(&state.prompt);
            total += state.data.drft.size();
        }
    }

    std::set<const common_prompt_checkpoint *> seen;  // prompts share them
    for (const server_prompt * prompt : prompts) {
        for (const auto & checkpoint : prompt->checkpoints) {
            if (seen.insert(checkpoint.get()).second) {
                total += checkpoint->data_dft.size() + checkpoint->data_spec.size();
            }
        }
    }

    *n_bytes     = total;
    t_counted_ms = ggml_time_ms();
}

json server_speculation::to_json() const {
    json result = {
        { "mode", mode },       { "budget", budget },         { "budget_max", budget_max },
        { "lookup", lookup },   { "draft_window", window },   { "memory_bytes", n_bytes->load() },
        { "sources", sources }, { "exact", inexact.empty() },
    };
    if (budget == COMMON_TREE_BUDGET_AUTO) {
        result["budget"] = "auto";
    }
    return result;
}

std::string server_speculation::to_string() const {
    const double      mib   = *n_bytes / 1024.0 / 1024.0;
    const std::string names = string_join(sources, " + ");

    const std::string bits = inexact.empty() ? "; exact" : "; not exact to the bit: " + inexact;

    if (mode == "tree") {
        return string_format("trees, budget %s (at most %d nodes), from %s, draft window %d, %.0f MiB",
                             common_tree_budget_str(budget).c_str(), budget_max, names.c_str(), window, mib) +
               bits;
    }
    return (mode == "chain" ?
                string_format("chains of at most %d tokens, from %s, %.0f MiB", budget, names.c_str(), mib) :
                "off") +
           bits;
}
