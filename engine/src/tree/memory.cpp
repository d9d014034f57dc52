#include "memory.h"

#include "llama-context.h"
#include "llama-impl.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-model.h"
#include "record.h"
#include "llama-tree.h"

#include <algorithm>
#include <bitset>
#include <map>
#include <set>
#include <typeinfo>

static_assert(LLAMA_TREE_MAX_NODES == GGML_TREE_MAX_NODES, "the limits must agree");

static constexpr llama_pos NO_ROOT = INT32_MAX;

static bool has_tree_ops(const llama_model & model, ggml_backend_dev_t device) {
    const ggml_context_ptr ctx(ggml_init({ 2 * ggml_tensor_overhead(), nullptr, /*.no_alloc =*/true }));

    bool runs = ggml_backend_dev_supports_op(
        device, ggml_top_logits(ctx.get(), ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, 256), 1));

    // a file with only an MTP head has none of these layers
    for (uint32_t il = 0; llama_tree_record::supports(model.arch) && il < model.hparams.n_layer(); ++il) {
        runs &= !model.layers[il].ssm_conv1d || llama_tree_record::runs_fused(model, il, device);
    }
    return runs;
}

bool llama_memory_tree::composes(const llama_model & model) {
    if (model.hparams.vocab_only || !llama_tree_record::refusal(model).empty()) {
        return false;
    }

    std::set<ggml_backend_dev_t> devices = { model.dev_output() };
    for (uint32_t il = 0; il < model.hparams.n_layer(); ++il) {
        devices.insert(model.dev_layer(il));
    }
    return std::any_of(devices.begin(), devices.end(), [&](auto device) { return !has_tree_ops(model, device); });
}

// the composed ops cannot follow a split of the heads or of the vocabulary
static std::string split_refusal(const llama_model & model) {
    if (model.split_mode() != LLAMA_SPLIT_MODE_TENSOR || model.devices.empty() ||
        has_tree_ops(model, model.devices[0].dev)) {
        return {};
    }
    return format("trees under split mode 'tensor' need ops that %s lacks",
                  ggml_backend_dev_name(model.devices[0].dev));
}

std::string llama_memory_tree::refusal(const llama_model & model) {
    const std::string arch = "architecture '" + model.arch_name() + "'";

    if (llm_arch_is_recurrent(model.arch)) {
        return "trees do not support the recurrent memory of " + arch;
    }
    if (llm_arch_is_hybrid(model.arch) && !llama_tree_record::supports(model.arch)) {
        return "trees do not support the hybrid memory of " + arch;
    }

    const std::string reason = llama_tree_record::refusal(model);

    return reason.empty() ? split_refusal(model) : reason;
}

std::string llama_memory_tree::refusal(const llama_context & lctx) {
    const llama_model &    model  = lctx.get_model();
    const llama_memory_i * memory = lctx.get_memory();
    const std::string      arch   = "architecture '" + model.arch_name() + "'";

    // an MTP head runs none of the trunk's layers, and EAGLE-3's encoder only prepares the decoder's inputs
    const bool is_head     = lctx.get_cparams().ctx_type == LLAMA_CONTEXT_TYPE_MTP;
    const bool has_encoder = llama_model_has_encoder(&model) && model.arch != LLM_ARCH_EAGLE3;

    if (std::string reason = is_head ? split_refusal(model) : refusal(model); !reason.empty()) {
        return reason;
    }
    if (!memory || !lctx.get_cparams().causal_attn || has_encoder) {
        return "trees need a causal decoder with a cache, which this context of " + arch + " is not";
    }
    const bool is_iswa = typeid(*memory) == typeid(llama_kv_cache_iswa);

    if (model.hparams.swa_type != LLAMA_SWA_TYPE_NONE && !is_iswa) {
        return "trees do not support the sliding-window cache of " + arch;
    }
    if (model.hparams.ple_n_heads > 0) {
        return "trees do not support the n-gram embeddings of " + arch;
    }
    if (typeid(*memory) != typeid(llama_kv_cache) && typeid(*memory) != typeid(llama_memory_hybrid) && !is_iswa) {
        return "trees do not support the sparse or compressed cache of " + arch;
    }
    return {};
}

