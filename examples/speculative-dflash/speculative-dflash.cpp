// Completes one prompt with tree speculation, and reports where the time went.

#include "arg.h"
#include "common.h"
#include "log.h"
#include "sampling.h"
#include "spec/setup/names.h"
#include "spec/setup/planner.h"
#include "spec/setup/report.h"
#include "spec/engine.h"
#include "speculative.h"

#include <algorithm>
#include <clocale>
#include <cstdio>
#include <stdexcept>

// the text so far, and what ends it
struct completion {
    const common_params & params;
    llama_context *       ctx;
    common_sampler *      sampler;

    llama_tokens tokens;  // the last one is not decoded yet
    int32_t      n_generated = 0;
    bool         ended       = false;

    llama_pos pos_last() const { return tokens.size() - 1; }

    int32_t n_left() const {
        const int32_t n_room = llama_n_ctx_seq(ctx) - tokens.size();

        return ended ? 0 : params.n_predict < 0 ? n_room : std::min(n_room, params.n_predict - n_generated);
    }

    // takes a token that the sampler has accepted; false at the end
    bool append(llama_token token) {
        tokens.push_back(token);
        n_generated++;

        ended = llama_vocab_is_eog(llama_model_get_vocab(llama_get_model(ctx)), token);
        if (!ended) {
            const std::string piece = common_token_to_piece(ctx, token, params.special);
            fwrite(piece.data(), 1, piece.size(), stdout);
        }
        return n_left() > 0;
    }
};

// reads the prompt, showing each batch to the sources, and samples the first token
static void read_prompt(completion & text, common_tree_engine & engine) {
    const int32_t n_prompt = text.tokens.size();
    const int32_t n_batch  = llama_n_batch(text.ctx);
    const int64_t t_start  = ggml_time_us();

    common_batch batch(text.ctx);
    for (int32_t first = 0; first < n_prompt; first += n_batch) {
        batch.clear();
        for (int32_t i = first; i < std::min(n_prompt, first + n_batch); ++i) {
            batch.add(text.tokens[i], i, 0, i + 1 == n_prompt);
            common_sampler_accept(text.sampler, text.tokens[i], false);
        }
        if (const int32_t status = llama_process(text.ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get())) {
            throw std::runtime_error(string_format("the target's pass failed with status %d", status));
        }
        engine.observe(batch, [&](llama_seq_id) { return n_prompt; });

        if (n_prompt > n_batch) {
            fprintf(stderr, "\rreading the prompt: %d of %d tokens", first + batch.size(), n_prompt);
        }
    }

    const llama_token token = common_sampler_sample(text.sampler, text.ctx, -1);

    fprintf(stderr, "%sprompt: %d tokens at %.1f tok/s\n\n", n_prompt > n_batch ? "\n" : "", n_prompt,
            1e6 * n_prompt / (ggml_time_us() - t_start));

    if (text.params.display_prompt) {
        fwrite(text.params.prompt.data(), 1, text.params.prompt.size(), stdout);
    }
    if (text.n_left() > 0) {
        common_sampler_accept(text.sampler, token, true);
        text.append(token);
    }
}

static void generate(completion & text, common_tree_engine & engine) {
    const auto sample = [&](size_t, int32_t row) {
        return common_sampler_sample(text.sampler, text.ctx, row);
    };
    const auto emit = [&](size_t, int32_t, llama_token token) {
        common_sampler_accept(text.sampler, token, true);
        return text.append(token);
    };

    while (text.n_left() > 0) {
        // emit appends to the history, but by then the round has finished reading it
        const common_tree_request request = {
            0,
            text.tokens.back(),
            text.pos_last(),
            text.tokens.data(),
            text.pos_last(),
            text.n_left() - 1,
            text.params.sampling.temp,
            {},
            nullptr,
            common_tree_noise_of(common_sampler_get(text.sampler)),
        };
        if (!engine.round({ request }, sample, emit)) {
            throw std::runtime_error("the context is full");
        }
        fflush(stdout);
    }
}

