#include "vocab-cut.h"

#include "spec/params.h"

static constexpr float N_RECENT   = 256.0f;  // about as many tokens are remembered
static constexpr float N_EVIDENCE = 64.0f;

common_tree_vocab_cut::common_tree_vocab_cut(const llama_vocab * vocab, int32_t setting, float tolerance) :
    vocab(vocab),
    setting(setting),
    tolerance(tolerance),
    sizes{ GGML_PAD(llama_vocab_n_tokens(vocab) / 4, 256), GGML_PAD(llama_vocab_n_tokens(vocab) / 2, 256) } {
    forget();
}

void common_tree_vocab_cut::forget() {
    misses   = {};
    n_recent = 0.0f;
    n_vocab  = setting == COMMON_TREE_VOCAB_AUTO ? 0 : GGML_PAD(setting, 256);
}

void common_tree_vocab_cut::observe(const std::vector<llama_token> & tokens) {
    constexpr float keep = 1.0f - 1.0f / N_RECENT;

    if (setting != COMMON_TREE_VOCAB_AUTO) {
        return;
    }

    for (const llama_token token : tokens) {
        // a template's tokens come last, and say nothing about the language
        if (token < 0 || token >= llama_vocab_n_tokens(vocab) || llama_vocab_is_control(vocab, token)) {
            continue;
        }
        n_recent = keep * n_recent + 1.0f;
        for (size_t i = 0; i < sizes.size(); ++i) {
            misses[i] = keep * misses[i] + (token >= sizes[i]);
        }
    }

    // each size has graphs of its own, so a smaller one has to be clearly enough
    int32_t chosen = 0;
    for (size_t i = sizes.size(); i-- > 0 && n_recent >= N_EVIDENCE;) {
        const bool is_smaller = n_vocab == 0 || sizes[i] < n_vocab;

        chosen = misses[i] <= (is_smaller ? 0.5f : 1.0f) * tolerance * n_recent ? sizes[i] : chosen;
    }
    n_vocab = chosen;
}
