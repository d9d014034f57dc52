// Measures the quantized matrix multiplications of Qwen3.5-27B (Q4_K_M) and its Q8_0 draft on the GPU, through ggml.
//
//   bench-matmul [COLUMNS...]      (default: 1 8 16 24 32 64)
//
// Rates are bytes of weights over wall time, and include every kernel of the graph: quantizing the activations, adding
// partial sums and, for "layers", the norms, gates and residuals. Each graph has more weights than L2 holds.
// A second table has feed-forward networks of the 27B's shape in each type that the batch kernel takes.
// Nothing is timed unless the GPU first agrees with the CPU backend and is as accurate on heavy-tailed activations.

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpp.h"
#include "ggml.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <random>
#include <vector>

namespace {

constexpr int64_t N_EMBD  = 5120;
constexpr int64_t N_INNER = 6144;
constexpr int64_t N_FF    = 17408;
constexpr int64_t N_VOCAB = 248320;

// 8 layers have the model's mix of layer kinds and tensor types.
constexpr int N_LAYERS       = 8;
constexpr int N_MODEL_LAYERS = 64;

constexpr ggml_type Q4_K = GGML_TYPE_Q4_K;
constexpr ggml_type Q5_K = GGML_TYPE_Q5_K;
constexpr ggml_type Q6_K = GGML_TYPE_Q6_K;
constexpr ggml_type Q8_0 = GGML_TYPE_Q8_0;

constexpr ggml_type TYPES[] = { GGML_TYPE_Q2_K,
                                GGML_TYPE_IQ3_XXS,
                                GGML_TYPE_IQ3_S,
                                GGML_TYPE_Q3_K,
                                GGML_TYPE_IQ4_XS,
                                GGML_TYPE_IQ4_NL,
                                GGML_TYPE_Q4_0,
                                Q4_K,
                                Q5_K,
                                Q6_K,
                                Q8_0 };

// Matrices that share their input.
using group = std::vector<ggml_tensor *>;

struct layer {
    bool  attention;
    group in, out, up, down;
};

ggml_context_ptr new_context() {
    return ggml_context_ptr(ggml_init({ 1024 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true }));
}

// Student's t with 3 degrees of freedom has outliers like those of real activations.
std::vector<float> heavy_tailed(size_t n) {
    std::mt19937                       rng(1);
    std::student_t_distribution<float> distribution(3.0f);

    std::vector<float> values(n);
    std::generate(values.begin(), values.end(), [&] { return distribution(rng); });
    return values;
}

// A prime number of random blocks, which is repeated to fill a tensor.
const std::vector<char> & weight_pool(ggml_type type) {
    static std::map<ggml_type, std::vector<char>> pools;

    std::vector<char> & pool = pools[type];
    if (pool.empty()) {
        std::mt19937                    rng(type);
        std::normal_distribution<float> distribution(0.0f, 0.015f);

        std::vector<float> values(521 * 256);
        std::generate(values.begin(), values.end(), [&] { return distribution(rng); });
        pool.resize(ggml_row_size(type, values.size()));
        ggml_quantize_chunk(type, values.data(), pool.data(), 0, 1, values.size(), nullptr);
        while (pool.size() < (1 << 22)) {
            const std::vector<char> copy = pool;
            pool.insert(pool.end(), copy.begin(), copy.end());
        }
    }
    return pool;
}

void fill(ggml_tensor * t, const void * pool, size_t pool_size) {
    for (size_t offset = 0; offset < ggml_nbytes(t); offset += pool_size) {
        ggml_backend_tensor_set(t, pool, offset, std::min(pool_size, ggml_nbytes(t) - offset));
    }
}

struct model {
    ggml_context_ptr        ctx = new_context();
    ggml_backend_buffer_ptr buffer;

    std::vector<layer> layers;
    std::vector<layer> draft;
    std::vector<layer> by_type;  // a feed-forward network of each type
    group              head;
    group              probes;  // a small matrix of each type
    ggml_tensor *      values;  // activations and norm weights are views of it

