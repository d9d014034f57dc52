#include "dflash-c.h"

#include "llama-cpp.h"
#include "llama-tree.h"
#include "spec/setup/plan.h"
#include "spec/engine.h"
#include "spec/setup/devices.h"
#include "speculative.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

static_assert(LLAMA_DFLASH_BUDGET_AUTO == COMMON_TREE_BUDGET_AUTO &&
                  LLAMA_DFLASH_BUDGET_MAX + 1 == LLAMA_TREE_MAX_NODES,
              "the limits must agree");

struct llama_dflash {
    llama_context * ctx_tgt;

    common_params_speculative spec;

    // destroyed from the bottom up
    llama_model_ptr                     model;
    llama_context_ptr                   ctx;
    std::unique_ptr<common_tree_engine> engine;

    common_tree_bytes state;  // the last that was saved

    bool repeats = false;

    // synthetic acceptance always has a seed
    void begin() { engine->begin(0, repeats || spec.has_synth() ? 0 : LLAMA_DEFAULT_SEED); }
};

struct llama_dflash_chain {
    llama_dflash           base;  // with no engine
    common_tree_source_ptr source;
};

static thread_local std::string last_error;

template <typename T, typename F> static T guarded(T on_error, F body) {
    try {
        return body();
    } catch (const std::exception & err) {
        last_error = err.what();
    } catch (...) {
        last_error = "unknown error";
    }
    return on_error;
}

static void require(bool ok, const std::string & problem) {
    if (!ok) {
        throw std::invalid_argument(problem);
    }
}

static void require_token(const llama_dflash * self, llama_token token) {
    const int32_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(self->ctx_tgt)));

    require(token >= 0 && token < n_vocab, string_format("token %d is outside the vocabulary of %d", token, n_vocab));
}

static void require_batch(const llama_dflash * self, llama_pos pos, int32_t n_tokens) {
    require(pos >= 0 && n_tokens >= 0 && n_tokens <= (int32_t) llama_n_batch(self->ctx_tgt),
            string_format("%d tokens at position %d cannot have been one batch", n_tokens, pos));
}

static int32_t verify(llama_dflash * self, const common_tree_request & request) {
    require_token(self, request.root);
    require(self->engine->verify({ request }),
            string_format("the context of %u tokens is full", llama_n_ctx_seq(self->ctx_tgt)));

    return self->engine->get_walks()[0].tree.nodes.size() - 1;
}

static void load_draft(llama_dflash &              self,
                       const std::string &         path,
                       const llama_dflash_params & params,
                       bool                        wants_mtp) {
    common_tree_check_file(path);

    const llama_model * model_tgt = llama_get_model(self.ctx_tgt);

    const common_tree_header     header(path);
    const common_tree_draft_kind kind =
        header.kind(llama_model_n_embd(model_tgt), wants_mtp && !llama_model_has_mtp(model_tgt));

    self.spec.tree.draft_kind = kind;
    self.spec.types.push_back(header.type(kind));
    if (kind == common_tree_draft_kind::CHAIN) {
        self.spec.tree.budget = 0;
    }

    std::vector<ggml_backend_dev_t> devices = common_tree_devices({ model_tgt });

    llama_model_params mparams = llama_model_default_params();
    mparams.devices            = devices[0] && params.main_gpu < 0 ? devices.data() : nullptr;
    mparams.n_gpu_layers       = params.n_gpu_layers;
    mparams.load_mtp           = header.type(kind) == COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
    if (params.main_gpu >= 0) {
        mparams.split_mode = LLAMA_SPLIT_MODE_NONE;
        mparams.main_gpu   = params.main_gpu;
    }

    const auto overrides = common_dflash_overrides(model_tgt);
    mparams.kv_overrides = overrides.data();

    self.model.reset(llama_model_load_from_file(path.c_str(), mparams));
    require(self.model != nullptr,
            "the draft '" + path + "' cannot be loaded: it is damaged or incomplete, or there is no memory for it");

    common_tree_check_draft(self.model.get(), kind, self.ctx_tgt, path);

    self.ctx = common_tree_draft_context(self.model.get(), kind, { self.spec, self.ctx_tgt, nullptr });
}