llama_memory_tree::llama_memory_tree(llama_context & lctx, uint32_t n_nodes, bool fused) :
    fused(fused),
    cparams(lctx.get_cparams()),
    n_reserved(n_nodes),
    hybrid(dynamic_cast<llama_memory_hybrid *>(lctx.get_memory())),
    iswa(dynamic_cast<llama_kv_cache_iswa *>(lctx.get_memory())),
    trees(cparams.n_seq_max),
    contexts(cparams.n_seq_max) {
    pos_roots.fill(NO_ROOT);

    if (hybrid) {
        caches = { hybrid->get_mem_attn() };
        record = std::make_unique<llama_tree_record>(lctx, *hybrid->get_mem_recr(), n_nodes, fused);
    } else if (iswa) {
        caches = { iswa->get_base(), iswa->get_swa() };

        iswa->get_swa()->seq_pos_root = pos_roots.data();
    } else {
        caches = { static_cast<llama_kv_cache *>(lctx.get_memory()) };
    }
}

llama_memory_tree::~llama_memory_tree() = default;

void llama_memory_tree::release() {
    drop(-1);
    caches.back()->seq_pos_root = nullptr;
}

std::string llama_memory_tree::check(const llama_batch_ext & batch) const {
    if (cparams.embeddings || !cparams.causal_attn) {
        return "trees cannot be decoded while embeddings are on or attention is not causal";
    }

    std::bitset<LLAMA_MAX_SEQ> seen;

    int32_t root = -1;
    for (int32_t i = 0; i < (int32_t) batch.tokens.size(); ++i) {
        const auto & node = batch.tokens[i];

        if (!node.is_node || node.id == LLAMA_TOKEN_NULL || node.seq_ids.size() != 1) {
            return format("entry %d of a tree batch is not a token of one sequence with its parent set", i);
        }

        const llama_seq_id seq_id = *node.seq_ids.begin();

        if (seq_id < 0 || (size_t) seq_id >= trees.size()) {
            return format("entry %d is of sequence %d, but the context has %zu", i, seq_id, trees.size());
        }
        if (node.parent < 0) {
            const llama_pos pos_max = caches[0]->seq_pos_max(seq_id);
            if (seen[seq_id]) {
                return format("sequence %d has two roots", seq_id);
            }
            if (node.pos[0] <= pos_max || (pos_max >= 0 && node.pos[0] != pos_max + 1 && !batch.allows_gaps)) {
                return format("the root of sequence %d is at position %d, not at %d", seq_id, node.pos[0], pos_max + 1);
            }
            seen[seq_id] = true;
            root         = i;
        } else if (root < 0 || node.parent < root || node.seq_ids != batch.tokens[root].seq_ids) {
            return format("entry %d is not in the same run of one sequence as its parent %d", i, node.parent);
        } else if (node.pos[0] != batch.tokens[node.parent].pos[0] + 1) {
            return format("entry %d is at position %d, not one past its parent", i, node.pos[0]);
        }

        if ((uint32_t) (i - root) >= std::min<uint32_t>(LLAMA_TREE_MAX_NODES, cparams.n_ubatch)) {
            return format("the tree of sequence %d has more nodes than %d or than n_ubatch (%u)", seq_id,
                          LLAMA_TREE_MAX_NODES, cparams.n_ubatch);
        }
    }
    if (find_places(batch).empty()) {
        return format("these trees and the pending ones have more nodes than were reserved (%d)", n_reserved);
    }
    return {};
}

static int32_t tree_size_at(const llama_batch_ext & batch, size_t root) {
    int32_t n = 1;
    while (root + n < batch.tokens.size() && batch.tokens[root + n].parent >= 0) {
        n++;
    }
    return n;
}

std::vector<int32_t> llama_memory_tree::find_places(const llama_batch_ext & batch) const {
    std::map<int32_t, int32_t> taken;  // from where to where
    for (const seq_tree & tree : trees) {
        if (tree.pending) {
            taken[tree.place] = tree.place + tree.parent.size();
        }
    }

    std::vector<int32_t> places;
    for (size_t root = 0; root < batch.tokens.size();) {
        const int32_t n = tree_size_at(batch, root);

        int32_t place = 0;
        for (auto it = taken.begin(); it != taken.end() && it->first < place + n; ++it) {
            place = it->second;
        }
        if (place + n > n_reserved) {
            return {};
        }
        taken[places.emplace_back(place)] = place + n;
        root += n;
    }
    return places;
}

