#include "engine.h"

static std::vector<common_tree_source_ptr> make_sources(const common_tree_env & env) {
    auto sources = common_tree_sources(env);

    if (env.params.has_synth() && !sources.empty()) {
        sources[0] = common_tree_source_synth(env, std::move(sources[0]));
    }
    return sources;
}

common_tree_engine::common_tree_engine(const common_params_speculative & params,
                                       llama_context *                   ctx_tgt,
                                       llama_context *                   ctx_dft) :
    common_tree_engine(common_tree_env{ params, ctx_tgt, ctx_dft }) {}

common_tree_engine::common_tree_engine(const common_tree_env & env) : common_tree_round(env, make_sources(env)) {
    if (env.params.has_synth()) {
        synth.emplace(env, sources().size() > 0 ? sources().info(0).n_depth : 0);
    }
}

void common_tree_engine::begin(llama_seq_id seq_id, uint32_t seed, llama_sampler * chain) {
    common_tree_round::begin(seq_id, seed != LLAMA_DEFAULT_SEED && !synth);

    if (synth) {
        synth->seed(seq_id, seed);
    } else if (chain && seed == LLAMA_DEFAULT_SEED) {
        std::random_device entropy;

        common_tree_add_noise(chain, (uint64_t) entropy() << 32 | entropy());
    }
}

common_tree_round::sample_fn common_tree_engine::steered(const sample_fn & sample) {
    if (!synth || !sample) {
        return sample;
    }
    return [&](size_t i, int32_t row) {
        return synth->steer(get_walks()[i], sample(i, row));
    };
}

bool common_tree_engine::round(const std::vector<common_tree_request> & requests,
                               const sample_fn &                        sample,
                               const emit_fn &                          emit,
                               const wait_fn &                          wait) {
    return common_tree_round::round(requests, steered(sample), emit, wait);
}

void common_tree_engine::finish(const sample_fn & sample, const emit_fn & emit) {
    common_tree_round::finish(steered(sample), emit);
}

int32_t common_tree_engine::step(size_t i, llama_token & token) {
    if (synth && is_pending()) {
        token = synth->steer(get_walks().at(i), token);
    }
    return common_tree_round::step(i, token);
}
