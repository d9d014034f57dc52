#pragma once

// A source guesses how a text goes on. It is advice: it may throw, forget or miss tokens, and only the speed changes.

#include "spec/grow/lattice.h"
#include "spec/plan.h"

#include <memory>

class common_tree_cache;

// consecutive tokens of one sequence that the target has just decoded
struct common_tree_run {
    llama_seq_id         seq_id;
    llama_pos            pos;
    llama_pos            pos_end;  // of the text as far as it is known; a window counts back from here
    llama_tokens         tokens;
    std::vector<int32_t> rows;  // in the target's last batch
};

enum class common_tree_phase {
    PROMPT,  // any batch outside a round
    ROUND,   // accepted paths: short and recurring
    PAUSE,   // the same, far from the source's next turn: it should spend no time on them
};

// where guesses are wanted: after a token that the target has not decoded yet
struct common_tree_anchor {
    llama_seq_id seq_id;
    llama_pos    pos;
    llama_token  token;

    const llama_token * history   = nullptr;  // the text before it, with LLAMA_TOKEN_NULL for an image's tokens
    int32_t             n_history = 0;

    common_tree_limits limits = { INT32_MAX };
};

// the candidates of one lattice whose next rows are wanted, at most COMMON_TREE_FRONTIER_MAX
struct common_tree_frontier {
    struct bud {
        int32_t     row;
        llama_token token;
    };

    llama_seq_id          seq_id;
    common_tree_lattice * lattice;
    std::vector<bud>      buds;
};

constexpr int32_t COMMON_TREE_FRONTIER_MAX = 4;

class common_tree_source {
  public:
    struct traits {
        const char * name;     // in reports and saved states
        int32_t      n_depth;  // the most tokens that it guesses ahead
        bool         is_free;  // it runs no model, so it is never paused

        bool shares_texts = false;  // it guesses from other requests too, for good
    };

    const traits info;

    explicit common_tree_source(const traits & info) : info(info) {}

    virtual ~common_tree_source() = default;

    // one lattice per anchor, empty where it has no guess
    virtual std::vector<common_tree_lattice> propose(const std::vector<common_tree_anchor> & anchors) = 0;

    // Appends the rows after candidates that the last propose() left OPEN, or closes them.
    virtual void expand(const std::vector<common_tree_frontier> & /*frontiers*/) {}

    virtual void observe(const std::vector<common_tree_run> & /*runs*/, common_tree_phase /*phase*/) {}

    // after observe(): the tokens that really followed the anchor of the last propose()
    virtual void learn(llama_seq_id /*seq_id*/, const llama_tokens & /*sampled*/) {}

    // the sequence starts a new request
    virtual void begin(llama_seq_id /*seq_id*/) {}

    // forgets what learn() has taught it
    virtual void unlearn() {}

    // what the caller expects the sequence to say, until the next call; empty for nothing
    virtual void predict(llama_seq_id /*seq_id*/, const llama_tokens & /*tokens*/) {}

    // what it remembers of each text, to be rewound, shifted and saved along with the target; null for nothing
    virtual common_tree_cache * cache() { return nullptr; }
};

using common_tree_source_ptr = std::unique_ptr<common_tree_source>;

// what a source is made from
struct common_tree_env {
    const common_params_speculative & params;  // with its plan

    llama_context * ctx_tgt;
    llama_context * ctx_dft;  // may be null

    const common_spec_plan & plan() const { return *params.plan; }

    bool     has_draft(const common_tree_drafter & kind) const { return ctx_dft && plan().drafter == &kind; }
    uint32_t n_seq() const { return plan().n_slots; }

    // mostly on a GPU that has our ops, where some idle work costs less than another graph
    bool on_gpu() const;

    // see llama_batch_ext_keep_graph()
    uint32_t n_kv_step() const;
};

// Each gives null unless the settings ask for that source, and throws if they ask for the impossible.
#define COMMON_TREE_SOURCE(name) common_tree_source_ptr common_tree_source_##name(const common_tree_env & env);
#include "sources.def"

// all that the settings ask for
std::vector<common_tree_source_ptr> common_tree_sources(const common_tree_env & env);
