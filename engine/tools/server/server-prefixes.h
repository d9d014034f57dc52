#pragma once

// Any earlier prompt serves a later one, up to where they part: from any slot, from the prompt cache, or from disk.

#include "server-reading.h"
#include "states/disk.h"

class common_tree_panel;

// a slot's own part; it lasts for one task
struct server_prefix_search {
    int  id_task  = -1;
    bool is_done  = false;
    bool is_early = false;  // another slot is still reading the start of its prompt

    std::vector<int32_t> partings;  // see common_prompt_outline
};

struct server_prefix_slot {
    enum class stage { STARTING, READING, OTHER };

    llama_seq_id           id;
    stage                  now;
    const server_task *    task;
    server_prompt &        prompt;
    server_prefix_search & search;
};

class server_prefixes {
  public:
    struct contexts {
        llama_context *     target;
        llama_context *     draft;    // of upstream's chains, or null
        common_tree_panel * sources;  // of trees, or null

        int32_t n_swa;  // as for server_prompt::get_reuse()
    };

    // Throws if --cache-disk cannot be used. The cache may be null.
    server_prefixes(const common_params & params, const contexts & ctx, server_prompt_cache * cache);

    // null unless states are kept in files
    const common_state_namer * namer() const { return names ? &*names : nullptr; }

    // Before each step: gives the slots that start the longest prefix that there is, or has them wait for it.
    void serve(std::vector<server_prefix_slot> slots);

    // After a checkpoint was added: gives up those that are not worth their memory, and writes the others to disk.
    void settle(llama_seq_id id, const server_task & task, server_prompt & prompt, const common_checkpoint_plan & plan);

    // Writes a slot to disk as it stands: before it is lost, or after a task where the model needs no checkpoints.
    // `task` is its latest, or null.
    void keep(llama_seq_id id, const server_task * task, const server_prompt & prompt);

  private:
    // an earlier prompt, as it would serve a task
    struct offer {
        const server_prompt *       prompt = nullptr;
        const server_prefix_slot *  slot   = nullptr;
        server_prompt_cache_state * cached = nullptr;

        int32_t             n_shared = 0;
        server_prompt_reuse reuse    = {};
    };

    offer offer_of(const server_prefix_slot & to, const server_prompt & prompt, llama_pos pos_min) const;

    std::vector<offer> offers(const server_prefix_slot & to, const std::vector<server_prefix_slot> & slots) const;

    // the slot that is about to read more of this one's prompt than n_ready tokens, and how many
    std::pair<server_prefix_slot *, int32_t> leader(const server_prefix_slot &        slot,
                                                    std::vector<server_prefix_slot> & slots,
                                                    int32_t                           n_ready) const;

    void serve(server_prefix_slot & slot, std::vector<server_prefix_slot> & slots);

    // Each of these replaces the slot's state, and leaves it empty if it returns false.

    bool take(server_prefix_slot & slot, const offer & from);
    bool take(server_prefix_slot & slot, const common_prefix_names & text, const common_prefix_disk::match & found);

    bool share(llama_seq_id id, const offer & from);
    bool copy(llama_seq_id id, const offer & from);

    void clear(server_prefix_slot & slot);

    void explain(const server_prefix_slot & slot, const offer & closest, int32_t n_ready) const;

    common_prefix_names names_of(const server_tokens & tokens, const common_adapter_list & adapters) const;

    const contexts        ctx;
    server_prompt_cache * cache;

    const bool is_recurrent;
    const bool has_checkpoints;
    const bool shares_cells;

    bool has_shifted = false;  // some cells are no longer what reading their tokens would give

    std::optional<common_state_namer> names;
    std::optional<common_prefix_disk> disk;
};
