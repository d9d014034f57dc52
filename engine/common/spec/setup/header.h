#pragma once

// What a GGUF file says about itself, before it is loaded.

#include <cstdint>
#include <string>

// throws, with advice, unless the draft's path is a GGUF file
void common_tree_check_file(const std::string & path);

struct common_tree_header {
    std::string arch;  // empty if the file cannot be read

    bool    is_dflash  = false;  // of that family, with or without a head of its own
    bool    has_head   = false;  // DSpark and LiLiCorr pick a chain with one
    bool    has_trunk  = true;
    int32_t n_mtp      = 0;  // blocks whose weights are in the file
    int32_t n_embd     = 0;
    int32_t block_size = 16;

    explicit common_tree_header(const std::string & path);

    // whether its family comes with an MTP head, which this file has left out
    bool lacks_mtp() const { return n_mtp == 0 && arch.rfind("qwen35", 0) == 0; }
};
