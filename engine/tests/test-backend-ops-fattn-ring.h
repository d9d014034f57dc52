#pragma once

// Cases for the CUDA backend's fattn-ring.cu. Part of test-backend-ops.cpp, which includes it after test_case.
//
// Of the kernels for GGML_OP_FLASH_ATTN_EXT, only that one never reads a hidden tile. Where it should run, such tiles hold NaN.

#include "ggml-tree.h"

struct test_flash_attn_ring : public test_case {
    const int64_t   D;
    const int64_t   n_head_kv;
    const int64_t   group;
    const int64_t   n_kv;
    const int64_t   n_nodes;
    const int64_t   n_seqs;
    const ggml_type type_K;
    const ggml_type type_V;
    const bool      by_rows;  // the sequences share one cache, and each lists its cells
    const bool      as_prompt;

    static constexpr int64_t HOLE_BEGIN = 64;
    static constexpr int64_t HOLE_END   = 128;

    ggml_tensor * k;
    ggml_tensor * v;

    std::string vars() override {
        return VARS_TO_STR10(D, n_head_kv, group, n_kv, n_nodes, n_seqs, type_K, type_V, by_rows, as_prompt);
    }

    std::string op_desc(ggml_tensor *) override { return "FLASH_ATTN_RING"; }

    double max_nmse_err() override { return 5e-4; }

    uint64_t op_flops(ggml_tensor *) override { return 4 * D * n_head_kv * group * n_kv * n_nodes * n_seqs; }

    test_flash_attn_ring(int64_t   D,
                         int64_t   n_head_kv,
                         int64_t   group,
                         int64_t   n_kv,
                         int64_t   n_nodes,
                         int64_t   n_seqs,
                         ggml_type type_K,
                         ggml_type type_V,
                         bool      by_rows   = false,
                         bool      as_prompt = false) :
        D(D),
        n_head_kv(n_head_kv),
        group(group),
        n_kv(n_kv),
        n_nodes(n_nodes),
        n_seqs(n_seqs),
        type_K(type_K),
        type_V(type_V),
        by_rows(by_rows),
        as_prompt(as_prompt) {}

    ggml_tensor * build_graph(ggml_context * ctx) override {
        // heads are inside tokens, as in a cache
        const auto by_head = [&](ggml_type type, int64_t n_head, int64_t n_tokens, int64_t n_streams) {
            return ggml_permute(ctx, ggml_new_tensor_4d(ctx, type, D, n_head, n_tokens, n_streams), 0, 2, 1, 3);
        };

        ggml_tensor * q    = by_head(GGML_TYPE_F32, n_head_kv * group, n_nodes, n_seqs);
        k                  = by_head(type_K, n_head_kv, by_rows ? 2 * n_kv : n_kv, by_rows ? 1 : n_seqs);
        v                  = by_head(type_V, n_head_kv, by_rows ? 2 * n_kv : n_kv, by_rows ? 1 : n_seqs);
        ggml_tensor * mask = ggml_set_name(ggml_new_tensor_4d(ctx, GGML_TYPE_F16, n_kv, n_nodes, 1, n_seqs), "mask");

        const float scale = 4.0f / sqrtf(D);  // sharp enough for a wrong key to show

        if (by_rows) {
            ggml_tensor * rows = ggml_set_name(ggml_new_tensor_2d(ctx, GGML_TYPE_I32, n_kv, n_seqs), "rows");
            ggml_tensor * out  = ggml_flash_attn_ext_rows(ctx, q, k, v, mask, rows, scale, 0.0f, 0.0f);

            if (as_prompt) {
                ggml_set_prompt_bits(out);
            }
            return out;
        }
        return ggml_flash_attn_ext(ctx, q, k, v, mask, scale, 0.0f, 0.0f);
    }

    // it needs the same GPUs as tree attention
    bool should_run() const {
        ggml_backend_dev_t dev = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(k->buffer));

        const ggml_context_ptr ctx(ggml_init({ 5 * ggml_tensor_overhead(), nullptr, /*.no_alloc =*/true }));

