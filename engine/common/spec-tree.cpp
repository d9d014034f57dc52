#include "spec-tree.h"

#include "../src/llama-ext.h"
#include "llama-tree.h"
#include "log.h"
#include "speculative.h"

#include <algorithm>
#include <stdexcept>

// used where the budget is automatic but there is nothing to learn from: no pass is measured yet, or acceptance is synthetic
static constexpr int32_t N_NODES_USUAL_GPU = 24;
static constexpr int32_t N_NODES_USUAL_CPU = 4;

static bool runs_on_gpu(llama_context * ctx) {
    size_t n_device = 0;
    size_t n_host   = 0;
    for (const auto & [buft, size] : llama_get_memory_breakdown(ctx)) {
        const bool is_cpu = !ggml_backend_buft_get_device(buft) || ggml_backend_buft_is_host(buft) ||
                            ggml_backend_dev_type(ggml_backend_buft_get_device(buft)) == GGML_BACKEND_DEVICE_TYPE_CPU;
        (is_cpu ? n_host : n_device) += size.model;
    }
    return n_device > n_host;
}

static uint32_t kv_step(bool on_gpu) {
    return on_gpu ? 1024 : 256;  // a GPU loses less on masked cells than on capturing its graphs again
}

// the chance to accept one more token, for each length of the chain and each depth
static std::vector<std::vector<double>> resolve_synth(common_params_speculative params, int32_t n_depth) {
    const std::vector<double> all = common_speculative_synth_rates_resolve(&params, n_depth);
    if (all.empty()) {
        return {};
    }

    LOG_WRN("%s", "synthetic speculative acceptance is enabled for benchmarking; generated output is not valid\n");

    const double length = params.synth_len;

    std::vector<std::vector<double>> probs(n_depth + 1);
    for (int32_t n = 1; n <= n_depth; ++n) {
        params.synth_len = std::min(length, n + 1.0);

        const auto rates = params.synth_rates.empty() ? common_speculative_synth_rates_resolve(&params, n) : all;
        for (int32_t d = 0; d < n; ++d) {
            probs[n].push_back(rates[d] > 0.0 ? rates[d] / (d > 0 ? rates[d - 1] : 1.0) : 0.0);
        }
    }
    return probs;
}

void common_tree_stats::count(size_t n_drafted, size_t n_accepted) {
    rounds++;
    drafted += n_drafted;
    accepted += n_accepted;

    histogram.resize(std::max(histogram.size(), n_accepted + 1));
    histogram[n_accepted]++;
}

common_tree_engine::common_tree_engine(const common_params_speculative & params,
                                       llama_context *                   ctx_tgt,
                                       llama_context *                   ctx_dft) :
    params(params),
    ctx(ctx_tgt),
    on_gpu(runs_on_gpu(ctx_tgt)),
    ragged(llama_n_ctx_seq(ctx_tgt) == llama_n_ctx(ctx_tgt)),
    synth_rngs(llama_n_seq_max(ctx_tgt)),
    batch(ctx_tgt) {
    if (const char * reason = llama_tree_refusal(ctx)) {
        throw std::runtime_error(reason);
    }

    if (ctx_dft) {
        drafter = std::make_unique<common_tree_draft>(ctx, ctx_dft, params.tree.window, kv_step(on_gpu), on_gpu);
    }

    const int32_t n_depth = drafter ? std::min(drafter->n_depth(), params.tree.n_depth_max) : 0;

    n_nodes_max =
        std::min<int32_t>(1 + (params.tree.budget == 0 ? n_depth : params.tree.budget_max()), llama_n_ubatch(ctx));
    synth_probs = resolve_synth(params, n_depth);

    if (!llama_tree_reserve(ctx, n_nodes_max)) {
        throw std::runtime_error(string_format("no memory for trees of %d nodes: lower the budget", n_nodes_max));
    }
}

common_tree_engine::~common_tree_engine() {
    llama_tree_reserve(ctx, 0);
}

void common_tree_engine::observe(const common_batch & seen, const std::function<llama_pos(llama_seq_id)> & pos_end) {
    std::vector<common_tree_draft::run> runs;

    for (int32_t i = 0; drafter && i < seen.size(); ++i) {
        const auto & t = seen.tokens[i];
        if (t.id == LLAMA_TOKEN_NULL) {
            continue;  // the draft was trained on text
        }
        if (runs.empty() || runs.back().seq_id != t.seq_id ||
            runs.back().pos + (llama_pos) runs.back().rows.size() != t.pos[0]) {
            runs.push_back({ t.seq_id, t.pos[0], pos_end(t.seq_id), {} });
        }
        runs.back().rows.push_back(i);
    }

    if (!runs.empty()) {
        drafter->inject(std::move(runs), false);
    }
}

