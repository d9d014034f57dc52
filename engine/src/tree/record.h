#pragma once

#include "ggml-tree.h"
#include "llama-arch.h"
#include "llama-memory.h"
#include "tree/composed/delta-net.h"

#include <string>
#include <vector>

class llama_memory_recurrent;
struct llama_cparams;

// What the Gated DeltaNet layers remember of a pending tree: one update per node. The sequences share one pool of
// nodes, see llama_memory_tree::place_of(). To the ops, each node of the pool begins a slot, which runs on into the next.
class llama_tree_record {
  public:
    static bool supports(llm_arch arch);

    // empty if the recurrent layers suit the ops
    static std::string refusal(const llama_model & model);

    // Empty unless a tensor split gives a device the value heads of keys that another holds. No pass can run then.
    static std::string split_fault(const llama_model & model);

    // whether the device has the ops of ggml-tree.h for a recurrent layer
    static bool runs_fused(const llama_model & model, int32_t il, ggml_backend_dev_t device);

    static size_t size(const llama_model & model, uint32_t n_nodes);

    // A layer uses the ops of ggml-tree.h if `fused` and its device has them, and composed/delta-net.h otherwise.
    llama_tree_record(llama_context & lctx, llama_memory_recurrent & recr, uint32_t n_nodes, bool fused);

    // As ggml_gated_delta_net_tree(), on the trees of the graph's ubatch. Creates `topology` if it is null and needed.
    ggml_tensor * build_layer(const llm_graph_context & graph,
                              ggml_tensor *&            topology,
                              int32_t                   il,
                              ggml_tensor *             x,
                              ggml_tensor *             alpha,
                              ggml_tensor *             beta) const;

    // Replays the path, which ends at pos_last, on the sequence's state. Does not wait for the device.
    bool commit(llama_seq_id seq_id, const std::vector<int32_t> & path, llama_pos pos_last);

    bool is_composed() const { return composed != nullptr; }

    std::map<ggml_backend_buffer_type_t, size_t> memory_breakdown() const { return bufs.memory_breakdown(); }

  private:
    struct layer {
        ggml_gdn_tree_layer tensors = {};
        ggml_backend_t      backend = nullptr;  // that holds the state and the record; null if the layer is composed
    };

    // the row that holds the sequence's state now, -1 for an empty sequence
    int32_t state_row(llama_seq_id seq_id) const;

    std::vector<ggml_gdn_tree_span> spans(const llama_ubatch & ubatch) const;

    ggml_status replay(llama_seq_id seq_id, const ggml_gdn_tree_path & header, const std::vector<int32_t> & path);

    // The commit graph of the fused layers on one device. It bypasses the scheduler, so it disturbs no other graph.
    struct commit_graph {
        commit_graph(ggml_backend_t                           backend,
                     size_t                                   shard,
                     const std::vector<ggml_gdn_tree_layer> & layers,
                     ggml_tensor *                            path);

        ggml_context_ptr ctx;
        ggml_backend_t   backend;
        ggml_cgraph *    graph;
        ggml_tensor *    path;
    };

    const llama_cparams &    cparams;
    llama_memory_recurrent & recr;
    llama_memory_bufs        bufs;

    std::vector<layer>        layers;
    std::vector<commit_graph> graphs;

    std::unique_ptr<llama_tree_composed_commit> composed;

    std::vector<std::vector<int32_t>> uploads;  // by sequence; an asynchronous copy may still read one
};
