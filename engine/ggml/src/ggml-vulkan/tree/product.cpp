#include "product.h"

#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace {

// Without the wish for the same bits, as in a draft's pass, these kernels take the batches that they are faster for.
constexpr int64_t MAX_COLUMNS_BY_CHOICE = 32;

// of a thread
struct tile {
    uint32_t n_rows;
    uint32_t n_columns;
};

// Larger ones leave too few threads in flight to hide their loads.
constexpr tile TILES[] = { { 2, 1 }, { 2, 2 }, { 2, 4 }, { 4, 6 } };

// as in product-lanes.glsl
constexpr uint32_t THREADS = 128;

// Dot products are faster at 4 columns, and as fast as cooperative matrices at 8.
constexpr uint32_t MIN_COLUMNS_OF_MATRICES = 5;

using pushed_t = vk_tree_product_args::pushed_t;

// What a row's start has to be a multiple of; 0 for a type that no shader reads.
size_t alignment_of(ggml_type type) {
    switch (type) {
        case GGML_TYPE_F32:
        case GGML_TYPE_Q4_K:
        case GGML_TYPE_Q5_K:
            return 16;
        case GGML_TYPE_F16:
        case GGML_TYPE_BF16:
        case GGML_TYPE_IQ4_XS:
            return 4;
        case GGML_TYPE_Q4_0:
        case GGML_TYPE_Q8_0:
        case GGML_TYPE_Q3_K:
        case GGML_TYPE_Q6_K:
        case GGML_TYPE_IQ3_S:
        case GGML_TYPE_IQ4_NL:
            return 2;
        default:
            return 0;
    }
}

tile tile_for(uint32_t n_rows, uint32_t n_columns) {
    if (n_columns <= 4 || n_rows <= 1024) {
        return TILES[n_columns > 1];
    }

    // a column takes as long in either
    return TILES[GGML_PAD(n_columns, 4) < CEIL_DIV(n_columns, 6) * 6 ? 2 : 3];
}

// This decides the order of the sums, so it follows nothing but the weights.
uint32_t lanes_for(const ggml_tensor * w) {
    const int64_t n_steps = w->ne[0] / (ggml_is_quantized(w->type) ? 64 : 4);

    return n_steps <= 16 ? 8 : n_steps < 192 ? 16 : 32;
}

struct rounded_y {
    vk_subbuffer by_column, by_tile;
};

// The activations as round.comp leaves them. Products that follow each other share them.
rounded_y rounded(vk_tree_launcher & launcher, const ggml_tensor * y, const pushed_t & p, uint32_t n_tile) {
    ggml_backend_vk_context * ctx = launcher.ctx;

    const uint32_t n_columns   = ggml_nrows(y);
    const size_t   column_size = p.n_values / 32 * 40;
    const size_t   tiles_at    = GGML_PAD(column_size * n_columns, 256);
    const size_t   tiles_size  = n_tile > 0 ? column_size * GGML_PAD(n_columns, n_tile) : 0;

    const struct {
        uint32_t y_first, n_units, n_inner, stride_inner, stride_outer, tiles_first;
    } pushed = { p.y_first, p.n_values / 32, p.n_inner, p.stride_inner, p.stride_outer, vk_tree_words(tiles_at) };

    if (ctx->prealloc_size_y < tiles_at + tiles_size) {
        ctx->prealloc_size_y = 2 * (tiles_at + tiles_size);
        ggml_vk_preallocate_buffers(ctx, launcher.subctx);
    }

    const vk_subbuffer   all      = { ctx->prealloc_y, 0, tiles_at + tiles_size };
    vk_pipeline_struct * pipeline = launcher.pipeline(vk_tree_shader::ROUND, { n_tile }, 2, sizeof(pushed)).get();

    if (ctx->prealloc_y_last_pipeline_used != pipeline || ctx->prealloc_y_last_tensor_used != y) {
        if (ctx->prealloc_y_need_sync) {
            launcher.sync();
        }
        launcher.launch(vk_tree_shader::ROUND, { n_tile }, { launcher.operand(y).buffer, all }, pushed,
                        { CEIL_DIV(pushed.n_units, 16), n_columns, 1 });
        launcher.sync();

        ctx->prealloc_y_last_pipeline_used = pipeline;
        ctx->prealloc_y_last_tensor_used   = y;
    }
    ctx->prealloc_y_need_sync = true;
    return { { ctx->prealloc_y, 0, tiles_at }, { ctx->prealloc_y, tiles_at, tiles_size } };
}

