// A small language model with the target's vocabulary.

#include "stepwise.h"

namespace {

struct source_draft : common_tree_stepwise {
    explicit source_draft(const common_tree_env & env) : common_tree_stepwise("draft", env, env.ctx_dft, {}) {}
};

}  // namespace

common_tree_source_ptr common_tree_source_draft(const common_tree_env & env) {
    return env.has_draft(common_tree_draft_kind::MODEL) ? std::make_unique<source_draft>(env) : nullptr;
}