        ggml_tensor * cache = ::ggml_new_tensor_1d(ctx.get(), type_K, D);
        ggml_tensor * op    = ggml_attn_tree(ctx.get(), ::ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, D), cache, cache,
                                             ::ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, 1),
                                             ::ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, 4), 1.0f);

        return dev && ggml_backend_dev_type(dev) == GGML_BACKEND_DEVICE_TYPE_GPU &&
               ggml_backend_dev_supports_op(dev, op);
    }

    void initialize_tensors(ggml_context * ctx) override {
        for (ggml_tensor * t = ggml_get_first_tensor(ctx); t != nullptr; t = ggml_get_next_tensor(ctx, t)) {
            if (!t->view_src && t->type != GGML_TYPE_I32) {
                init_tensor_uniform(t);
            }
        }

        std::mt19937 rng(n_kv + n_nodes);

        const ggml_fp16_t hidden  = ggml_fp32_to_fp16(-INFINITY);
        const int64_t     n_used  = by_rows ? n_kv - n_kv / 8 : n_kv;
        const int64_t     n_first = std::max<int64_t>(0, n_used - 2 * n_nodes);
        const int64_t     n_dense = n_first / 2;

        std::vector<ggml_fp16_t> mask(n_kv * n_nodes * n_seqs, hidden);
        std::vector<int32_t>     rows(n_kv * n_seqs, -1);

        for (int64_t s = 0; s < n_seqs; ++s) {
            ggml_fp16_t * root = mask.data() + s * n_nodes * n_kv;

            // the context has a long hole, and single ones in its second half
            for (int64_t c = 0; c < n_used; ++c) {
                root[c] = c < n_first && (c < n_dense || rng() % 8) && (c < HOLE_BEGIN || c >= HOLE_END) ? 0 : hidden;
                rows[s * n_kv + c] = 2 * c + rng() % 2;
            }
            for (int64_t i = 0; i < n_nodes; ++i) {
                if (i > 0) {
                    std::copy_n(root + rng() % i * n_kv, n_kv, root + i * n_kv);
                }
                root[i * n_kv + std::min(n_used - 1, n_first + 2 * i + 1)] = 0;
            }
        }

        // the kernel looks for hidden tiles if the mask's rows are aligned to 16 bytes
        if (n_first >= HOLE_END && n_kv % 8 == 0 && should_run()) {
            const int64_t spread = by_rows ? 2 : 1;
            for (ggml_tensor * t : { k, v }) {
                const std::vector<uint8_t> nans(spread * (HOLE_END - HOLE_BEGIN) * t->nb[1], 0xff);
                ggml_backend_tensor_set(t->view_src, nans.data(), spread * HOLE_BEGIN * t->nb[1], nans.size());
            }
        }

        ggml_backend_tensor_set(ggml_get_tensor(ctx, "mask"), mask.data(), 0, mask.size() * sizeof(mask[0]));
        if (by_rows) {
            ggml_backend_tensor_set(ggml_get_tensor(ctx, "rows"), rows.data(), 0, rows.size() * sizeof(rows[0]));
        }
    }
};

static void add_fattn_ring_test_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    constexpr ggml_type F16 = GGML_TYPE_F16;
    constexpr ggml_type Q8  = GGML_TYPE_Q8_0;
    constexpr ggml_type Q4  = GGML_TYPE_Q4_0;

    for (const int64_t D : { 128, 256 }) {
        for (const ggml_type type : { Q4, Q8 }) {
            for (const int64_t n_nodes : { 2, 7, 24, 33, 64 }) {
                cases.emplace_back(new test_flash_attn_ring(D, 2, 6, 256 + 3 * n_nodes, n_nodes, 1, type, type));
            }
            cases.emplace_back(new test_flash_attn_ring(D, 1, 4, 2056, 1, 1, type, type));
            cases.emplace_back(new test_flash_attn_ring(D, 3, 1, 13, 5, 2, type, type));
            cases.emplace_back(new test_flash_attn_ring(D, 2, 8, 512, 16, 3, type, type, true));
            cases.emplace_back(new test_flash_attn_ring(D, 1, 3, 256, 9, 1, type, type == Q4 ? Q8 : F16));
        }
    }

    // Past 512 keys, Hopper takes a head of 256 in groups of 64 rows.
    for (const ggml_type type : { F16, Q8, Q4 }) {
        for (const int64_t n_nodes : { 10, 11, 24, 32, 33 }) {
            cases.emplace_back(new test_flash_attn_ring(256, 2, 6, 520 + 4 * n_nodes, n_nodes, 1, type, type));
        }
    }
    cases.emplace_back(new test_flash_attn_ring(256, 16, 4, 1544, 9, 1, Q4, Q8));    // its ring goes round
    cases.emplace_back(new test_flash_attn_ring(256, 20, 5, 1024, 450, 2, Q4, Q4));  // several launches

    // prompts
    for (const ggml_type type : { F16, Q4 }) {
        cases.emplace_back(new test_flash_attn_ring(256, 2, 6, 768, 131, 1, type, type));
        cases.emplace_back(new test_flash_attn_ring(256, 1, 4, 1024, 200, 2, type, type, true));
        cases.emplace_back(new test_flash_attn_ring(128, 2, 2, 128, 9, 3, type, type, true, true));
    }
    cases.emplace_back(new test_flash_attn_ring(128, 40, 5, 256, 110, 2, Q8, Q8));  // several launches
    cases.emplace_back(new test_flash_attn_ring(256, 2, 6, 16384, 24, 1, Q4, Q4));
}

static void add_fattn_ring_perf_cases(std::vector<std::unique_ptr<test_case>> & cases) {
    for (const ggml_type type : { GGML_TYPE_F16, GGML_TYPE_Q4_0 }) {
        for (const int64_t n_kv : { 4096, 65536 }) {
            cases.emplace_back(new test_flash_attn_ring(256, 4, 6, n_kv, 512, 1, type, type));
        }
    }
}
