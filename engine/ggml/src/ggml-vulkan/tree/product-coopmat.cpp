#include "product.h"

// not every driver tells
static uint32_t count_cores(const vk_device & device) {
    return !vk_tree_is_gpu(device) ? 1 : device->shader_core_count > 0 ? device->shader_core_count : 32;
}

// The fewer columns, the less padding.
static vk_tree_matrix_shape narrowest_shape(const vk_device & device) {
    vk_tree_matrix_shape best;

    for (const auto & offer : device->physical_device.getCooperativeMatrixPropertiesKHR()) {
        const uint32_t M = offer.MSize, N = offer.NSize, K = offer.KSize;

        const bool is_int8 = offer.AType == vk::ComponentTypeKHR::eSint8 && offer.BType == offer.AType &&
                             offer.CType == vk::ComponentTypeKHR::eSint32 && offer.ResultType == offer.CType &&
                             !offer.saturatingAccumulation && offer.scope == vk::ScopeKHR::eSubgroup;

        if (is_int8 && (M == 8 || M == 16) && (N == 8 || N == 16) && (K == 8 || K == 16 || K == 32) &&
            (best.N == 0 || N < best.N)) {
            best = { M, N, K };
        }
    }
    return best;
}

vk_tree_matrix_shape vk_tree_matrix_shape_of(const vk_device & device) {
    if (!device->coopmat_support || !device->subgroup_require_full_support || device->subgroup_size > 64) {
        return {};
    }

    static std::mutex                             mutex;
    static std::map<size_t, vk_tree_matrix_shape> shapes;

    const std::lock_guard<std::mutex> lock(mutex);

    const auto known = shapes.find(device->idx);

    return known != shapes.end() ? known->second : shapes[device->idx] = narrowest_shape(device);
}

bool vk_tree_suits_matrices(const vk_device & device, uint32_t n_rows) {
    return n_rows > 8 * count_cores(device);
}

void vk_tree_product_by_matrices(vk_tree_launcher & launcher, const vk_tree_product_args & args) {
    ggml_backend_vk_context * ctx = launcher.ctx;

    const vk_device & device = ctx->device;
    const auto &      p      = args.pushed;

    const vk_tree_matrix_shape shape = vk_tree_matrix_shape_of(device);

    // A workgroup's matrices, within 32 KiB. A driver for the CPU would take long to compile as many.
    const bool     has_gap    = (args.type == GGML_TYPE_Q3_K || args.type == GGML_TYPE_Q6_K) && shape.K == 32;
    const uint32_t n_down     = has_gap || !vk_tree_is_gpu(device) ? 2 : 4;
    const uint32_t across_max = vk_tree_is_gpu(device) ? 32 / shape.N : 2;

    const uint32_t n_tiles    = CEIL_DIV(p.n_columns, shape.N);
    const uint32_t n_groups_x = CEIL_DIV(n_tiles, across_max);
    const uint32_t n_groups_y = CEIL_DIV(p.n_rows, n_down * shape.M);
    const uint32_t n_across   = CEIL_DIV(n_tiles, n_groups_x);
    const bool     in_parts   = n_groups_x * n_groups_y < 8 * count_cores(device);

    const auto constants_of = [&](uint32_t n) {
        return args.constants({ 4 * device->subgroup_size, shape.M, shape.N, shape.K, n_down, n, in_parts });
    };

    if (!launcher.knows(vk_tree_shader::PRODUCT_COOPMAT, constants_of(n_across))) {
        GGML_LOG_DEBUG("ggml_vulkan: products of %s use cooperative matrices%s\n", ggml_type_name(args.type),
                       in_parts ? ", in parts" : "");

        // A reply would stall at each new size of tree.
        for (uint32_t n = 1; vk_tree_is_gpu(device) && n <= across_max; ++n) {
            launcher.pipeline(vk_tree_shader::PRODUCT_COOPMAT, constants_of(n), 4, sizeof(p));
        }
    }

    if (!in_parts) {
        launcher.launch(vk_tree_shader::PRODUCT_COOPMAT, constants_of(n_across),
                        { args.weights, args.y, args.dst, args.extra }, p, { n_groups_x, n_groups_y, 1 });
        return;
    }

    const uint32_t n_parts = p.n_lanes / 4;
    const size_t   size    = sizeof(float) * n_parts * GGML_PAD(p.n_columns, 32) * p.n_rows;

    // A product need not wait while the parts of the last one are added.
    const bool         is_spare = ctx->prealloc_split_k_need_sync;
    const vk_subbuffer parts    = is_spare ? launcher.spare_scratch(size) : launcher.scratch(size);

    auto of_parts = p;

    of_parts.dst_first = 0;
    of_parts.adds      = 0;

    launcher.launch(vk_tree_shader::PRODUCT_COOPMAT, constants_of(n_across),
                    { args.weights, args.y, parts, args.extra }, of_parts, { n_groups_x * n_parts, n_groups_y, 1 });
    launcher.sync();
    launcher.launch(vk_tree_shader::PRODUCT_JOIN, {}, { args.weights, parts, args.dst, args.extra }, p,
                    { CEIL_DIV(p.n_rows, 128), p.n_columns, 1 });

    (is_spare ? ctx->prealloc_x_need_sync : ctx->prealloc_split_k_need_sync) = true;
}
