#pragma once

// From the names that the flags give to files on disk.

#include "arg.h"

// As common_models_handler_apply(). Also converts a draft that is a checkpoint or a hub id, with `llama-dflash`, and
// throws with the cause if a repository gives no file.
void common_models_resolve(common_models_handler &    handler,
                           common_params &            params,
                           common_download_callback * callback = nullptr);

// For a model from the hub whose repository keeps its MTP head in a file of its own: fetches that, and returns its path.
// Otherwise empty.
std::string common_models_fetch_head(const common_params & params);
