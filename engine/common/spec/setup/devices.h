#pragma once

// Lists of devices, as llama_model_params::devices takes them: each ends with null.

#include "llama.h"

#include <string>
#include <vector>

// those of the models, of which any may be null; a tensor split gives its parts
std::vector<ggml_backend_dev_t> common_tree_devices(std::initializer_list<const llama_model *> models);

// Those of RPC servers, "host:port,host:port", then this machine's GPUs. Unlike --rpc, it changes no other model's default.
// Throws std::invalid_argument.
std::vector<ggml_backend_dev_t> common_tree_rpc_devices(const std::string & servers);
