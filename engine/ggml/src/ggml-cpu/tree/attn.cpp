// The reference for ggml_attn_tree(). A row is one head of one node. Its scores are listed in the order of its keys,
// and all sums follow that list. Rows that share a KV head only share the widening of the context.

#include "ggml-cpu-impl.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "ggml-tree.h"
#include "ops.h"
#include "vec.h"

#include <algorithm>
#include <cmath>

static constexpr int ROWS_MAX    = 16;  // of one task
static constexpr int CELLS_AHEAD = 8;

size_t ggml_attn_tree_work_size(const ggml_tensor * dst) {
    return (dst->ne[0] + ROWS_MAX * dst->src[3]->ne[0]) * sizeof(float);
}

namespace {

// one head of K or V
struct cache_head {
    cache_head(const ggml_tensor * t, int head, float * wide) :
        t(t),
        data((const char *) t->data + head * t->nb[1]),
        to_float(t->type == GGML_TYPE_F16 ? widen_f16 : ggml_get_type_traits(t->type)->to_float),
        n_bytes(ggml_row_size(t->type, t->ne[0])),
        wide(wide) {}

    // a head's cells lie too far apart for the processor to foresee them
    void prefetch([[maybe_unused]] int32_t cell) const {
#if defined(__GNUC__)
        for (size_t i = 0; i < n_bytes; i += 64) {
            __builtin_prefetch(data + cell * t->nb[2] + i);
        }
#endif
    }

    // valid until the next call
    const float * operator[](int32_t cell) const {
        const char * row = data + cell * t->nb[2];
        if (t->type == GGML_TYPE_F32) {
            return (const float *) row;
        }
        to_float(row, wide, t->ne[0]);
        return wide;
    }

  private:
    static void widen_f16(const void * x, float * y, int64_t n) {
        ggml_cpu_fp16_to_fp32((const ggml_fp16_t *) x, y, n);
    }

    const ggml_tensor *   t;
    const char *          data;
    const ggml_to_float_t to_float;
    const size_t          n_bytes;
    float *               wide;
};

struct row {
    const float * q;
    float *       out;
    float *       scores;
    float         sum;

    int     n_path;
    int32_t path[GGML_TREE_MAX_NODES];  // the cells from the root down to the node
};

}  // namespace

// Calls f(row, index in the row's keys, key or value) for all keys of all rows, each row's in order.
template <typename F>
static void for_each_key(const cache_head & head, const int32_t * context, int n_context, row * rows, int n_rows, F f) {
    for (int j = 0; j < n_context; ++j) {
        head.prefetch(context[std::min(j + CELLS_AHEAD, n_context - 1)]);

        const float * x = head[context[j]];
        for (int r = 0; r < n_rows; ++r) {
            f(rows[r], j, x);
        }
    }
    for (int r = 0; r < n_rows; ++r) {
        for (int j = 0; j < rows[r].n_path; ++j) {
            f(rows[r], n_context + j, head[rows[r].path[j]]);
        }
    }
}

// rows [first, first + n_rows) of one tree and KV head, counted by node and then by head
static void attend(ggml_tensor * dst, int t, int head_kv, int first, int n_rows, float * work) {
    const ggml_tensor * Q = dst->src[0];

    const int D     = Q->ne[0];
    const int group = Q->ne[1] / dst->src[1]->ne[1];

    const auto *    trees  = (const ggml_attn_tree_span *) dst->src[4]->data;
    const auto &    tree   = trees[t];
    const int32_t * parent = (const int32_t *) (trees + dst->src[3]->ne[1]) + tree.first;
    const int32_t * cells  = (const int32_t *) dst->src[3]->data + t * dst->src[3]->ne[0];

    row rows[ROWS_MAX];
    for (int r = 0; r < n_rows; ++r) {
        const int node = (first + r) / group;
        const int head = head_kv * group + (first + r) % group;

        row & to  = rows[r];
        to.q      = (const float *) ((const char *) Q->data + head * Q->nb[1] + (tree.first + node) * Q->nb[2]);
        to.out    = (float *) ((char *) dst->data + head * dst->nb[1] + (tree.first + node) * dst->nb[2]);
        to.scores = work + D + r * (tree.n_context + tree.n_nodes);
        to.n_path = 0;
        for (int i = node; i >= 0; i = parent[i]) {
            to.path[to.n_path++] = cells[tree.n_context + i];
        }
        std::reverse(to.path, to.path + to.n_path);
    }

    for_each_key(cache_head(dst->src[1], head_kv, work), cells, tree.n_context, rows, n_rows,
                 [&](row & r, int j, const float * k) { ggml_vec_dot_f32(D, r.scores + j, 0, r.q, 0, k, 0, 1); });

    for (row * r = rows; r < rows + n_rows; ++r) {
        const int n = tree.n_context + r->n_path;

        ggml_vec_scale_f32(n, r->scores, ggml_get_op_params_f32(dst, 0));
        r->sum = ggml_vec_soft_max_f32(n, r->scores, r->scores, *std::max_element(r->scores, r->scores + n));
        std::fill_n(r->out, D, 0.0f);
    }

    for_each_key(cache_head(dst->src[2], head_kv, work), cells, tree.n_context, rows, n_rows,
                 [&](row & r, int j, const float * v) { ggml_vec_mad_f32(D, r.out, v, r.scores[j]); });

    for (int r = 0; r < n_rows; ++r) {
        ggml_vec_scale_f32(D, rows[r].out, 1.0f / rows[r].sum);
    }
}

void ggml_compute_forward_attn_tree(const ggml_compute_params * params, ggml_tensor * dst) {
    const auto * trees = (const ggml_attn_tree_span *) dst->src[4]->data;

    const int H_kv      = dst->src[1]->ne[1];
    const int group     = dst->ne[1] / H_kv;
    const int task_rows = std::clamp<int>(ggml_nrows(dst) / params->nth, 1, ROWS_MAX);

    float * work = (float *) ((char *) params->wdata + params->ith * ggml_attn_tree_work_size(dst));

    int task = 0;
    for (int t = 0; t < dst->src[3]->ne[1]; ++t) {
        const int n_rows = trees[t].n_nodes * group;
        for (int first = 0; first < n_rows; first += task_rows) {
            for (int head_kv = 0; head_kv < H_kv; ++head_kv) {
                if (task++ % params->nth == params->ith) {
                    attend(dst, t, head_kv, first, std::min(task_rows, n_rows - first), work);
                }
            }
        }
    }
}