void product_by_lanes(vk_tree_launcher & launcher, const vk_tree_product_args & args, bool has_experts) {
    const vk_device & device = launcher.ctx->device;
    const pushed_t &  p      = args.pushed;

    const vk_tree_shader shader = !ggml_is_quantized(args.type) ? vk_tree_shader::PRODUCT_FLOAT :
                                  device->integer_dot_product   ? vk_tree_shader::PRODUCT_DOT :
                                                                  vk_tree_shader::PRODUCT_NO_DOT;

    const tile chosen = tile_for(p.n_rows, has_experts ? 1 : p.n_columns);

    const auto constants_of = [&](const tile & t) {
        return args.constants({ p.n_lanes, t.n_rows, t.n_columns, has_experts });
    };

    // A reply would stall at each new size of tree, so the first batch compiles them all.
    if (vk_tree_is_gpu(device) && !has_experts && !launcher.knows(shader, constants_of(chosen))) {
        for (const tile & t : TILES) {
            launcher.pipeline(shader, constants_of(t), 4, sizeof(p));
        }
    }

    launcher.launch(
        shader, constants_of(chosen), { args.weights, args.y, args.dst, args.extra }, p,
        { CEIL_DIV(p.n_columns, chosen.n_columns), CEIL_DIV(p.n_rows, THREADS / p.n_lanes * chosen.n_rows), 1 });
}

}  // namespace

std::vector<uint32_t> vk_tree_product_args::constants(std::initializer_list<uint32_t> own) const {
    std::vector<uint32_t> all = { (uint32_t) type, 0, 0, 0, 0 };

    memcpy(&all[1], kvalues_iq4nl, sizeof(kvalues_iq4nl));
    all.insert(all.end(), own);
    return all;
}

// A device that runs on the CPU is for tests, where speed does not count.
bool vk_tree_reads_weights(const vk_device & device, const ggml_tensor * w) {
    const bool is_quantized = ggml_is_quantized(w->type);

    return alignment_of(w->type) > 0 && vk_tree_is_aligned(w, alignment_of(w->type)) && ggml_is_contiguous_rows(w) &&
           w->ne[0] % (is_quantized ? 64 : 4) == 0 && w->ne[1] <= 8 * 65535 && w->ne[3] == 1 &&
           (device->integer_dot_product || !vk_tree_is_gpu(device));
}

bool vk_tree_takes_product(const vk_device & device, const ggml_tensor * op) {
    const ggml_tensor * w = op->src[0];
    const ggml_tensor * y = op->src[1];

    const bool has_experts = op->op == GGML_OP_MUL_MAT_ID;
    const bool is_faster   = !has_experts && ggml_is_quantized(w->type) && ggml_nrows(y) > 1 &&
                             ggml_nrows(y) <= MAX_COLUMNS_BY_CHOICE && ggml_prec_get_src(op, 1) != GGML_PREC_F32;

    return (ggml_mul_mat_wants_same_bits(op) || is_faster) && ggml_get_op_params_i32(op, 1) == GGML_HINT_NONE &&
           vk_tree_reads_weights(device, w) && (has_experts || w->ne[2] == 1) && y->type == GGML_TYPE_F32 &&
           ggml_is_contiguous_rows(y) && vk_tree_is_aligned(y, 16) && y->ne[3] == 1 && op->type == GGML_TYPE_F32 &&
           ggml_is_contiguous(op) && ggml_nrows(op) <= 65535;
}

void vk_tree_product(vk_tree_launcher & launcher, const ggml_tensor * product, const ggml_tensor * sum) {
    const ggml_tensor * w   = product->src[0];
    const ggml_tensor * y   = product->src[1];
    const ggml_tensor * ids = product->op == GGML_OP_MUL_MAT_ID ? product->src[2] : nullptr;

    const vk_tree_operand weights = launcher.operand(w);
    const vk_tree_operand floats  = launcher.operand(y);
    const vk_tree_operand dst     = launcher.operand(sum ? sum : product);
    const vk_tree_operand extra   = ids ? launcher.operand(ids) :
                                    sum ? launcher.operand(sum->src[sum->src[0] == product]) :
                                          dst;

    vk_tree_product_args args = { w->type, weights.buffer, floats.buffer, dst.buffer, extra.buffer, {} };

    pushed_t & p = args.pushed;

    p.w_first       = weights.first;
    p.stride_row    = w->nb[1];
    p.stride_expert = w->nb[2];
    p.n_rows        = w->ne[1];
    p.n_columns     = ggml_nrows(product);
    p.n_values      = w->ne[0];
    p.y_first       = floats.first_word();
    p.n_inner       = y->ne[1];
    p.stride_inner  = vk_tree_words(y->nb[1]);
    p.stride_outer  = vk_tree_words(y->nb[2]);
    p.dst_first     = dst.first_word();
    p.extra_first   = extra.first_word();
    p.adds          = sum != nullptr;
    p.n_used        = ids ? ids->ne[0] : 1;
    p.stride_ids    = ids ? vk_tree_words(ids->nb[1]) : 0;
    p.n_lanes       = lanes_for(w);

    if (ggml_is_quantized(w->type)) {
        const vk_device & device = launcher.ctx->device;

        // This does not ask the weights, so that all of them share one rounding.
        const uint32_t  n_tile = !ids && p.n_columns >= MIN_COLUMNS_OF_MATRICES ? vk_tree_matrix_shape_of(device).N : 0;
        const rounded_y codes  = rounded(launcher, y, p, n_tile);

        if (n_tile > 0 && vk_tree_suits_matrices(device, p.n_rows)) {
            args.y = codes.by_tile;
            vk_tree_product_by_matrices(launcher, args);
            return;
        }
        args.y = codes.by_column;
    }
    product_by_lanes(launcher, args, ids != nullptr);
}
