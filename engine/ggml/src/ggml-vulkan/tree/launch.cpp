#include "launch.h"

static const std::vector<uint32_t> & code_of(vk_tree_shader shader) {
    // clang-format off
    static const std::vector<uint32_t> codes[] = {
#include "tree-round.inc"
        ,
#include "tree-product-float.inc"
        ,
#include "tree-product-dot.inc"
        ,
#include "tree-product-no-dot.inc"
        ,
#include "tree-product-coopmat.inc"
        ,
#include "tree-product-join.inc"
        ,
#include "tree-deltanet-heads.inc"
        ,
#include "tree-deltanet-tree.inc"
        ,
#include "tree-deltanet-commit.inc"
        ,
#include "tree-attn-coopmat.inc"
        ,
#include "tree-attn-no-coopmat.inc"
        ,
#include "tree-attn-join.inc"
        ,
#include "tree-gather.inc"
        ,
#include "tree-top-logits.inc"
        ,
    };
    // clang-format on

    return codes[(int) shader];
}

vk_tree_operand::vk_tree_operand(const ggml_backend_vk_context * ctx, const ggml_tensor * tensor) {
    const vk_subbuffer bytes = ggml_vk_tensor_subbuffer(ctx, tensor, /*allow_misalign =*/true);

    // Shaders read whole words, and quads of them at multiples of 16.
    const size_t start  = bytes.offset + bytes.size - ggml_nbytes(tensor);
    const size_t step   = std::max<size_t>(16, ctx->device->properties.limits.minStorageBufferOffsetAlignment);
    const size_t offset = start / step * step;

    first  = start - offset;
    buffer = { bytes.buffer, offset,
               std::min<size_t>(GGML_PAD(first + ggml_nbytes(tensor), 4), bytes.buffer->size - offset) };
}

bool vk_tree_is_aligned(const ggml_tensor * tensor, size_t alignment) {
    for (int i = 1; i < GGML_MAX_DIMS; ++i) {
        if (tensor->ne[i] > 1 && tensor->nb[i] % alignment != 0) {
            return false;
        }
    }
    return tensor->view_offs % alignment == 0 && ggml_nbytes(tensor) < UINT32_MAX - 256;
}

vk_pipeline & vk_tree_launcher::pipeline(vk_tree_shader                shader,
                                         const std::vector<uint32_t> & constants,
                                         size_t                        n_buffers,
                                         size_t                        n_pushed) {
    const std::lock_guard<std::recursive_mutex> lock(ctx->device->mutex);

    vk_pipeline & known = ctx->device->pipeline_tree[{ (int) shader, constants }];
    if (!known) {
        auto made = std::make_shared<vk_pipeline_struct>();

        made->name               = "tree_" + std::to_string((int) shader);
        made->parameter_count    = n_buffers;
        made->push_constant_size = n_pushed;
        made->wg_denoms          = { 1, 1, 1 };
        made->initialized        = true;

        // Else a driver may choose another size of subgroup for each variant.
        const bool has_matrices = shader == vk_tree_shader::ATTN_COOPMAT || shader == vk_tree_shader::PRODUCT_COOPMAT;

        const uint32_t subgroup_size = has_matrices ? ctx->device->subgroup_size : 0;

        ggml_vk_create_pipeline_func(ctx->device, made, 4 * code_of(shader).size(), code_of(shader).data(), "main",
                                     n_buffers, made->wg_denoms, constants, /*disable_robustness =*/true,
                                     subgroup_size > 0, subgroup_size);
        known = std::move(made);
    }
    return known;
}

vk_subbuffer vk_tree_launcher::scratch(size_t size) {
    if (ctx->prealloc_size_split_k < size) {
        ctx->prealloc_size_split_k = size;
        ggml_vk_preallocate_buffers(ctx, subctx);
    }
    if (ctx->prealloc_split_k_need_sync) {
        sync();
    }
    return { ctx->prealloc_split_k, 0, size };
}

vk_subbuffer vk_tree_launcher::spare_scratch(size_t size) {
    if (ctx->prealloc_size_x < size) {
        ctx->prealloc_size_x = size;
        ggml_vk_preallocate_buffers(ctx, subctx);
    }
    if (ctx->prealloc_x_need_sync) {
        sync();
    }
    return { ctx->prealloc_x, 0, size };
}