// all but the engine
static void prepare(llama_dflash &               self,
                    llama_context *              ctx,
                    const char *                 draft_path,
                    const llama_dflash_params &  params,
                    const llama_dflash_sources & sources) {
    require(params.window >= 1, string_format("the draft's window must be at least 1, not %d", params.window));
    require(sources.depth >= 0, string_format("the depth cannot be %d", sources.depth));

    self.ctx_tgt = ctx;

    common_params_speculative & spec = self.spec;

    spec.tree.budget = common_tree_parse_budget(common_tree_budget_str(params.budget));
    spec.tree.window = params.window;
    spec.tree.lookup = params.lookup;
    spec.tree.n_seq  = 1;
    spec.synth_len   = params.synth_len > 0.0 ? params.synth_len : -1.0;

    if (draft_path) {
        load_draft(self, draft_path, params, sources.mtp);
    }
    if (sources.mtp && !(draft_path && spec.tree.draft_kind == common_tree_draft_kind::CHAIN)) {
        spec.types.push_back(COMMON_SPECULATIVE_TYPE_DRAFT_MTP);
    }

    for (const std::string & name :
         sources.ngram ? string_split<std::string>(sources.ngram, ',') : std::vector<std::string>()) {
        spec.types.push_back(common_speculative_type_from_name(name));
        require(string_starts_with(name, "ngram") && spec.types.back() != COMMON_SPECULATIVE_TYPE_COUNT,
                "'" + name + "' is not an n-gram type");
    }

    // a chain costs a pass per token, unless it is a DFlash draft's or lookup's
    const bool is_stepwise = draft_path ? spec.tree.draft_kind != common_tree_draft_kind::DFLASH : sources.mtp;

    if (sources.depth > 0) {
        spec.tree.n_depth_max = spec.draft.n_max = sources.depth;
    } else if (spec.tree.budget == 0 && is_stepwise) {
        spec.tree.n_depth_max = spec.draft.n_max;
    }
    spec.tree.budget_is_set = !sources.depth_limits_nodes;
}

const char * llama_dflash_last_error() {
    return last_error.c_str();
}

llama_dflash_params llama_dflash_default_params() {
    const common_params_speculative_tree defaults;

    return { defaults.budget,   defaults.window,     /*.n_gpu_layers =*/-1,
             /*.main_gpu =*/-1, /*.synth_len =*/0.0, defaults.lookup };
}

int32_t llama_dflash_rpc_devices(const char * servers, ggml_backend_dev_t * devices, int32_t n_max) {
    return guarded<int32_t>(LLAMA_DFLASH_ERROR, [&] {
        const std::vector<ggml_backend_dev_t> all = common_tree_rpc_devices(servers);

        require((int32_t) all.size() <= n_max, string_format("%zu devices are too many", all.size() - 1));
        return std::copy(all.begin(), all.end(), devices) - devices - 1;
    });
}

const char * llama_dflash_refusal(llama_context * ctx) {
    return llama_tree_refusal(ctx);
}

const char * llama_dflash_inexact(llama_context * ctx) {
    return llama_tree_inexact(ctx);
}

llama_dflash * llama_dflash_init(llama_context * ctx, const char * draft_path, llama_dflash_params params) {
    return llama_dflash_init_sources(ctx, draft_path, params, {});
}

llama_dflash * llama_dflash_init_sources(llama_context *      ctx,
                                         const char *         draft_path,
                                         llama_dflash_params  params,
                                         llama_dflash_sources sources) {
    return guarded<llama_dflash *>(nullptr, [&] {
        auto self = std::make_unique<llama_dflash>();

        prepare(*self, ctx, draft_path, params, sources);
        self->engine = std::make_unique<common_tree_engine>(self->spec, ctx, self->ctx.get());

        return self.release();
    });
}

