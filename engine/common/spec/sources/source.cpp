#include "source.h"

#include "llama-tree.h"

#include <algorithm>
#include <stdexcept>

bool common_tree_env::on_gpu() const {
    const llama_model *   model     = llama_get_model(ctx_tgt);
    const llama_placement placement = llama_model_placement(model);

    return placement.n_bytes_device > placement.n_bytes_host && !llama_model_composes_trees(model);
}

uint32_t common_tree_env::n_kv_step() const {
    return on_gpu() ? 1024 : 256;  // such a GPU loses less on masked cells than on capturing its graphs again
}

std::vector<common_tree_source_ptr> common_tree_sources(const common_tree_env & env) {
    std::vector<common_tree_source_ptr> sources;

#define COMMON_TREE_SOURCE(name) sources.push_back(common_tree_source_##name(env));
#include "sources.def"

    sources.erase(std::remove(sources.begin(), sources.end(), nullptr), sources.end());

    if (sources.size() > COMMON_TREE_SOURCES_MAX) {
        throw std::invalid_argument(string_format("a tree has at most %zu sources", COMMON_TREE_SOURCES_MAX));
    }
    // a chain is one source's best guess
    if (env.plan().budget == 0 && sources.size() > 1) {
        sources.resize(1);
    }
    return sources;
}
