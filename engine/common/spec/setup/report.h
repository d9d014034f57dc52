#pragma once

// The lines that say what was chosen.

#include "spec/plan.h"

// why a reply may differ with the speculation or the load; empty if it cannot
std::string common_spec_inexact(const common_params & params, const llama_context * ctx);

// for the planned settings, and the target that they have given
std::vector<std::string> common_spec_report(const common_params & params, const llama_context * ctx);

// The same without loading any weights, after llama.cpp's memory fit. Throws if the target cannot be loaded.
std::vector<std::string> common_spec_foretell(common_params params);
