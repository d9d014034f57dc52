#include "llama-states.h"

#include "ggml-cpp.h"
#include "llama-batch.h"
#include "llama-context.h"
#include "llama-impl.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-model.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <sstream>
#include <typeinfo>

namespace {

using cell_list = std::vector<uint32_t>;

// The subclasses of these hold more.
template <typename T> const T * exactly(const llama_memory_i * memory) {
    return memory && typeid(*memory) == typeid(T) ? static_cast<const T *>(memory) : nullptr;
}

llama_kv_cache * full_attention(const llama_context * ctx) {
    const llama_memory_i * memory = ctx->get_memory();

    if (const auto * hybrid = exactly<llama_memory_hybrid>(memory)) {
        return ctx->get_model().hparams.swa_type == LLAMA_SWA_TYPE_NONE ? hybrid->get_mem_attn() : nullptr;
    }
    if (const auto * hybrid = exactly<llama_memory_hybrid_iswa>(memory)) {
        return hybrid->get_mem_attn()->get_base();
    }
    if (const auto * windowed = exactly<llama_kv_cache_iswa>(memory)) {
        return windowed->get_base();
    }
    return const_cast<llama_kv_cache *>(exactly<llama_kv_cache>(memory));
}

// A part of a tensor in which cell i has `size` bytes at offset + i * size. Transposed values have one for each channel.
struct plane {
    ggml_tensor * tensor;
    size_t        offset;
    size_t        size;

    size_t n_values() const { return size / ggml_type_size(tensor->type) * ggml_blck_size(tensor->type); }
};

std::vector<plane> planes_of(const llama_context * ctx, llama_seq_id seq_id) {
    const llama_kv_cache * kv = full_attention(ctx);

    std::vector<plane> planes;

    for (const uint32_t il : kv ? kv->get_layer_ids() : std::vector<uint32_t>()) {
        ggml_tensor * k = kv->get_k_storage(il);

        planes.push_back({ k, kv->get_stream(seq_id) * k->nb[2], k->nb[1] });
        if (ctx->get_model().hparams.is_mla()) {
            continue;
        }

        const ggml_context_ptr scratch(ggml_init({ ggml_tensor_overhead(), nullptr, /*.no_alloc =*/true }));
        const ggml_tensor *    view = kv->get_v(scratch.get(), il, 1, {});

        ggml_tensor * v     = view->view_src;
        const int64_t n_own = view->nb[1] > view->nb[2] ? v->ne[0] : 1;

        for (int64_t i = 0; i < n_own; ++i) {
            planes.push_back({ v, kv->get_stream(seq_id) * v->nb[2] + i * (v->nb[2] / n_own), v->nb[1] / n_own });
        }
    }
    return planes;
}

// by position; UINT32_MAX where there is none
cell_list cells_at(const llama_context * ctx, llama_seq_id seq_id, llama_pos p0, int32_t n) {
    const llama_kv_cache * kv = full_attention(ctx);

    cell_list found(kv ? n : 0, UINT32_MAX);

    if (kv) {
        const llama_kv_cells & cells = kv->get_cells(seq_id);

        for (uint32_t i = cells.used_min(); i < cells.used_max_p1(); ++i) {
            if (cells.pos_in(i, p0, p0 + n) && cells.seq_has(i, seq_id)) {
                found[cells.pos_get(i) - p0] = i;
            }
        }
    }
    return found;
}

// Trees leave gaps between a reply's cells, and a copy from a GPU costs more than a few cells too many.
void gather(const std::vector<plane> & planes, const cell_list & cells, uint8_t * dst) {
    constexpr uint32_t N_GAP_MAX = 64;

    std::vector<size_t> order(cells.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return cells[a] < cells[b]; });

    std::vector<uint8_t> span;

    for (const plane & p : planes) {
        for (size_t first = 0, end = 0; first < order.size(); first = end) {
            while (++end < order.size() && cells[order[end]] - cells[order[end - 1]] <= N_GAP_MAX) {
            }

            const uint32_t lowest = cells[order[first]];

            span.resize((cells[order[end - 1]] - lowest + 1) * p.size);
            ggml_backend_tensor_get(p.tensor, span.data(), p.offset + lowest * p.size, span.size());

            for (size_t i = first; i < end; ++i) {
                std::memcpy(dst + order[i] * p.size, &span[(cells[order[i]] - lowest) * p.size], p.size);
            }
        }
        dst += cells.size() * p.size;
    }
}

void scatter(const std::vector<plane> & planes, const cell_list & cells, const uint8_t * src) {
    for (const plane & p : planes) {
        for (size_t first = 0, end = 0; first < cells.size(); first = end) {
            while (++end < cells.size() && cells[end] == cells[end - 1] + 1) {
            }
            ggml_backend_tensor_set(p.tensor, src + first * p.size, p.offset + cells[first] * p.size,
                                    (end - first) * p.size);
        }
        src += cells.size() * p.size;
    }
}

void gather_values(const plane & p, const cell_list & cells, float * dst) {
    std::vector<uint8_t> bytes(cells.size() * p.size);

    gather({ p }, cells, bytes.data());
    if (p.tensor->type == GGML_TYPE_F32) {
        std::memcpy(dst, bytes.data(), bytes.size());
    } else {
        ggml_get_type_traits(p.tensor->type)->to_float(bytes.data(), dst, cells.size() * p.n_values());
    }
}

bool is_whole(const cell_list & cells) {
    return std::find(cells.begin(), cells.end(), UINT32_MAX) == cells.end();
}

}  // namespace

