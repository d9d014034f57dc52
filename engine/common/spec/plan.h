#pragma once

// How a program speculates. common_spec_make_plan() decides it once, and nothing changes it afterwards.

#include "common.h"

#include <algorithm>

class common_tree_drafter;

enum class common_spec_mode {
    NONE,
    TREES,   // the engine runs; with a budget of 0, each tree is a chain
    CHAINS,  // upstream's drivers run
};

struct common_spec_plan {
    common_spec_mode mode = common_spec_mode::NONE;

    std::vector<common_speculative_type> types = { COMMON_SPECULATIVE_TYPE_NONE };
    std::vector<std::string>             sources;  // their names

    std::string                 draft_path;         // empty for none
    const common_tree_drafter * drafter = nullptr;  // of the draft's context: that file's, or else the target's head's
    bool                        adds_head = false;  // the target's head runs beside that file

    int32_t budget      = COMMON_TREE_BUDGET_AUTO;
    int32_t budget_max  = 0;  // drafted nodes of a tree, or tokens of a chain
    int32_t n_depth_max = INT32_MAX;
    int32_t n_chain     = 0;  // common_params_speculative_draft::n_max
    int32_t n_snapshots = 0;  // of a recurrent state, so that an ordinary batch can verify a chain

    int32_t n_slots  = 1;
    int32_t n_ubatch = 0;

    // For each of the target's devices, or else for the host: what the memory fit has to leave for speculation.
    std::vector<size_t> n_bytes_beside;

    size_t n_bytes = 0;  // all that speculation holds at start, on the devices and the host

    std::vector<std::string> warnings;

    std::string advice;  // the one flag that would give more

    bool has_type(common_speculative_type type) const { return std::count(types.begin(), types.end(), type) > 0; }

    // of a pass, roots included, which its trees share
    int32_t n_nodes() const;
};

bool common_spec_is_ngram(common_speculative_type type);

// Writes the plan into the settings that upstream's code reads.
void common_spec_apply(const common_spec_plan & plan, common_params & params);

// Checks a loaded draft, or the target's own head, against the target, and sizes its context for the plan.
// Logs the reason if they do not match. Does nothing for a program without a plan.
bool common_spec_prepare_draft(const common_params_speculative & params,
                               const llama_model *               model_dft,
                               llama_context *                   ctx_tgt,
                               llama_context_params &            cparams_dft);
