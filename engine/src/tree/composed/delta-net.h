#pragma once

// The DeltaNet ops of ggml-tree.h, composed of ordinary ops, for the devices that lack them.
// The record has the same layout, but holds g in place of the decay exp(g), since a commit sums it.
// It is a pool, with one node to a slot, and its last node is spare.

#include "ggml-cpp.h"
#include "ggml-tree.h"

#include <functional>
#include <vector>

struct llama_context;
struct llm_graph_context;

// the spans of a tree ubatch, at the time when its inputs are set
using llama_tree_spans_fn = std::function<std::vector<ggml_gdn_tree_span>(const struct llama_ubatch &)>;

// as ggml_gated_delta_net_tree(), on the trees of the graph's ubatch
ggml_tensor * llama_tree_compose_layer(const llm_graph_context &   graph,
                                       const llama_tree_spans_fn & spans,
                                       const ggml_gdn_tree_layer & layer,
                                       ggml_tensor *               x,
                                       ggml_tensor *               alpha,
                                       ggml_tensor *               beta);

// ggml_gated_delta_net_commit() for several layers of one shape, which may be on different devices
class llama_tree_composed_commit {
  public:
    llama_tree_composed_commit(llama_context & lctx, const std::vector<ggml_gdn_tree_layer> & layers);

    ggml_status run(ggml_gdn_tree_path header, const std::vector<int32_t> & path);

  private:
    static constexpr int32_t N_STEP = 16;  // nodes per run of the graph

    void build(const ggml_gdn_tree_layer & layer);

    ggml_status step(const ggml_gdn_tree_path & header, const int32_t * nodes);

    ggml_context_ptr       ctx;
    ggml_backend_sched_ptr sched;
    ggml_cgraph *          gf;

    bool allocated = false;

    ggml_tensor * row_src;  // I32 [1]
    ggml_tensor * row_dst;  // I64 [1]
    ggml_tensor * keep;     // [1], 0 for an empty state
    ggml_tensor * records;  // I32 [N_STEP], padded with the last node's
    ggml_tensor * on_path;  // [N_STEP], 0 for padding
    ggml_tensor * below;    // [N_STEP, N_STEP], row i marks the path's nodes below node i
    ggml_tensor * columns;  // I32 [K - 1], the new window among the old columns and the nodes' inputs
};
