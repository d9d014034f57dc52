#pragma once

// From the flags, the files' headers and the devices' free memory to a plan, for every front end.

#include "spec/plan.h"

// what the flags do not say
struct common_spec_caller {
    // No flag names a source. The sources are then lookup and the model's MTP head, as far as they cost nothing else.
    bool is_default = false;

    std::string head_path;  // for that default, where the head has a file of its own

    bool has_chains  = false;  // it can leave chains to upstream's drivers, and can decode without the engine
    bool picks_slots = false;  // n_parallel is only the most

    // The target, if it is loaded already: its sizes then stay. Otherwise nothing is loaded but the files' headers.
    llama_context * ctx = nullptr;
};

// whether the command line names no source, and does not turn speculation off
bool common_spec_is_left_open(const common_params_speculative & spec);

// Throws, with advice, for files that cannot work. A file that cannot be loaded is left for the real load to report.
common_spec_plan common_spec_make_plan(const common_params & flags, const common_spec_caller & caller);

// The most tokens of a chain that an ordinary batch verifies on this model, where that is the cheaper way; else 0.
int32_t common_spec_snapshots(const llama_model * model, int32_t n_chain);