    model(ggml_backend_t backend, int n_layers, int n_draft_layers, int64_t n_vocab, int64_t n_ff_by_type) {
        const auto mat = [&](ggml_type type, int64_t nrows, int64_t k = N_EMBD) {
            return ggml_new_tensor_2d(ctx.get(), type, k, nrows);
        };
        for (int i = 0; i < n_layers; ++i) {
            layer l;
            l.attention = i % 4 == 3;
            if (l.attention) {
                l.in  = { mat(Q4_K, 2 * N_INNER), mat(Q4_K, 1024), mat(i % 8 == 3 ? Q6_K : Q4_K, 1024) };
                l.out = { mat(Q4_K, N_EMBD, N_INNER) };
            } else {
                l.in  = { mat(Q5_K, 10240), mat(Q4_K, N_INNER), mat(Q8_0, 48), mat(Q8_0, 48) };
                l.out = { mat(Q5_K, N_EMBD, N_INNER) };
            }
            l.up   = { mat(Q4_K, N_FF), mat(Q4_K, N_FF) };
            l.down = { mat(i % 2 ? Q6_K : Q4_K, N_EMBD, N_FF) };
            layers.push_back(l);
        }
        for (int i = 0; i < n_draft_layers; ++i) {
            layer l;
            l.attention = true;
            l.in        = { mat(Q8_0, 4096), mat(Q8_0, 1024), mat(Q8_0, 1024) };
            l.out       = { mat(Q8_0, N_EMBD, 4096) };
            l.up        = { mat(Q8_0, N_FF), mat(Q8_0, N_FF) };
            l.down      = { mat(Q8_0, N_EMBD, N_FF) };
            draft.push_back(l);
        }
        for (const ggml_type type : TYPES) {
            layer l = {};
            l.up    = { mat(type, n_ff_by_type), mat(type, n_ff_by_type) };
            l.down  = { mat(type, N_EMBD, n_ff_by_type) };
            by_type.push_back(l);
            probes.push_back(mat(type, 199));
        }
        head   = { mat(Q6_K, n_vocab) };
        values = mat(GGML_TYPE_F32, 512, N_FF);

        buffer.reset(ggml_backend_alloc_ctx_tensors(ctx.get(), backend));
        if (!buffer) {
            GGML_ABORT("not enough memory on %s", ggml_backend_name(backend));
        }
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

        const std::vector<float> pool = heavy_tailed(N_EMBD * 64);
        for (ggml_tensor * t = ggml_get_first_tensor(ctx.get()); t; t = ggml_get_next_tensor(ctx.get(), t)) {
            if (t == values) {
                fill(t, pool.data(), pool.size() * sizeof(float));
            } else {
                fill(t, weight_pool(t->type).data(), weight_pool(t->type).size());
            }
        }
    }
};

// A graph on one backend, placed by ggml's allocator as a model's is.
struct graph {
    ggml_backend_t   backend;
    const model &    m;
    const int64_t    ncols;
    ggml_context_ptr ctx = new_context();
    ggml_cgraph *    gf  = ggml_new_graph(ctx.get());
    ggml_gallocr_ptr allocator;
    double           weight_bytes = 0.0;

    graph(ggml_backend_t backend, const model & m, int64_t ncols) : backend(backend), m(m), ncols(ncols) {}

    ggml_tensor * values(int64_t ne0, int64_t ne1) {
        return ggml_view_2d(ctx.get(), m.values, ne0, ne1, ne0 * sizeof(float), 0);
    }

    group multiply(const group & matrices, ggml_tensor * y) {
        group products;
        for (ggml_tensor * x : matrices) {
            products.push_back(ggml_mul_mat(ctx.get(), x, y));
            ggml_build_forward_expand(gf, products.back());
            weight_bytes += ggml_nbytes(x);
        }
        return products;
    }

    group multiply(const group & matrices) { return multiply(matrices, values(matrices[0]->ne[0], ncols)); }

    void add_products(const std::vector<layer> & layers) {
        for (const layer & l : layers) {
            for (const group & matrices : { l.in, l.out, l.up, l.down }) {
                multiply(matrices);
            }
        }
    }

    ggml_tensor * norm(ggml_tensor * t) {
        return ggml_mul(ctx.get(), ggml_rms_norm(ctx.get(), t, 1e-6f), values(t->ne[0], 1));
    }

