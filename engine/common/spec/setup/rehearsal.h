#pragma once

// The models and contexts that a plan would load, with no memory behind them.

#include "spec/plan.h"

#include <map>

struct common_spec_target {
    const llama_model * model = nullptr;  // null if it cannot be loaded

    std::string refusal;  // see llama_tree_refusal()

    bool writes_text = false;  // one token after the other, from one sequence each
};

// bytes on each of the target's devices, and last on the host
struct common_spec_usage {
    std::vector<int64_t> target;  // what the memory fit measures: the target's weights and context
    std::vector<int64_t> beside;  // the rest

    int64_t n_snapshots = 0;  // the part of `target` that only speculation needs
};

class common_spec_rehearsal {
  public:
    // With a target that is loaded, only the drafts are rehearsed, and the target takes nothing more.
    explicit common_spec_rehearsal(llama_context * loaded) : loaded(loaded) {}

    common_spec_target examine(const common_spec_plan & plan, const common_params & flags);

    // With a context of n_ctx tokens. Null if something cannot be loaded; throws if the draft does not suit the target.
    std::optional<common_spec_usage> measure(const common_spec_plan & plan,
                                             const common_params &    flags,
                                             uint32_t                 n_ctx);

    // the target with all of its weights where the flags put them; null if it cannot be loaded
    const llama_model * target(const common_spec_plan & plan, const common_params & flags);

  private:
    llama_context * const loaded;

    std::map<bool, llama_model_ptr>        targets;  // by whether the MTP head is loaded
    std::map<std::string, llama_model_ptr> drafts;   // by path
};

// While it lives, libllama logs nothing, or only messages of one level: the real load reports what is wrong with a model.
class common_spec_quiet {
  public:
    explicit common_spec_quiet(ggml_log_level shown = GGML_LOG_LEVEL_NONE);
    ~common_spec_quiet() { llama_log_set(callback, user_data); }

  private:
    const ggml_log_level shown;

    ggml_log_callback callback;
    void *            user_data;
};

// with no memory behind it; null if it cannot be loaded
llama_model_ptr common_spec_rehearse_model(const common_params & params, llama_model_params mparams);