const char * llama_rope_describe(const llama_context * ctx) {
    static thread_local std::string result;

    const llama_cparams & cparams = ctx->get_cparams();

    std::ostringstream text;

    text.precision(8);
    text << "base " << cparams.rope_freq_base << ", scale " << cparams.rope_freq_scale;
    if (cparams.yarn_attn_factor != 1.0f) {
        text << ", attention factor " << cparams.yarn_attn_factor;
    }
    if (cparams.yarn_ext_factor != 0.0f) {
        text << ", YaRN " << cparams.yarn_ext_factor << " from " << cparams.n_ctx_orig_yarn << " with betas "
             << cparams.yarn_beta_fast << " and " << cparams.yarn_beta_slow;
    }
    if (!ctx->get_model().layers.empty()) {
        const ggml_tensor * factors = ctx->get_model().get_rope_factors(cparams, 0);

        text << (factors ? ", " : "") << (factors ? factors->name : "");
    }
    return (result = text.str()).c_str();
}

const char * llama_cells_layout(const llama_context * ctx) {
    static thread_local std::string result;

    const llama_kv_cache * kv = full_attention(ctx);

    if (!kv && !exactly<llama_memory_recurrent>(ctx->get_memory())) {
        return nullptr;
    }

    const auto n_rotated = [](const std::vector<ggml_tensor *> & rotations) {
        return (int) (rotations.size() - std::count(rotations.begin(), rotations.end(), nullptr));
    };

    result = format("%zu bytes in %zu planes, %d and %d rotated", llama_cell_size(ctx), planes_of(ctx, 0).size(),
                    kv ? n_rotated(kv->get_k_rot()) : 0, kv ? n_rotated(kv->get_v_rot()) : 0);
    return result.c_str();
}

size_t llama_cell_size(const llama_context * ctx) {
    const auto planes = planes_of(ctx, 0);

    return std::accumulate(planes.begin(), planes.end(), size_t(0),
                           [](size_t sum, const plane & p) { return sum + p.size; });
}

size_t llama_cell_n_values(const llama_context * ctx) {
    const auto planes = planes_of(ctx, 0);

    return std::accumulate(planes.begin(), planes.end(), size_t(0),
                           [](size_t sum, const plane & p) { return sum + p.n_values(); });
}

bool llama_cells_get(llama_context * ctx, llama_seq_id seq_id, llama_pos p0, int32_t n, uint8_t * dst) {
    const cell_list cells = cells_at(ctx, seq_id, p0, n);
    if (!is_whole(cells)) {
        return false;
    }

    ctx->synchronize();
    gather(planes_of(ctx, seq_id), cells, dst);
    return true;
}

bool llama_cells_get_values(llama_context * ctx, llama_seq_id seq_id, llama_pos p0, int32_t n, float * dst) {
    const cell_list cells = cells_at(ctx, seq_id, p0, n);
    if (!is_whole(cells)) {
        return false;
    }

    ctx->synchronize();
    for (const plane & p : planes_of(ctx, seq_id)) {
        gather_values(p, cells, dst);
        dst += cells.size() * p.n_values();
    }
    return true;
}

bool llama_cells_set(llama_context *     ctx,
                     llama_seq_id        seq_id,
                     llama_pos           p0,
                     int32_t             n,
                     const llama_token * tokens,
                     const uint8_t *     src) {
    llama_kv_cache * kv = full_attention(ctx);

    if (!kv || !kv->seq_rm(seq_id, p0, -1) || n == 0) {
        return !kv || n == 0;
    }

    const uint32_t n_axes = ctx->get_model().hparams.n_pos_per_embd();

    llama_batch_allocr balloc(n_axes);
    llama_ubatch       ubatch = balloc.ubatch_reserve(n, 1);

    ubatch.seq_id_unq[0] = seq_id;
    for (int32_t i = 0; i < n; ++i) {
        for (uint32_t axis = 0; axis < n_axes; ++axis) {
            ubatch.pos[axis * n + i] = p0 + i;
        }
        ubatch.token[i]    = tokens[i];
        ubatch.n_seq_id[i] = 1;
        ubatch.seq_id[i]   = &seq_id;
    }

    const llama_kv_cache::slot_info place = kv->find_slot(ubatch, false);
    if (place.empty()) {
        return false;
    }

    ctx->synchronize();
    kv->apply_ubatch(place, ubatch);
    scatter(planes_of(ctx, seq_id), place.idxs[0], src);
    return true;
}

bool llama_cells_scrub(llama_context * ctx, llama_seq_id seq_id) {
    const llama_kv_cache * kv = full_attention(ctx);

    cell_list cells;
    for (uint32_t i = 0; kv && i < kv->get_size(); ++i) {
        if (kv->get_cells(seq_id).seq_has(i, seq_id)) {
            cells.push_back(i);
        }
    }

    ctx->synchronize();

    bool is_finite = true;

    for (const plane & p : cells.empty() ? std::vector<plane>() : planes_of(ctx, seq_id)) {
        std::vector<float> values(cells.size() * p.n_values());

        gather_values(p, cells, values.data());

        // past the range of F16, their sums would not be finite
        if (!std::all_of(values.begin(), values.end(), [](float x) { return std::fabs(x) <= 65504.0f; })) {
            scatter({ p }, cells, std::vector<uint8_t>(cells.size() * p.size).data());
            is_finite = false;
        }
    }
    return is_finite;
}
