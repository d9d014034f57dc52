#include "launch.h"

static bool runs_on(const vk_device & device) {
    static const bool is_stock = getenv("GGML_VK_STOCK_KERNELS") && atoi(getenv("GGML_VK_STOCK_KERNELS")) != 0;

    const uint32_t n_lanes_least = device->subgroup_size_control ? device->subgroup_min_size : device->subgroup_size;

    return !is_stock && device->subgroup_shuffle && n_lanes_least >= 8 && device->shader_int64 &&
           device->properties.limits.maxComputeSharedMemorySize >= 32768 &&
           device->properties.limits.maxComputeWorkGroupInvocations >= 256;
}

static bool is_product(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

static void top_logits(vk_tree_launcher & launcher, const ggml_tensor * dst) {
    const vk_tree_operand x   = launcher.operand(dst->src[0]);
    const vk_tree_operand out = launcher.operand(dst);

    const struct {
        uint32_t x_first, x_stride, n, k, dst_first;
    } pushed = { x.first_word(), vk_tree_words(dst->src[0]->nb[1]), (uint32_t) dst->src[0]->ne[0],
                 (uint32_t) dst->ne[0] / 2, out.first_word() };

    const uint32_t n_threads = 1u << std::min(10u, launcher.ctx->device->max_workgroup_size_log2);

    launcher.launch(vk_tree_shader::TOP_LOGITS, { n_threads }, { x.buffer, out.buffer }, pushed,
                    { (uint32_t) dst->ne[1], 1, 1 });
}

bool ggml_vk_tree_supports(const vk_device & device, const ggml_tensor * op) {
    switch (runs_on(device) ? op->op : GGML_OP_NONE) {
        case GGML_OP_GATED_DELTA_NET_TREE:
        case GGML_OP_GATED_DELTA_NET_COMMIT:
            return vk_tree_supports_deltanet(op);
        case GGML_OP_ATTN_TREE:
            return vk_tree_supports_attn(op);
        case GGML_OP_FLASH_ATTN_EXT:
            return vk_tree_supports_listed_attn(op);
        case GGML_OP_TOP_LOGITS:
            return true;
        default:
            return false;
    }
}

size_t ggml_vk_tree_extra_size(const ggml_tensor * node) {
    return node->op == GGML_OP_FLASH_ATTN_EXT && node->src[5] ? vk_tree_listed_attn_size(node) : 0;
}

int ggml_vk_tree_count_nodes(const ggml_backend_vk_context * ctx, const ggml_cgraph * cgraph, int i) {
    const ggml_tensor * node = cgraph->nodes[i];

    if (!is_product(node) || !runs_on(ctx->device) || !vk_tree_takes_product(ctx->device, node)) {
        return 0;
    }
    if (node->op != GGML_OP_MUL_MAT || ctx->device->disable_fusion ||
        !ggml_can_fuse(cgraph, i, { GGML_OP_MUL_MAT, GGML_OP_ADD })) {
        return 1;
    }

    const ggml_tensor * sum = cgraph->nodes[i + 1];

    const auto is_alike = [&](const ggml_tensor * t) {
        return t->type == GGML_TYPE_F32 && ggml_are_same_shape(t, node) && ggml_is_contiguous(t);
    };
    return is_alike(sum) && is_alike(sum->src[0]) && is_alike(sum->src[1]) && sum->src[0] != sum->src[1] ? 2 : 1;
}

bool ggml_vk_tree_compute(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_cgraph * cgraph, int i) {
    ggml_tensor *    node = cgraph->nodes[i];
    vk_tree_launcher launcher(ctx, subctx);

    if (ggml_vk_tree_count_nodes(ctx, cgraph, i) > 0) {
        vk_tree_product(launcher, node, ctx->num_additional_fused_ops > 0 ? cgraph->nodes[i + 1] : nullptr);
    } else if (node->op == GGML_OP_GATED_DELTA_NET_TREE) {
        vk_tree_deltanet(launcher, node);
    } else if (node->op == GGML_OP_GATED_DELTA_NET_COMMIT) {
        vk_tree_commit(launcher, node);
    } else if (node->op == GGML_OP_ATTN_TREE) {
        vk_tree_attn(launcher, node);
    } else if (node->op == GGML_OP_FLASH_ATTN_EXT && node->src[5]) {
        vk_tree_listed_attn(launcher, node);
    } else if (node->op == GGML_OP_TOP_LOGITS) {
        top_logits(launcher, node);
    } else {
        return false;
    }
    return true;
}

bool ggml_vk_tree_wants_same_bits(const ggml_cgraph * cgraph) {
    ggml_tensor ** end     = cgraph->nodes + cgraph->n_nodes;
    ggml_tensor ** product = std::find_if(cgraph->nodes, end, is_product);

    return product == end || ggml_mul_mat_wants_same_bits(*product);
}

bool ggml_vk_tree_same_bits(const vk_device & device, const ggml_tensor * weights) {
    return runs_on(device) && vk_tree_reads_weights(device, weights);
}
