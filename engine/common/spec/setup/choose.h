#pragma once

// The plan before memory is counted: its mode, its sources, and the largest sizes that the flags allow.

#include "planner.h"
#include "rehearsal.h"

common_spec_plan common_spec_plain(const common_params & flags);

common_spec_plan common_spec_choose(const common_params &      flags,
                                    const common_spec_caller & caller,
                                    common_spec_rehearsal &    rehearsal);

// whether --spec-type says none, and nothing else
bool common_spec_is_off(const common_params_speculative & spec);