void common_tree_engine::observe(llama_seq_id seq_id, llama_pos pos, int32_t n_tokens, llama_pos pos_end) {
    batch.clear();
    for (int32_t i = 0; i < n_tokens; ++i) {
        batch.add(0, pos + i, seq_id, false);
    }
    observe(batch, [&](llama_seq_id) { return pos_end; });
}

void common_tree_engine::begin(llama_seq_id seq_id, uint32_t seed) {
    synth_rngs[seq_id].seed(seed == LLAMA_DEFAULT_SEED ? std::random_device{}() : seed);
    gate.restart();
}

bool common_tree_engine::round(const std::vector<common_tree_request> & requests,
                               const sample_fn &                        sample,
                               const emit_fn &                          emit) {
    if (!verify(requests)) {
        return false;
    }
    finish(sample, emit);
    return true;
}

void common_tree_engine::finish(const sample_fn & sample, const emit_fn & emit) {
    try {
        for (size_t i = 0; i < walks.size(); ++i) {
            for (int32_t row = walks[i].first_row; row >= 0;) {
                llama_token   token = sample(i, row);
                const int32_t next  = step(i, token);

                // a recurrent state cannot go back, so a stop has to be known before the commit
                if (!emit(i, row, token)) {
                    keep(i, walks[i].sampled.size());
                    break;
                }
                row = next;
            }
        }
    } catch (...) {
        for (size_t i = 0; i < walks.size(); ++i) {
            keep(i, 0);
        }
        commit();
        throw;
    }

    commit();
}

bool common_tree_engine::verify(const std::vector<common_tree_request> & requests) {
    if (pending) {
        throw std::logic_error("the last tree is still pending: commit it first");
    }

    walks.assign(requests.size(), {});
    for (size_t i = 0; i < requests.size(); ++i) {
        walks[i].request = requests[i];
        walks[i].path    = { 0 };
        walks[i].is_auto = !requests[i].tree && synth_probs.empty() &&
                           requests[i].budget.value_or(params.tree.budget) == COMMON_TREE_BUDGET_AUTO;
    }

    const int64_t t0 = ggml_time_us();
    draft();
    const int64_t t1 = ggml_time_us();
    grow();
    choose_size();
    const int64_t t2 = ggml_time_us();

    // smaller trees may still fit a cache that is nearly full
    while (!decode()) {
        if (batch.size() == (int32_t) walks.size()) {
            return false;
        }
        const size_t n_nodes = batch.size() / walks.size() / 2;
        for (walk & w : walks) {
            w.tree.nodes.resize(std::clamp<size_t>(n_nodes, 1, w.tree.nodes.size()));
        }
    }

    pending       = true;
    t_verified_us = ggml_time_us();
    t_verify_us   = t_verified_us - t2;

    stats.t_draft_us += t1 - t0;
    stats.t_grow_us += t2 - t1;
    stats.t_verify_us += t_verify_us;

    return true;
}

// the most drafted nodes that the request can have in this round
int32_t common_tree_engine::budget_of(const common_tree_request & request) const {
    int32_t budget = request.budget.value_or(params.tree.budget == 0 ? budget_max() : params.tree.budget);
    if (budget == COMMON_TREE_BUDGET_AUTO) {
        budget = synth_probs.empty() ? budget_max() : N_NODES_USUAL_GPU - 1;
    }

    const int32_t n_share = llama_n_ubatch(ctx) / walks.size();
    const int32_t n_room  = llama_n_ctx_seq(ctx) - request.pos;

    return request.n_depth_max <= 0 ? 0 : std::max(0, std::min({ budget, budget_max(), n_share - 1, n_room - 1 }));
}

