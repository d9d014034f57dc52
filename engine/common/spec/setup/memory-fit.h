#pragma once

// Fits a plan to the free memory. llama.cpp's own fit then chooses the context and the layers, in what the plan leaves.

#include "planner.h"
#include "rehearsal.h"

// Gives up, in this order and while the context would be much smaller than plain decoding's: the trees' size, slots that
// the user did not ask for, the ubatch. Fills in the plan's memory and its advice.
// Returns the bytes that it still lacks to keep enough of the model on the devices, or 0.
int64_t common_spec_fit(common_spec_plan &         plan,
                        const common_params &      flags,
                        const common_spec_caller & caller,
                        common_spec_rehearsal &    rehearsal);
