#include "graph-cache.h"

#include "llama-batch.h"
#include "llama-context.h"
#include "llama-model.h"
#include "llama-tree.h"

#include <algorithm>

llama_graph_cache::lease::lease(llama_graph_cache &      cache,
                                entry *                  e,
                                ggml_backend_sched_ptr & sched,
                                llm_graph_result_ptr &   res,
                                llm_graph_result *&      active) :
    cache(cache),
    e(e),
    sched(sched),
    res(res),
    active(active) {
    trade();
}

llama_graph_cache::lease::~lease() {
    trade();

    // The graph could not be allocated. Its scheduler is of no more use, and the others hold memory that is needed.
    if (e && !e->active) {
        cache.clear();
    }
}

void llama_graph_cache::lease::trade() {
    if (e) {
        std::swap(e->sched, sched);
        std::swap(e->res, res);
        std::swap(e->active, active);
    }
}

llama_graph_cache::entry & llama_graph_cache::get(const llama_ubatch & ubatch, uint32_t n_outputs, bool kv_unified) {
    std::vector<uint32_t> shape = { ubatch.n_tokens, ubatch.n_seqs,    ubatch.n_seqs_unq,
                                    n_outputs,       ubatch.is_tree(), ubatch.token != nullptr };
    if (ubatch.binds_seq_ids(kv_unified)) {
        shape.insert(shape.end(), ubatch.seq_id_unq, ubatch.seq_id_unq + ubatch.n_seqs_unq);
    }

    const auto found = std::find_if(entries.begin(), entries.end(), [&](const entry & e) { return e.shape == shape; });
    if (found != entries.end()) {
        entries.splice(entries.begin(), entries, found);
    } else {
        entries.emplace_front().shape = std::move(shape);
    }

    // the two latest always stay: a draft alternates between two shapes
    size_t n_bytes = 0;
    size_t n_kept  = 0;
    for (auto it = entries.begin(); it != entries.end(); ++it, ++n_kept) {
        for (int i = 0; it->sched && i < ggml_backend_sched_get_n_backends(it->sched.get()); ++i) {
            n_bytes +=
                ggml_backend_sched_get_buffer_size(it->sched.get(), ggml_backend_sched_get_backend(it->sched.get(), i));
        }
        if (n_kept >= 2 && (n_kept == MAX_ENTRIES || n_bytes > MAX_BYTES)) {
            ggml_backend_sched_synchronize(it->sched.get());
            entries.erase(it, entries.end());
            break;
        }
    }

    return entries.front();
}

void llama_graph_cache::clear() {
    if (!entries.empty()) {
        ggml_backend_sched_synchronize(entries.front().sched.get());  // all share the backends
        entries.clear();
    }
}

// ggml_backend_sched_new() takes four tables of ids, each with room for a node and 60 copies of inputs
static constexpr size_t SCHED_BYTES_PER_NODE = 4 * 61 * sizeof(int);

size_t llama_graph_cache::size(ggml_backend_t backend) const {
    const bool is_host = ggml_backend_dev_type(ggml_backend_get_device(backend)) == GGML_BACKEND_DEVICE_TYPE_CPU;

    size_t n_bytes = 0;
    for (const entry & e : entries) {
        n_bytes += ggml_backend_sched_get_buffer_size(e.sched.get(), backend);
        n_bytes += is_host ? ggml_used_mem(e.res->get_ctx()) + e.res->get_max_nodes() * SCHED_BYTES_PER_NODE : 0;
    }
    return n_bytes;
}

// A kept graph is a luxury. It must leave a device what its driver takes as it goes.
static bool has_room(const std::vector<ggml_backend_t> & backends) {
    return std::all_of(backends.begin(), backends.end(), [](ggml_backend_t backend) {
        size_t n_free  = 0;
        size_t n_total = 0;
        ggml_backend_dev_memory(ggml_backend_get_device(backend), &n_free, &n_total);

        return n_total == 0 || n_free > 256u << 20;
    });
}

llama_graph_cache::lease llama_context::graph_lease(const llama_ubatch & ubatch) {
    // the backend of a tensor split remembers the views of only its latest graph
    const bool keeps = ubatch.n_kv_step() > 0 && model.split_mode() != LLAMA_SPLIT_MODE_TENSOR;

    llama_graph_cache::entry * e = keeps ? &graph_cache.get(ubatch, n_outputs, cparams.kv_unified) : nullptr;

    if (e && !e->sched && !has_room(backend_ptrs)) {
        graph_cache.drop_latest();
        e = nullptr;
    }

    if (e && !e->sched) {
        const size_t max_nodes = graph_max_nodes();

        e->res = std::make_unique<llm_graph_result>(max_nodes);
        e->sched.reset(ggml_backend_sched_new(backend_ptrs.data(), backend_buft.data(), backend_ptrs.size(), max_nodes,
                                              /*parallel =*/false, cparams.op_offload));

        ggml_backend_sched_set_copy_callback(e->sched.get(), sched_copy_experts, this);

        // a pipeline's graphs overlap in time
        if (!cparams.pipeline_parallel) {
            ggml_backend_sched_share_buffers(e->sched.get(), sched.get());
        }
    }

    return { graph_cache, e, sched, gf_res_prev[n_outputs > 0], gf_res_prev_active };
}

bool llama_batch_ext_keep_graph(llama_batch_ext * batch, uint32_t n_kv_step) {
    if (n_kv_step == 0 || n_kv_step % 256 != 0) {
        return false;
    }
    batch->n_kv_step = n_kv_step;
    return true;
}