bool llama_memory_tree::admit(llama_memory_tree * tree, const llama_batch_ext & batch) {
    if (batch.has_tree) {
        const std::string error = tree ? tree->check(batch) : "a tree batch needs llama_tree_reserve() first";
        if (!error.empty()) {
            LLAMA_LOG_ERROR("%s: %s\n", __func__, error.c_str());
            return false;
        }
    }

    for (size_t i = 0; tree && i < batch.tokens.size(); ++i) {
        for (const llama_seq_id seq_id : batch.tokens[i].seq_ids) {
            // a tree's commit extends the list of cells, so there is nothing to forget
            const bool may_pass = batch.has_tree && !tree->is_pending(seq_id);

            if (seq_id >= 0 && !may_pass && !tree->settled(seq_id, "decode")) {
                return false;
            }
        }
    }
    return true;
}

llama_memory_context_ptr llama_memory_tree::init_batch(const llama_batch_ext & batch, llama_batch_allocr & balloc) {
    const int32_t n_tokens = batch.tokens.size();

    const auto seq_at = [&](int32_t i) {
        return *batch.tokens[i].seq_ids.begin();
    };

    // A ubatch takes whole trees, and no more nodes than have the same bits. Separate streams need them of one size and of consecutive sequences.
    std::vector<llama_ubatch> ubatches;

    balloc.split_reset();
    for (int32_t first = 0, end = 0; first < n_tokens; first = end) {
        std::vector<int32_t> parent;

        int32_t n_trees = 0;
        bool    equal   = true;
        while (end < n_tokens) {
            const int32_t n    = tree_size_at(batch, end);
            const bool    same = n == tree_size_at(batch, first);
            if (end + n - first > std::min<int32_t>(cparams.n_ubatch, LLAMA_TREE_MAX_NODES) ||
                (caches[0]->get_n_stream() > 1 && (!same || seq_at(end) != seq_at(first) + n_trees))) {
                break;
            }
            for (int32_t i = end; i < end + n; ++i) {
                parent.push_back(std::max(-1, batch.tokens[i].parent - end));
            }
            equal &= same;
            end += n;
            n_trees++;
        }

        ubatches.push_back(balloc.split_next(end - first, equal ? n_trees : 1));
        ubatches.back().data->parent = std::move(parent);
    }

    const std::vector<int32_t> places = find_places(batch);

    auto place = places.begin();
    for (const llama_ubatch & ubatch : ubatches) {
        for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
            seq_tree & tree = trees[ubatch.seq_id[i][0]];
            if (ubatch.data->parent[i] < 0) {
                tree       = {};
                tree.pos   = ubatch.pos[i];
                tree.place = *place++;
            }
            tree.parent.push_back(ubatch.data->parent[i]);
        }
    }

    std::vector<llama_kv_cache::slot_info_vec_t> sinfos;
    for (llama_kv_cache * kv : caches) {
        if (sinfos.emplace_back(prepare(*kv, ubatches)).empty()) {
            return std::make_unique<llama_kv_cache_context>(LLAMA_MEMORY_STATUS_FAILED_PREPARE);
        }
    }

    if (hybrid) {
        return std::make_unique<llama_memory_hybrid_context>(hybrid, std::move(sinfos[0]), std::move(ubatches));
    }
    if (iswa) {
        return std::make_unique<llama_kv_cache_iswa_context>(iswa, std::move(sinfos[0]), std::move(sinfos[1]),
                                                             std::move(ubatches));
    }
    return std::make_unique<llama_kv_cache_context>(caches[0], std::move(sinfos[0]), std::move(ubatches));
}

llama_kv_cache::slot_info_vec_t llama_memory_tree::prepare(llama_kv_cache &                  kv,
                                                           const std::vector<llama_ubatch> & ubatches) {
    // a later ubatch must not evict what an earlier one's tree needs if it is committed short
    const auto pos_pending = pos_roots;
    for (const llama_ubatch & ubatch : ubatches) {
        for (uint32_t s = 0; s < ubatch.n_seqs_unq; ++s) {
            pos_roots[ubatch.seq_id_unq[s]] = trees[ubatch.seq_id_unq[s]].pos;
        }
    }

    auto sinfos = kv.prepare(ubatches);
    pos_roots   = pos_pending;

    for (size_t u = 0; u < sinfos.size(); ++u) {
        for (uint32_t i = 0; i < ubatches[u].n_tokens; ++i) {
            auto & cells = trees[ubatches[u].seq_id[i][0]].cells;
            if (ubatches[u].data->parent[i] < 0) {
                cells.emplace_back();
            }
            cells.back().push_back(sinfos[u].idxs[i / sinfos[u].size()][i % sinfos[u].size()]);
        }
    }
    return sinfos;
}