    // Returns the new residual.
    ggml_tensor * add_feed_forward(const layer & l, ggml_tensor * residual) {
        const group up = multiply(l.up, norm(residual));
        return ggml_add(ctx.get(), multiply(l.down, ggml_swiglu_split(ctx.get(), up[0], up[1]))[0], residual);
    }

    // The target's layers, with a slice of the first product in place of attention or DeltaNet.
    ggml_tensor * add_layers(size_t n_layers) {
        ggml_context * c = ctx.get();

        const auto heads = [&](ggml_tensor * t, int64_t size, int64_t stride) {
            return ggml_view_3d(c, t, size, N_INNER / size, ncols, stride * sizeof(float), t->nb[1], 0);
        };

        ggml_tensor * residual = values(N_EMBD, ncols);
        for (size_t i = 0; i < n_layers; ++i) {
            const layer & l  = m.layers[i];
            const group   in = multiply(l.in, norm(residual));

            ggml_tensor * cur;
            if (l.attention) {
                cur = ggml_sigmoid(c, ggml_cont_2d(c, heads(in[0], 256, 512), N_INNER, ncols));
                cur = ggml_mul(c, values(N_INNER, ncols), cur);
            } else {
                cur = ggml_mul(c, norm(heads(in[0], 128, 128)), ggml_silu(c, heads(in[1], 128, 128)));
                cur = ggml_reshape_2d(c, cur, N_INNER, ncols);
            }
            residual = add_feed_forward(l, ggml_add(c, multiply(l.out, cur)[0], residual));
        }
        ggml_build_forward_expand(gf, residual);
        return residual;
    }

    void compute() {
        if (!allocator) {
            allocator.reset(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend)));
            GGML_ASSERT(ggml_gallocr_alloc_graph(allocator.get(), gf));
        }
        GGML_ASSERT(ggml_backend_graph_compute_async(backend, gf) == GGML_STATUS_SUCCESS);
    }

    std::vector<float> result(ggml_tensor * t) {
        ggml_set_output(t);
        compute();
        ggml_backend_synchronize(backend);

        std::vector<float> data(ggml_nelements(t));
        ggml_backend_tensor_get(t, data.data(), 0, ggml_nbytes(t));
        return data;
    }

    // Mean seconds per run, once the first runs have captured a CUDA graph.
    double seconds() {
        constexpr int n_warmup = 4;
        constexpr int n_runs   = 20;

        int64_t start = 0;
        for (int i = -n_warmup; i < n_runs; ++i) {
            if (i == 0) {
                ggml_backend_synchronize(backend);
                start = ggml_time_us();
            }
            compute();
        }
        ggml_backend_synchronize(backend);
        return 1e-6 * (ggml_time_us() - start) / n_runs;
    }
};

double relative_error(const std::vector<float> & values, const std::vector<float> & reference) {
    double error = 0.0;
    double norm  = 0.0;
    for (size_t i = 0; i < values.size(); ++i) {
        error += std::pow(values[i] - reference[i], 2);
        norm += std::pow(reference[i], 2);
    }
    return std::sqrt(error / norm);
}

// The product of a probe with activations that are not quantized.
std::vector<float> exact_product(const ggml_tensor * x, const ggml_tensor * y, int64_t ncols) {
    const int64_t k = x->ne[0];

    std::vector<float> weights(ggml_nelements(x));
    ggml_get_type_traits(x->type)->to_float(x->data, weights.data(), weights.size());

    std::vector<float> product;
    for (int64_t col = 0; col < ncols; ++col) {
        for (int64_t row = 0; row < x->ne[1]; ++row) {
            double sum = 0.0;
            for (int64_t i = 0; i < k; ++i) {
                sum += double(weights[row * k + i]) * ((const float *) y->data)[col * k + i];
            }
            product.push_back(sum);
        }
    }
    return product;
}

