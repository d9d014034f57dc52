#include "header.h"

#include "common.h"
#include "ggml-cpp.h"
#include "gguf.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <stdexcept>

void common_tree_check_file(const std::string & path) {
    char magic[4] = {};

    std::error_code ignored;
    std::ifstream   file(std::filesystem::u8path(path), std::ios::binary);

    const bool is_folder = std::filesystem::is_directory(std::filesystem::u8path(path), ignored);
    if (!is_folder && !file) {
        throw std::invalid_argument("the draft '" + path + "' cannot be opened");
    }
    if (is_folder || !file.read(magic, sizeof(magic)) || std::string(magic, sizeof(magic)) != GGUF_MAGIC) {
        throw std::invalid_argument("the draft '" + path +
                                    "' is not a GGUF file: convert a checkpoint with "
                                    "`llama-dflash convert CHECKPOINT --target TARGET.gguf -o DRAFT.gguf`");
    }
}

common_tree_header::common_tree_header(const std::string & path) {
    const gguf_context_ptr gguf(gguf_init_from_file(path.c_str(), { /*.no_alloc =*/true, /*.ctx =*/nullptr }));

    const int64_t arch_id = gguf ? gguf_find_key(gguf.get(), "general.architecture") : -1;
    if (arch_id < 0 || gguf_get_kv_type(gguf.get(), arch_id) != GGUF_TYPE_STRING) {
        return;
    }

    arch      = gguf_get_val_str(gguf.get(), arch_id);
    is_dflash = arch == "dflash" || string_ends_with(arch, "dflash-draft");
    has_head  = gguf_find_tensor(gguf.get(), "markov_w1.weight") >= 0;

    for (int64_t i = 0; i < gguf_get_n_kv(gguf.get()); ++i) {
        const std::string key = gguf_get_key(gguf.get(), i);

        const auto read = [&](bool is_it, int32_t & value) {
            if (is_it && gguf_get_kv_type(gguf.get(), i) == GGUF_TYPE_UINT32) {
                value = std::min<uint32_t>(gguf_get_val_u32(gguf.get(), i), INT32_MAX);
            }
        };

        read(string_ends_with(key, "dflash.block_size"), block_size);
        read(key == arch + ".embedding_length", n_embd);
        read(key == arch + ".nextn_predict_layers", n_mtp);

        has_head |= key.find("lilicorr") != std::string::npos;
    }

    // the first part of a split file says nothing about the tensors of the others
    if (gguf_find_key(gguf.get(), "split.count") >= 0) {
        return;
    }

    bool has_mtp = false;

    has_trunk = false;
    for (int64_t i = 0; i < gguf_get_n_tensors(gguf.get()); ++i) {
        const std::string name = gguf_get_tensor_name(gguf.get(), i);

        has_trunk |= string_starts_with(name, "blk.0.");
        has_mtp |= name.find(".nextn.eh_proj.") != std::string::npos;
    }
    n_mtp *= has_mtp;
}
