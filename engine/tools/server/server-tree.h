#pragma once

// The server's part of tree speculation: a round over its slots, and what it says about speculation.

#include "server-common.h"
#include "spec/plan.h"

#include <atomic>
#include <functional>
#include <memory>

class common_tree_engine;
struct server_prompt;
struct server_prompt_cache;
struct task_params;

// a generating slot, as a round sees it
struct server_tree_slot {
    llama_seq_id        id;
    llama_token         sampled;  // not in `tokens` yet
    int32_t             n_draft_max;
    const task_params & params;
    common_sampler *    sampler;

    server_tokens &         tokens;
    server_slot_stats &     stats;
    std::vector<uint64_t> & n_accepted_per_pos;

    // handles a token that was sampled from an output of the target; false on a stop condition
    std::function<bool(llama_token token, int32_t row)> accept;

    // what the round has made of it
    bool        has_stopped = false;
    bool        is_lost     = false;  // the target's memory no longer holds `tokens`
    std::string error       = {};     // this slot's alone
};

// One round for all the slots, in a pass of its own. `wait` runs the part that waits for the models.
// Returns false, having changed nothing, if the cache has no room.
bool server_tree_round(common_tree_engine &                                       engine,
                       llama_context *                                            ctx,
                       std::vector<server_tree_slot> &                            slots,
                       const std::function<void(const std::function<void()> &)> & wait);

// As get_token_probabilities(), from the logits that the device has reduced: the best n_top, and `token` among the rest.
// Empty if those do not reach.
std::vector<llama_token_data> server_top_probabilities(llama_context * ctx,
                                                       int32_t         row,
                                                       size_t          n_top,
                                                       llama_token     token);

// How many of the first n_max entries go into one pass, so that no slot's bits depend on the others: all that generate, or
// one slot's prompt.
template <typename Entry> int32_t server_pass_size(const Entry * entries, int32_t n_max) {
    int32_t n = 1;
    while (n < n_max && entries[n].is_prompt == entries[0].is_prompt &&
           (!entries[0].is_prompt || entries[n].id_slot == entries[0].id_slot)) {
        n++;
    }
    return n;
}

// for the lines at start, and for /props
struct server_speculation {
    std::string inexact;  // see common_spec_inexact()

    // After each load; logs what was chosen. has_chains says whether upstream's drivers have started.
    void describe(common_params              params,
                  const common_tree_engine * engine,
                  bool                       has_chains,
                  llama_context *            ctx_tgt,
                  llama_context *            ctx_dft);

    // Counts the memory again, for every copy of this object: at once if the slots are idle, else once a second.
    template <typename Slots> void recount(const Slots & slots, const server_prompt_cache * cache, bool are_idle) {
        if (is_on() && (are_idle || ggml_time_ms() > t_counted_ms + 1000)) {
            std::vector<const server_prompt *> prompts;
            for (const auto & slot : slots) {
                prompts.push_back(&slot.prompt);
            }
            count(std::move(prompts), cache);
        }
    }

    json to_json() const;

  private:
    bool is_on() const;

    size_t compute_bytes() const;

    void count(std::vector<const server_prompt *> prompts, const server_prompt_cache * cache);

    std::shared_ptr<const common_spec_plan> plan = std::make_shared<const common_spec_plan>();

    int32_t window = 0;
    bool    lookup = false;

    std::vector<llama_context *> contexts;  // of the drafts and the target

    size_t  n_compute    = 0;  // of those at start
    int64_t t_counted_ms = 0;

    std::shared_ptr<std::atomic<size_t>> n_bytes = std::make_shared<std::atomic<size_t>>(0);
};
