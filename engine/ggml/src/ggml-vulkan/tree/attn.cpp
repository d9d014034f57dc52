#include "launch.h"

static constexpr uint32_t STRANDS = 32;  // as in attn.glsl

bool vk_tree_supports_attn(const ggml_tensor * op) {
    const auto is_readable = [](const ggml_tensor * cache) {
        return cache->type == GGML_TYPE_F16 ?
                   vk_tree_is_aligned(cache, 16) :
                   (cache->type == GGML_TYPE_Q8_0 || cache->type == GGML_TYPE_Q4_0) && vk_tree_is_aligned(cache, 2);
    };
    const int64_t D = op->ne[0];

    return (D == 64 || D == 128 || D == 256) && is_readable(op->src[1]) && is_readable(op->src[2]);
}

void vk_tree_attn(vk_tree_launcher & launcher, const ggml_tensor * dst) {
    const ggml_tensor * const * src = dst->src;

    const vk_tree_operand q = launcher.operand(src[0]), k = launcher.operand(src[1]), v = launcher.operand(src[2]);
    const vk_tree_operand cells = launcher.operand(src[3]), plan = launcher.operand(src[4]),
                          out = launcher.operand(dst);

    const auto u32 = [](auto n) {
        return (uint32_t) n;
    };

    const struct {
        uint32_t n_tokens, n_heads, group, n_trees, n_keys_max;
        float    scale;
        uint32_t q_first, q_head, q_token;
        uint32_t k_first, k_head, k_cell;
        uint32_t v_first, v_head, v_cell;
        uint32_t cells_first, plan_first, dst_first;
    } p = {
        u32(dst->ne[2]),
        u32(dst->ne[1]),
        u32(dst->ne[1] / src[1]->ne[1]),
        u32(src[3]->ne[1]),
        u32(src[3]->ne[0]),
        ggml_get_op_params_f32(dst, 0),
        q.first_word(),
        vk_tree_words(src[0]->nb[1]),
        vk_tree_words(src[0]->nb[2]),
        k.first,
        u32(src[1]->nb[1]),
        u32(src[1]->nb[2]),
        v.first,
        u32(src[2]->nb[1]),
        u32(src[2]->nb[2]),
        cells.first_word(),
        plan.first_word(),
        out.first_word(),
    };

    const vk_device & device = launcher.ctx->device;

    const bool is_cooperative = device->coopmat_support && device->coopmat_support_16x16x16_f32acc && device->fp16 &&
                                device->subgroup_require_full_support && device->subgroup_size <= 128;

    const uint32_t D        = dst->ne[0];
    const uint32_t n_rows   = is_cooperative || p.n_tokens * p.group > 8 ? 16 : 8;
    const uint32_t n_groups = CEIL_DIV(p.n_tokens * p.group, n_rows) + p.n_trees - 1;

    // It grows in steps, since each growth waits for the GPU.
    const vk_subbuffer strands =
        launcher.scratch(sizeof(float) * GGML_PAD(p.n_tokens, 32) * p.n_heads * STRANDS * (D + 2));

    launcher.launch(is_cooperative ? vk_tree_shader::ATTN_COOPMAT : vk_tree_shader::ATTN_NO_COOPMAT,
                    { D, n_rows, u32(src[1]->type), u32(src[2]->type) },
                    { strands, q.buffer, k.buffer, v.buffer, cells.buffer, plan.buffer }, p,
                    { n_groups, u32(src[1]->ne[1]), STRANDS });
    launcher.sync();
    launcher.launch(vk_tree_shader::ATTN_JOIN, { D }, { strands, out.buffer }, p, { p.n_heads, p.n_tokens, 1 });
    launcher.ctx->prealloc_split_k_need_sync = true;
}

// A prompt's bits must not follow where its keys lie. Upstream's kernel takes no list, so it gets a copy in that order,
// which lies after the result. That is too dear for a graph that does not ask for it. The sequences take turns in one
// copy's room, since a graph is reserved for every slot at the whole context's length.

static constexpr size_t ALIGNMENT = 256;  // the most that a device may ask of a buffer's offset

