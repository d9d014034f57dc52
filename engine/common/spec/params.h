#pragma once

// The settings of tree speculation: common_params_speculative::tree.

#include <cstdint>

#define COMMON_TREE_BUDGET_AUTO -1
#define COMMON_TREE_VOCAB_AUTO  -1

// what the draft's context runs
enum class common_tree_draft_kind {
    DFLASH,  // or DFlash2
    MTP,
    EAGLE3,
    MODEL,  // an ordinary language model
    CHAIN,  // one that only upstream's drivers run, such as DSpark
};

struct common_params_speculative_tree {
    int32_t budget      = COMMON_TREE_BUDGET_AUTO;  // drafted nodes per round, root not counted; 0 drafts a chain
    int32_t n_depth_max = INT32_MAX;                // --spec-draft-n-max, if it is given
    int32_t window      = 4096;                     // positions that a draft keeps
    int32_t n_seq       = 0;                        // sequences that speculate, 0 for all of the target's
    int32_t n_vocab     = COMMON_TREE_VOCAB_AUTO;   // the first tokens, which a draft scores; 0 for all
    bool    lookup      = true;                     // add continuations of repeated text to the tree

    bool budget_is_set = false;

    // see common_tree_setup()
    bool                   enabled        = false;
    bool                   has_own_chains = true;   // whether the program can leave chains to upstream's drivers
    bool                   rolls_back     = false;  // the engine runs, on a target that refuses trees
    common_tree_draft_kind draft_kind     = common_tree_draft_kind::DFLASH;

    int32_t budget_max() const {
        if (budget != COMMON_TREE_BUDGET_AUTO) {
            return budget;
        }
        // without a tree flag, --spec-draft-n-max keeps its meaning: the most tokens that a round drafts
        return budget_is_set || n_depth_max > 63 ? 63 : n_depth_max;
    }

    // whether a recurrent target needs no snapshots
    bool commits_trees() const { return enabled && !rolls_back; }
};
