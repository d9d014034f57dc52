#pragma once

// What sources propose, and the tree that grows from it.

#include "llama.h"

#include <array>
#include <vector>

constexpr size_t COMMON_TREE_SOURCES_MAX = 8;

// A row lists the candidates for one position, best first; row 0 follows the root.
// With DFlash all candidates of a row lead to the same next row. With the other sources each has its own.
struct common_tree_lattice {
    static constexpr int32_t NONE = -1;
    static constexpr int32_t OPEN = -2;  // a row that common_tree_source::expand() can add

    struct candidate {
        llama_token token;
        float       prob;         // given the path to it
        int32_t     next = NONE;  // the row that follows it
        float       raw  = 0.0f;  // the source's own figure, once prob is calibrated
    };

    struct row {
        std::vector<candidate> candidates;
        int32_t                next_other = NONE;  // the row that follows any other token

        bool is_untrained = false;  // its source has never learned to guess so far, and its figures mean something else

        bool ignores_path() const { return next_other != NONE; }

        // null if the row does not list the token
        const candidate * find(llama_token token) const;

        candidate * find(llama_token token);
    };

    std::vector<row> rows;

    // the tokens met by always taking the best candidate
    std::vector<llama_token> best_chain() const;
};

// a row of each source's lattice
using common_tree_cursors = std::array<int32_t, COMMON_TREE_SOURCES_MAX>;

struct common_tree {
    struct node {
        llama_token token;
        int32_t     parent = -1;
        int32_t     depth  = 0;
        double      prob   = 1.0;  // of the path from the root

        common_tree_cursors rows = {};  // for its children

        // How far the path has left the best candidates of rows that do not depend on it: from 0 to 1.
        float drift = 0.0f;
    };

    std::vector<node> nodes;  // the root first, and every node after its parent

    // -1 if there is none
    int32_t child(int32_t parent, llama_token token) const;
};

struct common_tree_limits {
    int32_t n_nodes;  // root not counted
    int32_t n_depth = INT32_MAX;
    int32_t n_width = INT32_MAX;  // children of a node; 1 gives a chain
    int32_t n_stem  = 0;          // the first nodes form a chain, so that the smallest trees are chains

    double prob_least = 0.0;  // a source need not follow a path that is less likely
};