bool llama_dflash_has_mtp(const llama_context * ctx) {
    return llama_model_has_mtp(llama_get_model(ctx)) && llama_model_n_layer_nextn(llama_get_model(ctx)) == 1;
}

const char * llama_dflash_source_name(const llama_dflash * self, int32_t i) {
    return i >= 0 && (size_t) i < self->engine->sources().size() ? self->engine->sources().info(i).name : nullptr;
}

void llama_dflash_free(llama_dflash * self) {
    delete self;
}

bool llama_dflash_begin(llama_dflash * self, bool repeats) {
    return guarded(false, [&] {
        self->repeats = repeats;
        self->begin();
        return true;
    });
}

int32_t llama_dflash_budget_max(const llama_dflash * self) {
    return self->engine->budget_max();
}

llama_context * llama_dflash_draft_context(llama_dflash * self) {
    return self->ctx.get();
}

const uint8_t * llama_dflash_save(llama_dflash * self, size_t * size) {
    self->state = guarded(common_tree_bytes(), [&] { return self->engine->sources().save(0); });

    *size = self->state.size();
    return self->state.data();
}

bool llama_dflash_load(llama_dflash * self, const uint8_t * state, size_t size) {
    common_tree_panel & sources = self->engine->sources();

    const std::string_view view((const char *) state, size);

    sources.remove(0, -1, -1);

    return size == 0 || (common_tree_panel::is_state(view) ? sources.load(0, view) : sources.load_context(0, view));
}

bool llama_dflash_predict(llama_dflash * self, const llama_token * tokens, int32_t n_tokens) {
    return guarded(false, [&] {
        require(n_tokens == 0 || (n_tokens > 0 && tokens), "a prediction needs its tokens");

        self->engine->sources().predict(0, llama_tokens(tokens, tokens + n_tokens));
        return true;
    });
}

bool llama_dflash_observe(llama_dflash * self, llama_pos pos, int32_t n_tokens, llama_pos pos_end) {
    return llama_dflash_observe_tokens(self, nullptr, pos, n_tokens, pos_end);
}

bool llama_dflash_observe_tokens(llama_dflash *      self,
                                 const llama_token * tokens,
                                 llama_pos           pos,
                                 int32_t             n_tokens,
                                 llama_pos           pos_end) {
    return guarded(false, [&] {
        require_batch(self, pos, n_tokens);

        self->begin();
        self->engine->observe(0, pos, n_tokens, pos_end, tokens);
        return true;
    });
}

int32_t llama_dflash_verify(llama_dflash *      self,
                            const llama_token * history,
                            int32_t             n_history,
                            int32_t             n_depth_max,
                            float               temp) {
    return guarded(LLAMA_DFLASH_ERROR, [&] {
        require(n_history > 0, "the history needs at least the root");

        return verify(
            self, { 0, history[n_history - 1], n_history - 1, history, n_history - 1, n_depth_max, temp, {}, nullptr });
    });
}

int32_t llama_dflash_verify_tree(llama_dflash *      self,
                                 llama_token         root,
                                 llama_pos           pos,
                                 const llama_token * tokens,
                                 const int32_t *     parents,
                                 int32_t             n_nodes) {
    return guarded(LLAMA_DFLASH_ERROR, [&] {
        common_tree tree;
        tree.nodes.push_back({ root });

        for (int32_t i = 0; i < n_nodes; ++i) {
            require_token(self, tokens[i]);
            require(parents[i] >= -1 && parents[i] < i,
                    string_format("node %d has parent %d, which does not come before it", i, parents[i]));

            tree.nodes.push_back({ tokens[i], parents[i] + 1, tree.nodes[parents[i] + 1].depth + 1 });
        }

        return verify(self, { 0, root, pos, nullptr, 0, INT32_MAX, 0.0f, {}, &tree });
    });
}

