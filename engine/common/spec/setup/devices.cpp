#include "devices.h"

#include "../src/llama-ext.h"
#include "common.h"
#include "ggml-shards.h"

#include <algorithm>
#include <stdexcept>

static void add(std::vector<ggml_backend_dev_t> & devices, ggml_backend_dev_t device) {
    if (std::find(devices.begin(), devices.end(), device) == devices.end()) {
        devices.insert(devices.end() - 1, device);
    }
}

std::vector<ggml_backend_dev_t> common_tree_devices(std::initializer_list<const llama_model *> models) {
    std::vector<ggml_backend_dev_t> devices = { nullptr };

    for (const llama_model * model : models) {
        for (int32_t i = 0; model && i < llama_model_n_devices(model); ++i) {
            for (size_t j = 0; j < ggml_backend_dev_n_shards(llama_model_get_device(model, i)); ++j) {
                add(devices, ggml_backend_dev_shard(llama_model_get_device(model, i), j));
            }
        }
    }
    return devices;
}

std::vector<ggml_backend_dev_t> common_tree_rpc_devices(const std::string & servers) {
    ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
    if (!rpc) {
        throw std::invalid_argument("this build has no RPC backend");
    }

    const auto add_server =
        (ggml_backend_reg_t (*)(const char *)) ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server");

    std::vector<ggml_backend_dev_t> devices = { nullptr };

    for (const std::string & endpoint : string_split<std::string>(servers, ',')) {
        ggml_backend_reg_t server = add_server(string_strip(endpoint).c_str());

        size_t n_free  = 0;
        size_t n_total = 0;  // stays 0 if a server that was known has gone
        for (size_t i = 0; server && i < ggml_backend_reg_dev_count(server); ++i) {
            ggml_backend_dev_memory(ggml_backend_reg_dev_get(server, i), &n_free, &n_total);
            add(devices, ggml_backend_reg_dev_get(server, i));
        }
        if (n_total == 0) {
            throw std::invalid_argument("no RPC server answers at '" + endpoint + "' (host:port)");
        }
    }
    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
        if (ggml_backend_dev_type(ggml_backend_dev_get(i)) == GGML_BACKEND_DEVICE_TYPE_GPU) {
            add(devices, ggml_backend_dev_get(i));
        }
    }
    return devices;
}
