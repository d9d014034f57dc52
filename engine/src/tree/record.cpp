#include "record.h"

#include "ggml-shards.h"
#include "llama-context.h"
#include "llama-impl.h"
#include "llama-memory-recurrent.h"
#include "llama-model.h"
#include "memory.h"

#include <algorithm>
#include <cstring>

static constexpr int64_t N_SPAN   = sizeof(ggml_gdn_tree_span) / sizeof(int32_t);
static constexpr int64_t N_HEADER = sizeof(ggml_gdn_tree_path) / sizeof(int32_t);

static int64_t node_size(const llama_hparams & hparams) {
    return ggml_gdn_tree_get_layout(hparams.ssm_d_state, hparams.ssm_n_group, hparams.ssm_dt_rank).size;
}

static ggml_gdn_tree_layer make_layer(const llama_model & model,
                                      int32_t             il,
                                      ggml_tensor *       conv_state,
                                      ggml_tensor *       state,
                                      ggml_tensor *       record) {
    return {
        /*.conv_w      =*/model.layers[il].ssm_conv1d,
        /*.dt_bias     =*/model.layers[il].ssm_dt,
        /*.a           =*/model.layers[il].ssm_a,
        /*.conv_state  =*/conv_state,
        /*.state       =*/state,
        /*.record      =*/record,
        /*.n_head_k    =*/(int32_t) model.hparams.ssm_n_group,
        /*.interleaved =*/model.arch == LLM_ARCH_QWEN3NEXT,
        /*.eps         =*/model.hparams.f_norm_rms_eps,
    };
}

static ggml_context_ptr make_context(size_t n_tensors) {
    const size_t size = n_tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(n_tensors, false);

    return ggml_context_ptr(ggml_init({ size, nullptr, /*.no_alloc =*/true }));
}

bool llama_tree_record::supports(llm_arch arch) {
    return arch == LLM_ARCH_QWEN35 || arch == LLM_ARCH_QWEN35MOE || arch == LLM_ARCH_QWEN3NEXT;
}

std::string llama_tree_record::refusal(const llama_model & model) {
    const llama_hparams & hparams = model.hparams;

    for (uint32_t il = 0; supports(model.arch) && il < hparams.n_layer(); ++il) {
        if (!hparams.is_recr(il)) {
            continue;
        }

        const llama_layer & weights = model.layers[il];
        for (const ggml_tensor * t : { weights.ssm_conv1d, weights.ssm_dt, weights.ssm_a }) {
            if (!t || t->type != GGML_TYPE_F32) {
                return format("trees need the convolution and the gates of layer %u in F32", il);
            }
        }
        if (hparams.ssm_d_conv < 2 || hparams.ssm_d_conv > GGML_TREE_MAX_CONV) {
            return format("trees do not support a convolution of width %u", hparams.ssm_d_conv);
        }
    }
    return {};
}

std::string llama_tree_record::split_fault(const llama_model & model) {
    for (uint32_t il = 0; supports(model.arch) && !model.no_alloc() && il < model.hparams.n_layer(); ++il) {
        ggml_tensor * conv = model.layers[il].ssm_conv1d;
        ggml_tensor * a    = model.layers[il].ssm_a;

        for (size_t i = 0; conv && a && i < ggml_backend_dev_n_shards(model.dev_layer(il)); ++i) {
            if (ggml_tensor_shard(conv, i)->ne[1] * a->ne[0] != ggml_tensor_shard(a, i)->ne[0] * conv->ne[1]) {
                return format("the %u key heads and %u value heads of layer %u cannot be split in the same shares",
                              model.hparams.ssm_n_group, model.hparams.ssm_dt_rank, il);
            }
        }
    }
    return {};
}

size_t llama_tree_record::size(const llama_model & model, uint32_t n_nodes) {
    size_t n_layers = 0;
    for (uint32_t il = 0; supports(model.arch) && il < model.hparams.n_layer(); ++il) {
        n_layers += model.hparams.is_recr(il);
    }
    return n_layers * n_nodes * node_size(model.hparams) * sizeof(float);
}

bool llama_tree_record::runs_fused(const llama_model & model, int32_t il, ggml_backend_dev_t device) {
    const ggml_context_ptr ctx = make_context(5);

    const auto floats = [&](int64_t n) {
        return ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, n);
    };

    const ggml_gdn_tree_layer layer = make_layer(model, il, floats(model.hparams.n_embd_r()),
                                                 floats(model.hparams.n_embd_s()), floats(node_size(model.hparams)));

    ggml_tensor * path = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, N_HEADER + 1);

    return ggml_backend_dev_supports_op(device, ggml_gated_delta_net_commit(ctx.get(), &layer, path));
}

