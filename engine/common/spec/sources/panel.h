#pragma once

// The sources of one engine. Nothing that goes wrong in one leaves this class: the source forgets, and the log says why.

#include "cache.h"

#include <functional>

class common_tree_panel {
  public:
    common_tree_panel(const common_tree_env & env, std::vector<common_tree_source_ptr> sources);

    size_t size() const { return members.size(); }

    const common_tree_source::traits & info(size_t s) const { return members[s].source->info; }

    // null for a source without one
    llama_context * context(size_t s) const;

    // of the sources that have one, the draft's first
    std::vector<llama_context *> contexts() const;

    // One source's part in a round, as in common_tree_source. All candidates are tokens of the target.

    std::vector<common_tree_lattice> propose(size_t s, const std::vector<common_tree_anchor> & anchors);

    bool expand(size_t s, const std::vector<common_tree_frontier> & frontiers);
    void observe(size_t s, const std::vector<common_tree_run> & runs, common_tree_phase phase);
    void learn(size_t s, llama_seq_id seq_id, const llama_tokens & sampled);

    // all sources go back to what they expected of a text before they had seen one
    void unlearn();

    void predict(llama_seq_id seq_id, const llama_tokens & tokens);

    // Do for all sources what is done to the target's sequence.

    void begin(llama_seq_id seq_id);
    void remove(llama_seq_id seq_id, llama_pos p0, llama_pos p1);
    void shift(llama_seq_id seq_id, llama_pos p0, llama_pos p1, llama_pos delta);
    void copy(llama_seq_id from, llama_seq_id to);

    // Empty if no source has a cache. Otherwise a tag, then two fields per source: its name and its state.
    common_tree_bytes save(llama_seq_id seq_id, common_tree_bytes out = {});  // only out's room is used

    // whether save() has written this
    static bool is_state(std::string_view state);

    // A source whose part is missing or unfit starts empty; the result is then false. Ignores all but states.
    bool load(llama_seq_id seq_id, std::string_view state);

    // the same for the state of the draft's context alone, as llama_state_seq_get_data() wrote it
    bool load_context(llama_seq_id seq_id, std::string_view state);

  private:
    struct member {
        common_tree_source_ptr source;
        int32_t                n_failures = 0;  // since its last proposal
    };

    // false if the source has failed, now or for good
    bool guard(member & m, const std::function<void(common_tree_source &)> & body);

    void guard_caches(const std::function<void(common_tree_cache &)> & body);
    bool guard_load(member & m, llama_seq_id seq_id, const std::function<void(common_tree_cache &)> & body);

    void drop_foreign(common_tree_lattice & lattice, size_t first_row) const;

    const int32_t      n_vocab;
    const llama_seq_id n_seq;

    std::vector<member> members;
};
