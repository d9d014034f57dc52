#pragma once

#include "ggml-backend.h"

// A device that answers as a GeForce with n_free bytes would, for models and contexts that have no memory behind them.
// It can hold and run nothing. There is one, whose memory the latest call sets.
ggml_backend_dev_t common_spec_stand_in(size_t n_free);
