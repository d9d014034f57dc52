#pragma once

// What the two ways to compute a product share. They give the same bits.

#include "launch.h"

inline bool vk_tree_is_gpu(const vk_device & device) {
    return device->properties.deviceType != vk::PhysicalDeviceType::eCpu;
}

struct vk_tree_product_args {
    // as in product.glsl
    struct pushed_t {
        uint32_t w_first, stride_row, stride_expert;
        uint32_t n_rows, n_columns, n_values;
        uint32_t y_first, n_inner, stride_inner, stride_outer;
        uint32_t dst_first, extra_first, adds;
        uint32_t n_used, stride_ids;
        uint32_t n_lanes;
    };

    ggml_type    type;
    vk_subbuffer weights, y, dst, extra;
    pushed_t     pushed;

    // those of weights.glsl, and then a shader's own
    std::vector<uint32_t> constants(std::initializer_list<uint32_t> own) const;
};

// M x K weights times K x N activations, in int8
struct vk_tree_matrix_shape {
    uint32_t M = 0, N = 0, K = 0;
};

// All zeros where the device has none that product-coopmat.comp takes.
vk_tree_matrix_shape vk_tree_matrix_shape_of(const vk_device & device);

// Whether the weights have the rows to occupy the device that way.
bool vk_tree_suits_matrices(const vk_device & device, uint32_t n_rows);

// `args.y` is round.comp's copy in tiles.
void vk_tree_product_by_matrices(vk_tree_launcher & launcher, const vk_tree_product_args & args);