void common_tree_engine::draft() {
    t_draft_us = 0;

    std::vector<walk *> wanting;
    bool                insisted = false;
    for (walk & w : walks) {
        if (drafter && !w.request.tree && budget_of(w.request) > 0) {
            wanting.push_back(&w);
            insisted |= !w.is_auto;
        }
    }

    if (wanting.empty() || !(insisted || gate.should_draft(costs.estimate(walks.size(), walks.size())))) {
        return;
    }

    std::vector<common_tree_draft::anchor> anchors;
    for (const walk * w : wanting) {
        anchors.push_back({ w->request.seq_id, w->request.pos, w->request.root });
    }

    const int64_t t0 = ggml_time_us();

    auto lattices = drafter->propose(anchors);
    for (size_t i = 0; i < wanting.size(); ++i) {
        wanting[i]->lattice = std::move(lattices[i]);
    }

    t_draft_us = std::max<int64_t>(1, ggml_time_us() - t0);
}

common_tree_calibration & common_tree_engine::calibration_at(float temp) {
    return calibrations[(temp > 0.2f) + (temp > 0.7f) + (temp > 1.1f)];
}

void common_tree_engine::grow() {
    const bool is_chain = params.tree.budget == 0;

    for (walk & w : walks) {
        const common_tree_request & r = w.request;

        const common_tree_limits limits = { budget_of(r), std::min(r.n_depth_max, params.tree.n_depth_max),
                                            is_chain ? 1 : INT32_MAX };

        if (r.tree) {
            w.tree = *r.tree;
            w.tree.nodes.resize(std::min<size_t>(w.tree.nodes.size(), limits.n_nodes + 1));
            continue;
        }

        if (!synth_probs.empty()) {
            // Random weights give a flat tree. Seed it with the top-1 chain, for the walk to follow.
            for (int32_t row = w.lattice.rows.empty() ? -1 : 0; row >= 0;) {
                const auto & best = w.lattice.rows[row].candidates.front();

                w.match.branch.tokens.push_back(best.token);
                w.match.branch.probs.push_back(0.999f);
                row = best.next;
            }
        } else if (params.tree.lookup && !is_chain && limits.n_nodes > 0) {
            w.match = lookup.find(r.history, r.n_history, r.root, limits.n_nodes);
        }

        if (w.is_auto) {
            common_tree_lattice calibrated = w.lattice;
            calibration_at(r.temp).apply(calibrated);

            w.tree = common_tree_build(r.root, calibrated, w.match.branch, limits);
        } else {
            w.tree = common_tree_build(r.root, w.lattice, w.match.branch, limits);
        }
    }
}

void common_tree_engine::choose_size() {
    std::vector<common_tree_claim> claims;
    for (const walk & w : walks) {
        claims.push_back({ &w.tree, w.is_auto, (int32_t) w.tree.nodes.size() > budget_of(w.request) });
    }

    const auto sizes = common_tree_choose_sizes(claims, costs, t_draft_us > 0 ? gate.draft_cost_us() : 0.0, ragged,
                                                on_gpu ? N_NODES_USUAL_GPU : N_NODES_USUAL_CPU);

    for (size_t i = 0; i < walks.size(); ++i) {
        walks[i].tree.nodes.resize(sizes[i]);
    }
}

int32_t common_tree_engine::padded_size(const walk & w) const {
    size_t n = w.tree.nodes.size();
    for (size_t i = 0; !ragged && i < walks.size(); ++i) {
        n = std::max(n, walks[i].tree.nodes.size());
    }
    return std::min<int32_t>(n, std::max<int32_t>(1, llama_n_ctx_seq(ctx) - w.request.pos));
}

// false if the cache has no room
bool common_tree_engine::decode() {
    std::vector<int32_t> parents;

    batch.clear();
    for (walk & w : walks) {
        w.first_row = batch.size();

        for (int32_t i = 0; i < padded_size(w); ++i) {
            // padding is children of the root that the walk does not know
            const auto node =
                i < (int32_t) w.tree.nodes.size() ? w.tree.nodes[i] : common_tree::node{ w.request.root, 0, 1 };

            batch.add(node.token, w.request.pos + node.depth, w.request.seq_id, true);
            parents.push_back(node.parent < 0 ? -1 : w.first_row + node.parent);
        }
    }

    llama_batch_ext * ext = batch.get();
    for (int32_t i = 0; i < batch.size(); ++i) {
        llama_batch_ext_set_parent(ext, i, parents[i]);
    }
    llama_batch_ext_keep_graph(ext, kv_step(on_gpu));
    llama_batch_ext_set_top_logits(ext, LLAMA_TOP_LOGITS_MAX);

    const int32_t status = llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, ext);
    if (status != 0 && status != 1) {
        for (size_t i = 0; status != -1 && i < walks.size(); ++i) {
            llama_memory_seq_rm(llama_get_memory(ctx), walks[i].request.seq_id, walks[i].request.pos, -1);
        }
        throw std::runtime_error(string_format("the target's pass over the tree failed with status %d", status));
    }

    llama_synchronize(ctx);
    return status == 0;
}

