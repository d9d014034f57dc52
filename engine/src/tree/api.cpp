// The tree functions of llama-tree.h.

#include "llama-tree.h"

#include "llama-context.h"
#include "llama-impl.h"
#include "memory.h"
#include "llama-model.h"
#include "record.h"

#include <algorithm>

static const char * keep_reason(std::string reason) {
    static thread_local std::string kept;

    kept = std::move(reason);
    return kept.empty() ? nullptr : kept.c_str();
}

const char * llama_model_tree_refusal(const llama_model * model) {
    return keep_reason(llama_memory_tree::refusal(*model));
}

const char * llama_tree_refusal(const llama_context * ctx) {
    return keep_reason(llama_memory_tree::refusal(*ctx));
}

bool llama_model_composes_trees(const llama_model * model) {
    return llama_memory_tree::composes(*model);
}

size_t llama_model_tree_size(const llama_model * model, uint32_t n_nodes) {
    return llama_tree_record::size(*model, n_nodes);
}

size_t llama_model_recurrent_size(const llama_model * model) {
    const llama_hparams & hparams = model->hparams;

    size_t n_bytes = 0;
    for (uint32_t il = 0; il < hparams.n_layer(); ++il) {
        n_bytes += hparams.is_recr(il) ? sizeof(float) * (hparams.n_embd_r() + hparams.n_embd_s()) : 0;
    }
    return n_bytes;
}

void llama_context::tree_reserve(uint32_t n_nodes, bool fused) {
    if (cparams.tree) {
        synchronize();

        cparams.tree->release();
        cparams.tree = nullptr;
        memory->tree.reset();

        sched_need_reserve = true;  // a graph may point to the record
    }

    if (n_nodes > 0) {
        memory->tree = std::make_shared<llama_memory_tree>(*this, std::max(n_nodes, cparams.n_seq_max), fused);
        cparams.tree = memory->tree.get();
    }
}

static bool reserve(llama_context * ctx, uint32_t n_nodes, bool fused) {
    try {
        if (n_nodes > LLAMA_TREE_MAX_NODES * ctx->n_seq_max()) {
            throw std::runtime_error(format("%u trees cannot have %u nodes", ctx->n_seq_max(), n_nodes));
        }
        if (const char * reason = n_nodes > 0 ? llama_tree_refusal(ctx) : nullptr) {
            throw std::runtime_error(reason);
        }
        ctx->tree_reserve(n_nodes, fused);
        return true;
    } catch (const std::exception & err) {
        LLAMA_LOG_ERROR("llama_tree_reserve: %s\n", err.what());
        return false;
    }
}

bool llama_tree_reserve(llama_context * ctx, uint32_t n_nodes) {
    return reserve(ctx, n_nodes, true);
}

bool llama_tree_reserve_composed(llama_context * ctx, uint32_t n_nodes) {
    return reserve(ctx, n_nodes, false);
}

bool llama_batch_ext_set_parent(llama_batch_ext * batch, int32_t idx, int32_t parent) {
    if (idx < 0 || idx >= (int32_t) batch->tokens.size() || parent < -1 || parent >= idx) {
        return false;
    }

    batch->tokens[idx].is_node = true;
    batch->tokens[idx].parent  = parent;
    batch->has_tree            = true;

    return true;
}

void llama_batch_ext_allow_gaps(llama_batch_ext * batch) {
    batch->allows_gaps = true;
}

bool llama_tree_commit(llama_context * ctx, llama_seq_id seq_id, int32_t node) {
    llama_memory_tree * tree = ctx->get_cparams().tree;
    if (!tree) {
        LLAMA_LOG_ERROR("%s: the context has no trees, see llama_tree_reserve()\n", __func__);
        return false;
    }
    return tree->commit(seq_id, node);
}

bool llama_has_layer_inp(const llama_context * ctx, int32_t il) {
    const auto & inputs = ctx->get_gf_res_reserve()->t_layer_inp;

    return il >= 0 && (size_t) il < inputs.size() && inputs[il] != nullptr;
}

bool llama_model_has_mtp(const llama_model * model) {
    const llama_hparams & hparams = model->hparams;

    return hparams.n_layer_nextn > 0 && hparams.router_layer < 0 && hparams.n_layer() < model->layers.size() &&
           model->layers[hparams.n_layer()].nextn.eh_proj != nullptr;
}

llama_placement llama_model_placement(const llama_model * model) {
    const auto is_device = [](ggml_backend_dev_t device) {
        return device && ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU &&
               ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_ACCEL;
    };

    const int32_t n_blocks = llama_model_has_mtp(model) ? model->hparams.n_layer_all : model->hparams.n_layer();

    llama_placement placement = { n_blocks + 1, is_device(model->dev_output()), 0, 0 };

    for (int32_t il = 0; il < n_blocks; ++il) {
        placement.n_layers_device += is_device(model->dev_layer(il));
    }
    for (const auto & [name, t] : model->tensors_by_name) {
        if (t->buffer && (t == model->output || name.rfind("blk.", 0) == 0)) {
            ggml_backend_buffer_type_t buft = ggml_backend_buffer_get_type(t->buffer);

            const bool on_device = !ggml_backend_buft_is_host(buft) && is_device(ggml_backend_buft_get_device(buft));

            (on_device ? placement.n_bytes_device : placement.n_bytes_host) += ggml_nbytes(t);
        }
    }
    return placement;
}
