#pragma once

#include "ggml-tree.h"
#include "llama-batch.h"
#include "llama-cparams.h"
#include "llama-kv-cache.h"
#include "llama-memory.h"

#include <array>
#include <memory>
#include <string>
#include <vector>

class llama_kv_cache_iswa;
class llama_memory_hybrid;
class llama_tree_record;

// The pending trees of a context's memory. See llama-tree.h.
//
// A tree's nodes take ordinary KV cells, and a commit frees those off the path. The recurrent memory does not see the
// tree at all until the commit, so its cells can move freely in between.
class llama_memory_tree {
  public:
    // empty if the memory can hold trees
    static std::string refusal(const llama_model & model);
    static std::string refusal(const llama_context & lctx);

    // see llama_model_composes_trees()
    static bool composes(const llama_model & model);

    llama_memory_tree(llama_context & lctx, uint32_t n_nodes, bool fused);
    ~llama_memory_tree();

    const bool fused;  // false after llama_tree_reserve_composed()

    // whether any layer runs on composed ops for a reason that llama_tree_inexact() has not seen
    bool is_composed() const;

    bool is_pending(llama_seq_id seq_id) const { return trees[seq_id].pending; }

    // where the record keeps the root of the sequence's tree; the other nodes follow it
    int32_t place_of(llama_seq_id seq_id) const { return trees[seq_id].place; }

    // The cells of the full attention's cache before the root of the sequence's tree, in the order of their positions.
    const std::vector<int32_t> & context_cells(llama_seq_id seq_id);

    // Checks any batch against the pending trees, and a tree batch against the rules. `tree` may be null.
    static bool admit(llama_memory_tree * tree, const llama_batch_ext & batch);

    // as llama_memory_i::init_batch(), for an admitted tree batch
    llama_memory_context_ptr init_batch(const llama_batch_ext & batch, llama_batch_allocr & balloc);

    void set_pending(const llama_ubatch & ubatch);

    // for a memory that outlives this: drops all trees, and leaves no trace in the caches
    void release();

    // node -1 drops the tree
    bool commit(llama_seq_id seq_id, int32_t node);

    // The following take a negative seq_id for all sequences.

    void drop(llama_seq_id seq_id);
    void drop_others(llama_seq_id seq_id);

    // before the memory changes or is saved: false, with an error that names `action`, if a tree is pending
    bool settled(llama_seq_id seq_id, const char * action);

    // before the memory removes a range: drops a tree whose root goes, and refuses to cut one elsewhere
    bool before_seq_rm(llama_seq_id seq_id, llama_pos p0, llama_pos p1);

    // null for a model without recurrent layers
    const llama_tree_record * get_record() const { return record.get(); }

  private:
    struct seq_tree {
        bool                 pending = false;
        llama_pos            pos     = 0;  // of the root
        int32_t              place   = 0;  // of the root, among the reserved nodes
        std::vector<int32_t> parent;

        std::vector<std::vector<uint32_t>> cells;  // by cache, then by node
    };

    // as the trees of `ubatches` would take them, or empty if the cache has no room
    llama_kv_cache::slot_info_vec_t prepare(llama_kv_cache & kv, const std::vector<llama_ubatch> & ubatches);

    // the sequence's cells may change behind the back of context_cells()
    void forget(llama_seq_id seq_id);

    // Where each tree of the batch goes among the reserved nodes, in the batch's order. Empty if there is no room.
    std::vector<int32_t> find_places(const llama_batch_ext & batch) const;

    std::string check(const llama_batch_ext & batch) const;

    const llama_cparams & cparams;
    const int32_t         n_reserved;

    llama_memory_hybrid * hybrid;  // the memory, if it is of this kind
    llama_kv_cache_iswa * iswa;

    std::vector<llama_kv_cache *> caches;  // that of full attention, then any with a sliding window

    std::unique_ptr<llama_tree_record> record;

    // by sequence
    std::vector<seq_tree>             trees;
    std::vector<std::vector<int32_t>> contexts;  // see context_cells(); empty where that has to look again

    std::array<llama_pos, LLAMA_MAX_SEQ> pos_roots;  // see llama_kv_cache::seq_pos_root
};