int32_t common_tree_engine::step(size_t i, llama_token & token) {
    walk & w = walks.at(i);
    if (!pending || w.sampled.size() >= w.path.size()) {
        throw std::logic_error("the walk has ended");
    }

    int32_t child = w.tree.child(w.path.back(), token);

    if (!synth_probs.empty() && !w.request.tree) {
        const size_t n_chain =
            std::count_if(w.tree.nodes.begin() + 1, w.tree.nodes.end(), [](const auto & n) { return n.on_branch; });
        const size_t depth = w.sampled.size();

        child = -1;
        if (depth < n_chain && std::bernoulli_distribution(synth_probs[n_chain][depth])(synth_rngs[w.request.seq_id]) &&
            !llama_vocab_is_eog(llama_model_get_vocab(llama_get_model(ctx)), w.match.branch.tokens[depth])) {
            token = w.match.branch.tokens[depth];
            child = w.tree.child(w.path.back(), token);
        }
    }

    w.sampled.push_back(token);
    if (child < 0) {
        return -1;
    }

    w.path.push_back(child);
    return w.first_row + child;
}

void common_tree_engine::keep(size_t i, size_t n_keep) {
    auto & path = walks.at(i).path;
    path.resize(std::min(path.size(), n_keep));
}

void common_tree_engine::commit() {
    if (!pending) {
        return;
    }
    pending = false;

    const int64_t t0 = ggml_time_us();

    // only the accepted path's features: any others would leave the text right and the draft misinformed
    std::vector<common_tree_draft::run> runs;

    bool ok      = true;
    bool is_idle = !gate.needs_features();
    for (const walk & w : walks) {
        ok &= llama_tree_commit(ctx, w.request.seq_id, w.path.empty() ? -1 : w.path.back());
        is_idle &= w.is_auto;

        runs.push_back({ w.request.seq_id, w.request.pos, w.request.pos, {} });
        for (const int32_t node : w.path) {
            runs.back().rows.push_back(w.first_row + node);
        }
    }
    if (!ok) {
        throw std::runtime_error("the accepted path could not be committed");
    }

    const int64_t t1 = ggml_time_us();

    if (drafter && !is_idle) {
        drafter->inject(std::move(runs), true);
    }

    const int64_t t2 = ggml_time_us();

    // the injection is part of what drafting costs
    t_draft_us += t_draft_us > 0 ? t2 - t1 : 0;

    learn(t1 - t0);

    stats.t_walk_us += t0 - t_verified_us;
    stats.t_commit_us += t2 - t0;
}

void common_tree_engine::learn(int64_t t_commit_us) {
    double n_expected = 0.0;

    for (const walk & w : walks) {
        stats.count(w.tree.nodes.size() - 1, std::max<size_t>(w.path.size(), 1) - 1);

        for (const auto & node : w.tree.nodes) {
            n_expected += node.prob;
        }

        if (w.match.length > 0) {
            lookup.learn(w.match, w.sampled);
        }

        // every sampled token judges the draft's row for its position, whether or not the tree held that row's nodes
        for (size_t d = 0; synth_probs.empty() && d < std::min(w.sampled.size(), w.path.size()); ++d) {
            if (const int32_t row = w.tree.nodes[w.path[d]].row; row >= 0) {
                calibration_at(w.request.temp).learn(w.lattice.rows[row], w.sampled[d]);
            }
        }
    }

    costs.learn(walks.size(), batch.size(), t_verify_us + t_commit_us);

    // The first passes build graphs. Judged by them, a useful draft would be stopped as soon as it starts.
    const double t_usual_us = costs.estimate(walks.size(), batch.size());

    if (t_draft_us > 0 && t_usual_us > 0.0 &&
        std::all_of(walks.begin(), walks.end(), [](const walk & w) { return w.is_auto; })) {
        gate.learn(n_expected / walks.size(), t_usual_us, t_draft_us);
    }
}
