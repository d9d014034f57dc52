#pragma once

// What the ops of this folder share: their pipelines, which are compiled on first use, and the binding of tensors.

#include "ggml-tree.h"
#include "tree.h"

enum class vk_tree_shader {
    ROUND,
    PRODUCT_FLOAT,
    PRODUCT_DOT,
    PRODUCT_NO_DOT,
    PRODUCT_COOPMAT,
    PRODUCT_JOIN,
    DELTANET_HEADS,
    DELTANET_TREE,
    DELTANET_COMMIT,
    ATTN_COOPMAT,
    ATTN_NO_COOPMAT,
    ATTN_JOIN,
    GATHER,
    TOP_LOGITS,
};

// A tensor's bytes, from a descriptor that starts `first` bytes before them.
struct vk_tree_operand {
    vk_subbuffer buffer;
    uint32_t     first;

    vk_tree_operand(const ggml_backend_vk_context * ctx, const ggml_tensor * tensor);

    uint32_t first_word() const { return first / 4; }
};

// Whether its start and its strides are multiples of that, wherever an allocator puts it.
bool vk_tree_is_aligned(const ggml_tensor * tensor, size_t alignment);

inline uint32_t vk_tree_words(size_t n_bytes) {
    return n_bytes / 4;
}

class vk_tree_launcher {
  public:
    vk_tree_launcher(ggml_backend_vk_context * ctx, vk_context & subctx) : ctx(ctx), subctx(subctx) {}

    vk_pipeline & pipeline(vk_tree_shader                shader,
                           const std::vector<uint32_t> & constants,
                           size_t                        n_buffers,
                           size_t                        n_pushed);

    bool knows(vk_tree_shader shader, const std::vector<uint32_t> & constants) const {
        const std::lock_guard<std::recursive_mutex> lock(ctx->device->mutex);

        return ctx->device->pipeline_tree.count({ (int) shader, constants }) > 0;
    }

    template <typename pushed_t>
    void launch(vk_tree_shader                                  shader,
                const std::vector<uint32_t> &                   constants,
                std::initializer_list<vk::DescriptorBufferInfo> buffers,
                const pushed_t &                                pushed,
                std::array<uint32_t, 3>                         n_groups) {
        vk_pipeline & compiled = pipeline(shader, constants, buffers.size(), sizeof(pushed));

        ggml_pipeline_request_descriptor_sets(ctx, compiled, 1);
        ggml_vk_dispatch_pipeline(ctx, subctx, compiled, buffers, pushed, n_groups);
    }

    void sync() { ggml_vk_sync_buffers(ctx, subctx); }

    // For what one shader hands to the next. The op that reads it sets prealloc_split_k_need_sync.
    vk_subbuffer scratch(size_t size);

    // Another one, with prealloc_x_need_sync.
    vk_subbuffer spare_scratch(size_t size);

    vk_tree_operand operand(const ggml_tensor * tensor) const { return { ctx, tensor }; }

    ggml_backend_vk_context * const ctx;
    vk_context &                    subctx;
};

bool vk_tree_supports_deltanet(const ggml_tensor * op);
void vk_tree_deltanet(vk_tree_launcher & launcher, const ggml_tensor * dst);
void vk_tree_commit(vk_tree_launcher & launcher, const ggml_tensor * dst);

bool vk_tree_supports_attn(const ggml_tensor * op);
void vk_tree_attn(vk_tree_launcher & launcher, const ggml_tensor * dst);

bool   vk_tree_supports_listed_attn(const ggml_tensor * op);
size_t vk_tree_listed_attn_size(const ggml_tensor * op);
void   vk_tree_listed_attn(vk_tree_launcher & launcher, ggml_tensor * dst);

bool vk_tree_reads_weights(const vk_device & device, const ggml_tensor * weights);
bool vk_tree_takes_product(const vk_device & device, const ggml_tensor * op);

// `sum` is the product's only reader, an ADD that is then computed in its place, or null.
void vk_tree_product(vk_tree_launcher & launcher, const ggml_tensor * product, const ggml_tensor * sum);