static ggml_backend_t backend_of(ggml_backend_sched_t sched, ggml_backend_buffer_type_t buft) {
    // the CPU backend is the last, and takes the host buffers that a GPU or BLAS could also read
    for (int i = ggml_backend_sched_get_n_backends(sched) - 1; i >= 0; --i) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(sched, i);
        if (ggml_backend_get_default_buffer_type(backend) == buft) {
            return backend;
        }
    }
    return nullptr;
}

llama_tree_record::commit_graph::commit_graph(ggml_backend_t                           backend,
                                              size_t                                   shard,
                                              const std::vector<ggml_gdn_tree_layer> & layers,
                                              ggml_tensor *                            path) :
    ctx(make_context(4 * layers.size() + 1)),
    backend(ggml_backend_shard(backend, shard)),
    graph(ggml_new_graph_custom(ctx.get(), 4 * layers.size() + 1, false)),
    path(ggml_tensor_shard(path, shard)) {
    for (const ggml_gdn_tree_layer & whole : layers) {
        ggml_gdn_tree_layer part = whole;

        for (ggml_tensor ** t : { &part.conv_w, &part.dt_bias, &part.a, &part.conv_state, &part.state, &part.record }) {
            *t = ggml_tensor_shard(*t, shard);
        }
        part.n_head_k = whole.n_head_k * part.a->ne[0] / whole.a->ne[0];

        if (part.n_head_k > 0) {
            ggml_tensor * op = ggml_gated_delta_net_commit(ctx.get(), &part, this->path);

            ggml_backend_view_init(op);
            ggml_build_forward_expand(graph, op);
        }
    }
}

llama_tree_record::llama_tree_record(llama_context &          lctx,
                                     llama_memory_recurrent & recr,
                                     uint32_t                 n_nodes,
                                     bool                     fused) :
    cparams(lctx.get_cparams()),
    recr(recr),
    bufs(lctx.get_model().no_alloc()),
    layers(recr.s_l.size()),
    uploads(lctx.n_seq_max()) {
    const llama_model & model   = lctx.get_model();
    const size_t        n_layer = layers.size();

    std::vector<ggml_gdn_tree_layer> composed_layers;

    for (size_t first = 0; first < n_layer; ++first) {
        if (!recr.s_l[first] || layers[first].tensors.record) {
            continue;
        }

        ggml_backend_buffer_type_t buft = ggml_backend_buffer_get_type(recr.s_l[first]->buffer);

        ggml_backend_t backend = backend_of(lctx.get_sched(), buft);
        if (!fused || !backend || !runs_fused(model, first, ggml_backend_get_device(backend))) {
            backend = nullptr;
        }

        ggml_context_ptr ctx  = make_context(n_layer + 1);
        ggml_tensor *    path = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, N_HEADER + GGML_TREE_MAX_NODES);

        std::vector<ggml_gdn_tree_layer> here;

        for (size_t il = first; il < n_layer; ++il) {
            if (!recr.s_l[il] || ggml_backend_buffer_get_type(recr.s_l[il]->buffer) != buft) {
                continue;
            }

            // the composed ops write their padding to one more
            ggml_tensor * record =
                ggml_new_tensor_3d(ctx.get(), GGML_TYPE_F32, node_size(model.hparams), 1, n_nodes + !backend);
            ggml_format_name(record, "tree_record_l%zu", il);

            layers[il] = { here.emplace_back(make_layer(model, il, recr.r_l[il], recr.s_l[il], record)), backend };
        }

        ggml_backend_buffer_t buf = bufs.emplace(std::move(ctx), buft, "tree record");

        if (!backend) {
            composed_layers.insert(composed_layers.end(), here.begin(), here.end());
        } else if (!model.no_alloc()) {
            for (size_t i = 0; i < ggml_backend_dev_n_shards(ggml_backend_get_device(backend)); ++i) {
                graphs.emplace_back(backend, i, here, path);
            }
        }

        LLAMA_LOG_INFO("%s: %10s tree record size = %8.2f MiB (%u nodes, %s ops)\n", __func__,
                       ggml_backend_buffer_name(buf), ggml_backend_buffer_get_size(buf) / 1024.0 / 1024.0, n_nodes,
                       backend ? "fused" : "composed");
    }

    if (!composed_layers.empty()) {
        composed = std::make_unique<llama_tree_composed_commit>(lctx, composed_layers);
    }
}

namespace {

class llm_graph_input_topology : public llm_graph_input_i {
  public:
    llm_graph_input_topology(llama_tree_spans_fn spans, ggml_tensor * topology) :
        spans(std::move(spans)),
        topology(topology) {}

    void set_input(const llama_ubatch * ubatch) override {
        const auto & parent = ubatch->data->parent;
        const auto   trees  = spans(*ubatch);

        const size_t n_bytes = trees.size() * sizeof(trees[0]);

        ggml_backend_tensor_set(topology, trees.data(), 0, n_bytes);
        ggml_backend_tensor_set(topology, parent.data(), n_bytes, parent.size() * sizeof(parent[0]));
    }

