#include "build.h"

#include <deque>
#include <queue>

namespace {

// A node that could be added next. Each node of the tree has at most one: its best child that is not in the tree yet.
struct offer {
    double  prob;
    int32_t parent;
    int32_t rank;

    const common_tree_lattice::row * row;  // that follows the parent

    bool operator<(const offer & other) const { return prob != other.prob ? prob < other.prob : parent > other.parent; }
};

}  // namespace

common_tree common_tree_build(llama_token                              root,
                              const std::vector<common_tree_lattice> & lattices,
                              const common_tree_mixture &              mixture,
                              const common_tree_limits &               limits,
                              size_t                                   without,
                              const std::optional<common_tree_noise> & noise) {
    common_tree tree;

    std::priority_queue<offer>           offers;
    std::vector<offer>                   taken;  // their next siblings wait for the stem
    std::deque<common_tree_lattice::row> mixed;

    const auto offer_child = [&](int32_t parent, const common_tree_lattice::row * row, int32_t rank) {
        if (row && rank < limits.n_width && rank < (int32_t) row->candidates.size()) {
            if (const double prob = tree.nodes[parent].prob * row->candidates[rank].prob; prob > 0.0) {
                offers.push({ prob, parent, rank, row });
            }
        }
    };

    const auto add = [&](const common_tree::node & node) {
        tree.nodes.push_back(node);
        if (node.depth < limits.n_depth && (int32_t) tree.nodes.size() <= limits.n_nodes) {
            const common_tree_lattice::row * row = mixture.mix(lattices, node.rows, mixed.emplace_back());
            if (row && noise) {
                row = &(mixed.back() = mixture.foresight.apply(*row, *noise, node));
            }
            offer_child(tree.nodes.size() - 1, row, 0);
        }
    };

    common_tree::node node = { root };
    for (size_t s = 0; s < lattices.size(); ++s) {
        node.rows[s] = lattices[s].rows.empty() || s == without ? common_tree_lattice::NONE : 0;
    }
    add(node);

    while ((int32_t) tree.nodes.size() <= limits.n_nodes && !offers.empty()) {
        const offer best = offers.top();
        offers.pop();

        const common_tree::node & parent = tree.nodes[best.parent];

        node = { best.row->candidates[best.rank].token, best.parent, parent.depth + 1, best.prob };
        for (size_t s = 0; s < lattices.size(); ++s) {
            node.rows[s] = common_tree_lattice::NONE;
            if (parent.rows[s] >= 0) {
                const auto & row = lattices[s].rows[parent.rows[s]];
                const auto * own = row.find(node.token);

                node.rows[s] = own ? own->next : row.next_other;
                if (row.ignores_path()) {
                    node.drift =
                        own && own->raw > 0.0f ? 1.0f - (1.0f - parent.drift) * own->raw / row.candidates[0].raw : 1.0f;
                }
            }
        }

        taken.push_back(best);
        for (; !taken.empty() && (int32_t) tree.nodes.size() >= limits.n_stem; taken.pop_back()) {
            offer_child(taken.back().parent, taken.back().row, taken.back().rank + 1);
        }
        add(node);
    }

    return tree;
}
