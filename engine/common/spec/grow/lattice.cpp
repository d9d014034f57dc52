#include "lattice.h"

#include <algorithm>
#include <utility>

const common_tree_lattice::candidate * common_tree_lattice::row::find(llama_token token) const {
    const auto it =
        std::find_if(candidates.begin(), candidates.end(), [&](const auto & c) { return c.token == token; });

    return it == candidates.end() ? nullptr : &*it;
}

common_tree_lattice::candidate * common_tree_lattice::row::find(llama_token token) {
    return const_cast<candidate *>(std::as_const(*this).find(token));
}

std::vector<llama_token> common_tree_lattice::best_chain() const {
    std::vector<llama_token> tokens;
    for (int32_t r = rows.empty() ? NONE : 0; r >= 0 && !rows[r].candidates.empty(); r = rows[r].candidates[0].next) {
        tokens.push_back(rows[r].candidates[0].token);
    }
    return tokens;
}

int32_t common_tree::child(int32_t parent, llama_token token) const {
    for (int32_t i = parent + 1; i < (int32_t) nodes.size(); ++i) {
        if (nodes[i].parent == parent && nodes[i].token == token) {
            return i;
        }
    }
    return -1;
}