    // the numbers of tokens and of sequences, which size the input, are compared already
    bool can_reuse(const llm_graph_params &) override { return true; }

  private:
    const llama_tree_spans_fn spans;
    ggml_tensor *             topology;
};

}  // namespace

ggml_tensor * llama_tree_record::build_layer(const llm_graph_context & graph,
                                             ggml_tensor *&            topology,
                                             int32_t                   il,
                                             ggml_tensor *             x,
                                             ggml_tensor *             alpha,
                                             ggml_tensor *             beta) const {
    const auto get_spans = [this](const llama_ubatch & ubatch) {
        return spans(ubatch);
    };

    if (!layers[il].backend) {
        return llama_tree_compose_layer(graph, get_spans, layers[il].tensors, x, alpha, beta);
    }

    if (!topology) {
        topology = ggml_new_tensor_1d(graph.ctx0, GGML_TYPE_I32, graph.ubatch.n_seqs_unq * N_SPAN + graph.n_tokens);
        ggml_set_input(topology);
        ggml_set_name(topology, "tree_topology");

        graph.res->add_input(std::make_unique<llm_graph_input_topology>(get_spans, topology));
    }

    ggml_tensor * result = ggml_gated_delta_net_tree(graph.ctx0, &layers[il].tensors, x, alpha, beta, topology);

    // anywhere else, the op would write to a copy of the record
    ggml_backend_sched_set_tensor_backend(graph.sched, result, layers[il].backend);

    return result;
}

std::vector<ggml_gdn_tree_span> llama_tree_record::spans(const llama_ubatch & ubatch) const {
    std::vector<ggml_gdn_tree_span> result;
    for (int32_t i = 0; i < (int32_t) ubatch.n_tokens; ++i) {
        if (ubatch.data->parent[i] < 0) {
            const llama_seq_id seq_id = ubatch.seq_id[i][0];
            result.push_back({ i, 0, state_row(seq_id), cparams.tree->place_of(seq_id) });
        }
        result.back().n_nodes++;
    }
    return result;
}

int32_t llama_tree_record::state_row(llama_seq_id seq_id) const {
    const int32_t tail = recr.cells[seq_id].tail;
    if (tail < 0 || recr.cells[tail].src < 0) {
        return -1;
    }
    return recr.rs_idx[seq_id] * recr.size + recr.cells[tail].src;
}

ggml_status llama_tree_record::replay(llama_seq_id                 seq_id,
                                      const ggml_gdn_tree_path &   header,
                                      const std::vector<int32_t> & path) {
    std::vector<int32_t> & upload = uploads[seq_id];
    upload.resize(N_HEADER);
    memcpy(upload.data(), &header, sizeof(header));
    upload.insert(upload.end(), path.begin(), path.end());

    ggml_status status = composed ? composed->run(header, path) : GGML_STATUS_SUCCESS;

    for (size_t i = 0; i < graphs.size() && status == GGML_STATUS_SUCCESS; ++i) {
        const commit_graph & cg = graphs[i];

        ggml_backend_tensor_set_async(cg.backend, cg.path, upload.data(), 0, upload.size() * sizeof(int32_t));
        status = ggml_backend_graph_compute_async(cg.backend, cg.graph);
    }
    return status;
}

bool llama_tree_record::commit(llama_seq_id seq_id, const std::vector<int32_t> & path, llama_pos pos_last) {
    auto &        cells  = recr.cells;
    const int32_t tail   = cells[seq_id].tail;
    const bool    is_own = tail >= 0 && cells[tail].seq_id.size() == 1;

    // a new or shared state goes to a free cell; there is one, since each sequence could have its own
    const int32_t cell =
        is_own ? tail :
                 std::find_if(cells.begin(), cells.end(), [](const auto & c) { return c.is_empty(); }) - cells.begin();
    GGML_ASSERT(cell < (int32_t) cells.size());

    const ggml_gdn_tree_path header = { state_row(seq_id), cell, cparams.tree->place_of(seq_id),
                                        (int32_t) path.size() };

    if (const ggml_status status = replay(seq_id, header, path); status != GGML_STATUS_SUCCESS) {
        LLAMA_LOG_ERROR("%s: %s; the state of sequence %d is lost\n", __func__, ggml_status_to_string(status), seq_id);
        return false;
    }

    if (!is_own) {
        if (tail >= 0) {
            cells[tail].seq_id.erase(seq_id);
        }
        cells[cell].seq_id.insert(seq_id);
        cells[seq_id].tail = cell;
        recr.used++;
    }

    cells[cell].pos    = pos_last;
    cells[cell].src    = cell;
    cells[cell].rs_max = 0;
    recr.set_rs_idx(seq_id, 0);

    return true;
}