static void report(const common_tree_stats & s) {
    if (s.rounds == 0) {
        return;
    }

    const std::pair<const char *, int64_t> stages[] = {
        { "draft", s.t_draft_us }, { "grow", s.t_grow_us },     { "verify", s.t_verify_us },
        { "walk", s.t_walk_us },   { "commit", s.t_commit_us },
    };

    double t_us = 0.0;
    for (const auto & stage : stages) {
        t_us += stage.second;
    }

    const double n_tokens = s.rounds + s.accepted;

    fprintf(stderr,
            "%.0f tokens after the first in %lld rounds: %.1f tok/s, %.2f tokens per round, %.1f drafted per round\n\n",
            n_tokens, (long long) s.rounds, 1e6 * n_tokens / t_us, n_tokens / s.rounds, (double) s.drafted / s.rounds);

    const int64_t n_most = *std::max_element(s.histogram.begin(), s.histogram.end());

    fprintf(stderr, "accepted  rounds\n");
    for (size_t n = 0; n < s.histogram.size(); ++n) {
        if (s.histogram[n] > 0) {
            fprintf(stderr, "%8zu  %6lld  %s\n", n, (long long) s.histogram[n],
                    std::string(40 * s.histogram[n] / n_most, '#').c_str());
        }
    }

    fprintf(stderr, "\n   stage  ms per round\n");
    for (const auto & [name, t_stage_us] : stages) {
        fprintf(stderr, "%8s  %8.3f  %3.0f%%\n", name, 1e-3 * t_stage_us / s.rounds, 100.0 * t_stage_us / t_us);
    }
    fprintf(stderr, "%8s  %8.3f\n", "round", 1e-3 * t_us / s.rounds);
}

static void run(common_params & params) {
    params.n_parallel = 1;

    // trees reduce their logits on the device by themselves
    params.sampling.backend_sampling = false;

    llama_backend_init();
    llama_numa_init(params.numa);

    common_spec_caller caller;
    caller.is_default = common_spec_is_left_open(params.speculative);
    caller.head_path  = caller.is_default ? common_models_fetch_head(params) : "";

    const common_spec_plan plan = common_spec_make_plan(params, caller);

    for (const std::string & warning : plan.warnings) {
        LOG_WRN("%s\n", warning.c_str());
    }
    if (plan.sources.empty()) {
        throw std::invalid_argument("no source of guesses is left on: this program always speculates");
    }
    common_spec_apply(plan, params);

    const auto target = common_init_from_params(params);
    if (!target->context()) {
        throw std::runtime_error("the target '" + params.model.path + "' cannot be loaded");
    }

    common_params params_dft = common_base_params_to_speculative(params);

    const auto draft = common_speculative_init_from_params(params_dft, target->model(), target->context());

    if (plan.drafter && !draft->context()) {
        throw std::runtime_error("the draft '" + params_dft.model.path + "' cannot be used");
    }

    completion text = { params, target->context(), target->sampler(0),
                        common_tokenize(target->context(), params.prompt, true, true) };

    if (text.tokens.empty()) {
        throw std::invalid_argument("the prompt is empty: pass one with -p TEXT or -f FILE");
    }
    if (text.tokens.size() >= llama_n_ctx_seq(text.ctx)) {
        throw std::invalid_argument(string_format("the prompt has %zu tokens and the context %u: raise -c",
                                                  text.tokens.size(), llama_n_ctx_seq(text.ctx)));
    }

    common_tree_engine engine(params.speculative, text.ctx, draft->context());

    for (const std::string & line : common_spec_report(params, text.ctx)) {
        LOG_INF("%s\n", line.c_str());
    }
    common_log_flush(common_log_main());

    engine.begin(0, params.sampling.seed, common_sampler_get(text.sampler));
    read_prompt(text, engine);
    generate(text, engine);

    fflush(stdout);
    fprintf(stderr, "\n\nsources:");
    for (size_t s = 0; s < engine.sources().size(); ++s) {
        fprintf(stderr, " %s", engine.sources().info(s).name);
    }
    fprintf(stderr, "\n");
    report(engine.get_stats());
}

int main(int argc, char ** argv) {
    std::setlocale(LC_NUMERIC, "C");

    common_init();

    common_params params;
    if (!common_params_parse(argc, argv, params, LLAMA_EXAMPLE_SPECULATIVE)) {
        return 1;
    }

    try {
        run(params);
    } catch (const std::exception & err) {
        LOG_ERR("error: %s\n", err.what());
        common_log_flush(common_log_main());  // a thread writes the log, and nothing waits for it at exit
        return 1;
    }

    llama_backend_free();
    return 0;
}