static size_t cell_size(const ggml_tensor * cache) {
    return cache->ne[2] * ggml_row_size(cache->type, cache->ne[0]);
}

static size_t copy_size(const ggml_tensor * cache, const ggml_tensor * lists) {
    return GGML_PAD(cell_size(cache) * lists->ne[0], ALIGNMENT);
}

bool vk_tree_supports_listed_attn(const ggml_tensor * op) {
    const auto is_copyable = [](const ggml_tensor * cache) {
        return cache->ne[3] == 1 && (cache->ne[2] == 1 || cache->nb[2] == ggml_row_size(cache->type, cache->ne[0])) &&
               cell_size(cache) % 4 == 0 && cache->nb[1] % 4 == 0 && cache->view_offs % 4 == 0;
    };
    const auto is_divisible = [](const ggml_tensor * t) {
        return t->ne[3] == 1 || t->nb[3] % ALIGNMENT == 0;
    };

    return (ggml_wants_prompt_bits(op) || ggml_mul_mat_wants_same_bits(op)) && is_copyable(op->src[1]) &&
           is_copyable(op->src[2]) && is_divisible(op) && is_divisible(op->src[0]) && op->src[3] &&
           is_divisible(op->src[3]);
}

size_t vk_tree_listed_attn_size(const ggml_tensor * op) {
    return ALIGNMENT + copy_size(op->src[1], op->src[5]) + copy_size(op->src[2], op->src[5]);
}

// the same shape, at another place
static ggml_tensor moved(ggml_tensor t, ggml_backend_buffer_t buffer, char * data) {
    t.buffer    = buffer;
    t.data      = data;
    t.view_src  = nullptr;
    t.view_offs = 0;
    return t;
}

static ggml_tensor part_of(const ggml_tensor * t, int64_t sequence) {
    ggml_tensor part = moved(*t, t->buffer, (char *) t->data + sequence % t->ne[3] * t->nb[3]);

    part.ne[3] = 1;
    return part;
}

// copies the sequence's cells of a cache to `data`, in dst's buffer
static ggml_tensor gather(vk_tree_launcher &  launcher,
                          const ggml_tensor * dst,
                          const ggml_tensor * cache,
                          int64_t             sequence,
                          char *              data) {
    const ggml_tensor * lists = dst->src[5];

    ggml_tensor copy = moved(*cache, dst->buffer, data);

    copy.ne[1] = lists->ne[0];
    copy.nb[1] = cell_size(cache);
    copy.nb[2] = ggml_row_size(cache->type, cache->ne[0]);
    copy.nb[3] = copy.ne[1] * copy.nb[1];

    const vk_tree_operand from = launcher.operand(cache), cells = launcher.operand(lists);

    const struct {
        uint32_t cache_first, cells_first, n_words, stride, n_rows;
    } pushed = { from.first_word(), cells.first_word() + vk_tree_words(sequence * lists->nb[1]),
                 vk_tree_words(copy.nb[1]), vk_tree_words(cache->nb[1]), (uint32_t) lists->ne[0] };

    launcher.launch(vk_tree_shader::GATHER, {}, { from.buffer, cells.buffer, launcher.operand(&copy).buffer }, pushed,
                    { std::min(pushed.n_rows, 8192u), 1, 1 });
    return copy;
}

void vk_tree_listed_attn(vk_tree_launcher & launcher, ggml_tensor * dst) {
    char * const room = (char *) GGML_PAD((uintptr_t) dst->data + ggml_nbytes(dst), ALIGNMENT);

    // nothing tracks the bytes after a result
    launcher.sync();

    for (int64_t s = 0; s < dst->ne[3]; ++s) {
        const ggml_tensor k = gather(launcher, dst, dst->src[1], s, room);
        const ggml_tensor v = gather(launcher, dst, dst->src[2], s, room + copy_size(dst->src[1], dst->src[5]));

        const ggml_tensor q = part_of(dst->src[0], s), mask = part_of(dst->src[3], s);

        ggml_tensor out = part_of(dst, s);

        launcher.sync();
        ggml_vk_flash_attn(launcher.ctx, launcher.subctx, &q, &k, &v, &mask, dst->src[4], &out);
        launcher.sync();
    }
}