void llama_memory_tree::set_pending(const llama_ubatch & ubatch) {
    for (uint32_t s = 0; s < ubatch.n_seqs_unq; ++s) {
        const llama_seq_id seq_id = ubatch.seq_id_unq[s];

        trees[seq_id].pending = true;
        pos_roots[seq_id]     = trees[seq_id].pos;
    }
}

bool llama_memory_tree::commit(llama_seq_id seq_id, int32_t node) {
    if (seq_id < 0 || (size_t) seq_id >= trees.size() || !trees[seq_id].pending) {
        LLAMA_LOG_ERROR("%s: sequence %d has no pending tree\n", __func__, seq_id);
        return false;
    }

    seq_tree & tree = trees[seq_id];

    if (node < -1 || node >= (int32_t) tree.parent.size()) {
        LLAMA_LOG_ERROR("%s: node %d is not in the tree of %zu nodes\n", __func__, node, tree.parent.size());
        return false;
    }

    std::vector<int32_t> path;
    for (int32_t i = node; i >= 0; i = tree.parent[i]) {
        path.push_back(i);
    }
    std::reverse(path.begin(), path.end());

    if (record && !path.empty() && !record->commit(seq_id, path, tree.pos + path.size() - 1)) {
        return false;
    }

    for (int32_t i = 0; i < (int32_t) tree.parent.size(); ++i) {
        for (size_t c = 0; c < caches.size() && !std::binary_search(path.begin(), path.end(), i); ++c) {
            caches[c]->cell_rm(seq_id, tree.cells[c][i]);
        }
    }

    for (size_t i = 0; i < path.size() && !contexts[seq_id].empty(); ++i) {
        contexts[seq_id].push_back(tree.cells[0][path[i]]);
    }

    tree.pending      = false;
    pos_roots[seq_id] = NO_ROOT;
    return true;
}

bool llama_memory_tree::is_composed() const {
    return !fused || (record && record->is_composed());
}

const std::vector<int32_t> & llama_memory_tree::context_cells(llama_seq_id seq_id) {
    std::vector<int32_t> & context = contexts[seq_id];

    if (context.empty()) {
        for (const auto & [pos, cell] : caches[0]->get_cells(seq_id).seq_pos_get(seq_id)) {
            if (pos < trees[seq_id].pos) {
                context.push_back(cell);
            }
        }
    }
    return context;
}

void llama_memory_tree::forget(llama_seq_id seq_id) {
    for (llama_seq_id s = 0; s < (llama_seq_id) trees.size(); ++s) {
        if (seq_id < 0 || seq_id == s) {
            contexts[s].clear();
        }
    }
}

void llama_memory_tree::drop(llama_seq_id seq_id) {
    forget(seq_id);

    for (llama_seq_id s = 0; s < (llama_seq_id) trees.size(); ++s) {
        if ((seq_id < 0 || seq_id == s) && trees[s].pending) {
            commit(s, -1);
        }
    }
}

void llama_memory_tree::drop_others(llama_seq_id seq_id) {
    for (llama_seq_id s = 0; s < (llama_seq_id) trees.size(); ++s) {
        if (s != seq_id) {
            drop(s);
        }
    }
}

bool llama_memory_tree::settled(llama_seq_id seq_id, const char * action) {
    forget(seq_id);

    for (llama_seq_id s = 0; s < (llama_seq_id) trees.size(); ++s) {
        if ((seq_id < 0 || seq_id == s) && trees[s].pending) {
            LLAMA_LOG_ERROR("cannot %s sequence %d while its tree is pending: call llama_tree_commit() first\n", action,
                            s);
            return false;
        }
    }
    return true;
}

bool llama_memory_tree::before_seq_rm(llama_seq_id seq_id, llama_pos p0, llama_pos p1) {
    for (llama_seq_id s = 0; s < (llama_seq_id) trees.size(); ++s) {
        if ((seq_id < 0 || seq_id == s) && trees[s].pending) {
            if (p0 > trees[s].pos || (p1 >= 0 && p1 <= trees[s].pos)) {
                return settled(s, "remove a part of");
            }
        }
    }
    drop(seq_id);
    return true;
}
