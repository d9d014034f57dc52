#include "source.h"

#include "../src/llama-ext.h"
#include "log.h"

#include <algorithm>
#include <stdexcept>

common_tree_run common_tree_run::of_batch(llama_seq_id        seq_id,
                                          llama_pos           pos,
                                          int32_t             n,
                                          llama_pos           pos_end,
                                          const llama_token * tokens) {
    common_tree_run run = { seq_id, pos, pos_end, {}, {} };
    for (int32_t i = 0; i < n; ++i) {
        run.tokens.push_back(tokens ? tokens[i] : LLAMA_TOKEN_NULL);
        run.rows.push_back(i);
    }
    return run;
}

bool common_tree_env::has_type(common_speculative_type type) const {
    return std::find(params.types.begin(), params.types.end(), type) != params.types.end();
}

uint32_t common_tree_env::n_seq() const {
    return params.tree.n_seq > 0 ? params.tree.n_seq : llama_n_seq_max(ctx_tgt);
}

bool common_tree_env::on_gpu() const {
    size_t n_device = 0;
    size_t n_host   = 0;
    for (const auto & [buft, size] : llama_get_memory_breakdown(ctx_tgt)) {
        const bool is_cpu = !ggml_backend_buft_get_device(buft) || ggml_backend_buft_is_host(buft) ||
                            ggml_backend_dev_type(ggml_backend_buft_get_device(buft)) == GGML_BACKEND_DEVICE_TYPE_CPU;
        (is_cpu ? n_host : n_device) += size.model;
    }
    return n_device > n_host;
}

uint32_t common_tree_env::n_kv_step() const {
    return on_gpu() ? 1024 : 256;  // a GPU loses less on masked cells than on capturing its graphs again
}

std::vector<common_tree_source_ptr> common_tree_sources(const common_tree_env & env) {
    std::vector<common_tree_source_ptr> sources;

#define COMMON_TREE_SOURCE(name) sources.push_back(common_tree_source_##name(env));
#include "sources.def"
#undef COMMON_TREE_SOURCE

    sources.erase(std::remove(sources.begin(), sources.end(), nullptr), sources.end());

    if (sources.size() > COMMON_TREE_SOURCES_MAX) {
        throw std::invalid_argument(string_format("a tree has at most %zu sources", COMMON_TREE_SOURCES_MAX));
    }
    // a chain is one source's best guess
    while (env.params.tree.budget == 0 && sources.size() > 1) {
        if (sources.back()->info.name != std::string("lookup")) {
            LOG_WRN("the source '%s' is off: a chain has one source\n", sources.back()->info.name);
        }
        sources.pop_back();
    }
    return sources;
}