int32_t llama_dflash_step(llama_dflash * self, llama_token * token) {
    return guarded(LLAMA_DFLASH_ERROR, [&] { return self->engine->step(0, *token); });
}

int32_t llama_dflash_commit(llama_dflash * self, int32_t n_keep) {
    return guarded(LLAMA_DFLASH_ERROR, [&]() -> int32_t {
        if (!self->engine->is_pending()) {
            return 0;
        }
        if (n_keep >= 0) {
            self->engine->keep(0, n_keep);
        }
        self->engine->commit();

        return self->engine->get_walks()[0].path.size();
    });
}

void llama_dflash_get_stats(const llama_dflash * self, llama_dflash_stats * out) {
    const common_tree_stats & s = self->engine->get_stats();

    *out = {
        s.rounds, s.drafted, s.accepted, s.t_draft_us, s.t_grow_us, s.t_verify_us, s.t_walk_us, s.t_commit_us, {}
    };
    std::copy(s.histogram.begin(), s.histogram.end(), out->histogram);
}

int32_t llama_dflash_get_candidates(const llama_dflash * self,
                                    int32_t              depth,
                                    int32_t              parent_rank,
                                    llama_token *        tokens,
                                    float *              logprobs,
                                    int32_t              n_max) {
    const auto & walks = self->engine->get_walks();
    if (walks.empty() || walks[0].lattices.empty() || walks[0].lattices[0].rows.empty() || depth < 1) {
        return 0;
    }

    const auto & rows = walks[0].lattices[0].rows;

    int32_t row = 0;
    for (int32_t d = 1; d < depth && row >= 0; ++d) {
        const size_t rank = d + 1 == depth ? parent_rank : 0;

        row = rank < rows[row].candidates.size() ? rows[row].candidates[rank].next : -1;
    }

    const int32_t n = row < 0 ? 0 : std::clamp<int64_t>(n_max, 0, rows[row].candidates.size());
    for (int32_t i = 0; i < n; ++i) {
        tokens[i]   = rows[row].candidates[i].token;
        logprobs[i] = std::log(rows[row].candidates[i].raw);
    }
    return n;
}

llama_dflash_chain * llama_dflash_chain_init(llama_context * ctx, const char * draft_path, llama_dflash_params params) {
    return guarded<llama_dflash_chain *>(nullptr, [&] {
        require(draft_path != nullptr, "a chain needs a draft");

        auto self = std::make_unique<llama_dflash_chain>();

        prepare(self->base, ctx, draft_path, params, {});
        self->source = common_tree_source_dflash({ self->base.spec, ctx, self->base.ctx.get() });
        require(self->source != nullptr, string_format("'%s' is not a DFlash or DFlash2 draft", draft_path));

        return self.release();
    });
}

void llama_dflash_chain_free(llama_dflash_chain * self) {
    delete self;
}

llama_context * llama_dflash_chain_draft_context(llama_dflash_chain * self) {
    return self->base.ctx.get();
}

bool llama_dflash_chain_observe(llama_dflash_chain * self, llama_pos pos, int32_t n_tokens, llama_pos pos_end) {
    return guarded(false, [&] {
        require_batch(&self->base, pos, n_tokens);

        self->source->observe({ common_tree_run::of_batch(0, pos, n_tokens, pos_end, nullptr) },
                              common_tree_phase::PROMPT);
        return true;
    });
}

int32_t llama_dflash_chain_propose(llama_dflash_chain * self,
                                   llama_token          root,
                                   llama_pos            pos,
                                   llama_token *        tokens,
                                   int32_t              n_max) {
    return guarded(LLAMA_DFLASH_ERROR, [&] {
        require_token(&self->base, root);

        const llama_tokens chain = self->source->propose({ { 0, pos, root } })[0].best_chain();

        const int32_t n = std::clamp<int64_t>(n_max, 0, chain.size());
        std::copy_n(chain.begin(), n, tokens);
        return n;
    });
}
