#pragma once

// A draft that guesses one token ahead per pass: an MTP head, EAGLE-3 or a small model.
//
// It reads accepted tokens along with the next round's root, in one pass. Each further pass adds a level. While the
// guesses form a chain they stay in its cache. Once they branch, or where a few tokens more cost nothing, each level
// decodes all of them again as a tree and drops it, which also suits a draft with a recurrent state.

#include "cache.h"

class common_tree_stepwise : public common_tree_source, public common_tree_cache {
  public:
    static constexpr int32_t N_PASS_MAX = 64;  // entries of one sequence in a round's pass

    std::vector<common_tree_lattice> propose(const std::vector<common_tree_anchor> & anchors) override;

    void expand(const std::vector<common_tree_frontier> & frontiers) override;
    void observe(const std::vector<common_tree_run> & runs, common_tree_phase phase) override;

    common_tree_cache * cache() override { return this; }

    void remove(llama_seq_id seq_id, llama_pos p0, llama_pos p1) override;
    void shift(llama_seq_id seq_id, llama_pos p0, llama_pos p1, llama_pos delta) override;
    void save(llama_seq_id seq_id, common_tree_bytes & out) override;
    void load(llama_seq_id seq_id, std::string_view & in) override;

  protected:
    // A head takes, with each token, the hidden state at the token before: the target's, or along a guess its own.
    struct head {
        size_t n_state     = 0;      // 0 for a model that takes tokens alone
        bool   as_embd     = false;  // the state is the entry's embedding, not its state
        bool   all_outputs = false;  // the graph gives a state per entry only if each is an output
        bool   reads_first = false;  // the text's first token is read, with a state of zeros
    };

    common_tree_stepwise(const char * name, const common_tree_env & env, llama_context * ctx, const head & kind);

    // the target's states at the run's tokens, one after the other
    virtual std::vector<float> read_states(const common_tree_run & /*run*/) { return {}; }

  private:
    struct entry {
        llama_token        token;
        llama_pos          pos;
        std::vector<float> state;

        // of a node
        int32_t            parent    = -1;
        std::vector<float> state_out = {};
    };

    struct sequence {
        std::vector<entry> backlog;  // text that the draft has not read yet

        llama_pos          pos_state = -1;
        std::vector<float> state;  // the target's, at that position

        std::vector<entry> nodes;         // of this round, one per row of the lattice
        size_t             n_cached = 0;  // the first of them are in the cache, as a chain
    };

    struct growth {
        llama_seq_id          seq_id;
        common_tree_lattice * lattice;  // lacks the rows of the newest nodes
    };

    // null if it is not known
    const float * state_before(const sequence & s, llama_pos pos) const;

    bool is_chain(const sequence & s) const;

    int32_t add(llama_seq_id seq_id, const entry & e, bool output);

    // Both put the backlog and the nodes in the pass, and return the place that node 0 has or would have there.
    int32_t add_chain(const growth & g);
    int32_t add_tree(const growth & g);

    void flush(llama_seq_id seq_id);
    void step(const std::vector<growth> & growths);

    const head    kind;
    const int32_t n_vocab;
    const bool    is_recurrent;
    const bool    has_trees;

    const std::vector<float> zeros;

    std::vector<sequence> sequences;
};