bool check(ggml_backend_t gpu, const model & m_gpu) {
    constexpr int     n_layers = 4;
    constexpr int64_t ncols    = 24;

    const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    const model            m_cpu(cpu.get(), n_layers, 0, 1, 256);

    bool ok = true;
    for (size_t i = 0; i < m_cpu.probes.size(); ++i) {
        graph g_gpu(gpu, m_gpu, ncols);
        graph g_cpu(cpu.get(), m_cpu, ncols);

        const std::vector<float> exact = exact_product(m_cpu.probes[i], m_cpu.values, ncols);

        const double error_gpu = relative_error(g_gpu.result(g_gpu.multiply({ m_gpu.probes[i] })[0]), exact);
        const double error_cpu = relative_error(g_cpu.result(g_cpu.multiply({ m_cpu.probes[i] })[0]), exact);
        printf("%s, error against F32: GPU %.4e, CPU %.4e\n", ggml_type_name(m_cpu.probes[i]->type), error_gpu,
               error_cpu);

        // The two may round a few activations in opposite directions.
        ok = ok && error_gpu <= 1.01 * error_cpu;
    }

    // Rounding the activations before 16 products in a row costs a few percent; a wrong result costs about 100.
    graph g_gpu(gpu, m_gpu, ncols);
    graph g_cpu(cpu.get(), m_cpu, ncols);

    const double difference =
        relative_error(g_gpu.result(g_gpu.add_layers(n_layers)), g_cpu.result(g_cpu.add_layers(n_layers)));
    printf("%d layers, GPU against CPU: %.4e\n\n", n_layers, difference);
    return ok && difference < 0.2;
}

void print_types(ggml_backend_t gpu, const model & m, const std::vector<int64_t> & column_counts) {
    printf("\n%7s", "columns");
    for (const ggml_type type : TYPES) {
        printf(" %7s", ggml_type_name(type));
    }
    printf("   (TB/s)\n");

    for (const int64_t ncols : column_counts) {
        printf("%7d", int(ncols));
        for (const layer & l : m.by_type) {
            graph g(gpu, m, ncols);

            ggml_tensor * residual = g.values(N_EMBD, ncols);
            for (int i = 0; i < N_LAYERS; ++i) {
                residual = g.add_feed_forward(l, residual);
            }
            ggml_build_forward_expand(g.gf, residual);
            printf(" %7.2f", 1e-12 * g.weight_bytes / g.seconds());
        }
        printf("\n");
    }
}

}  // namespace

int main(int argc, char ** argv) {
    std::vector<int64_t> column_counts;
    for (int i = 1; i < argc; ++i) {
        column_counts.push_back(atoi(argv[i]));
        if (column_counts.back() < 1 || column_counts.back() > 512) {
            fprintf(stderr, "usage: %s [COLUMNS...]    each from 1 to 512\n", argv[0]);
            return 2;
        }
    }
    if (column_counts.empty()) {
        column_counts = { 1, 8, 16, 24, 32, 64 };
    }

    ggml_time_init();
    ggml_backend_load_all();
    const ggml_backend_ptr gpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_GPU, nullptr));
    if (!gpu) {
        fprintf(stderr, "no GPU found\n");
        return 1;
    }
    printf("%s\n", ggml_backend_dev_description(ggml_backend_get_device(gpu.get())));

    const model m(gpu.get(), N_LAYERS, 5, N_VOCAB, N_FF);
    if (!check(gpu.get(), m)) {
        fprintf(stderr, "the GPU's results are wrong\n");
        return 1;
    }

    printf("%7s | %16s | %16s | %16s | %16s\n", "columns", "target matmuls", "target layers", "head", "draft matmuls");
    for (const int64_t ncols : column_counts) {
        struct cost {
            double bytes, seconds;
        };

        const auto measure = [&](const std::function<void(graph &)> & build) {
            graph g(gpu.get(), m, ncols);
            build(g);
            return cost{ g.weight_bytes, g.seconds() };
        };

        const cost head = measure([&](graph & g) { g.multiply(m.head); });

        // All of the target: its layers and the head.
        const auto whole = [&](const cost & c) {
            constexpr int n = N_MODEL_LAYERS / N_LAYERS;
            return cost{ n * c.bytes + head.bytes, n * c.seconds + head.seconds };
        };

        printf("%7d", int(ncols));
        for (const cost & c : { whole(measure([&](graph & g) { g.add_products(m.layers); })),
                                whole(measure([&](graph & g) { g.add_layers(N_LAYERS); })), head,
                                measure([&](graph & g) { g.add_products(m.draft); }) }) {
            printf(" | %5.2f ms %4.2f TB/s", 1e3 * c.seconds, 1e-12 * c.bytes / c.seconds);
        }
        printf("\n");
    }
    print_types(gpu.get(), m, column_counts);
}
