#include "origin.h"

#include "ggml-cpp.h"
#include "gguf.h"
#include "llama-states.h"
#include "xxh3.h"

#include <cinttypes>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace {

// Training changes all of a tensor's rows or none, so a few samples tell two apart.
constexpr size_t N_SAMPLES   = 4;
constexpr size_t SAMPLE_SIZE = 4096;

// A name, a chat template, the longest context or an MTP head can change, and leave every state as it was.
bool shapes_states(const std::string & key) {
    for (const char * start : { "general.", "tokenizer.", "quantize.", "split." }) {
        if (string_starts_with(key, start)) {
            return key == "general.architecture";
        }
    }
    return !string_ends_with(key, ".context_length") && !string_ends_with(key, ".block_count") &&
           !string_ends_with(key, ".nextn_predict_layers");
}

size_t size_of(gguf_type type) {
    switch (type) {
        case GGUF_TYPE_UINT8:
        case GGUF_TYPE_INT8:
        case GGUF_TYPE_BOOL:
            return 1;
        case GGUF_TYPE_UINT16:
        case GGUF_TYPE_INT16:
            return 2;
        case GGUF_TYPE_UINT64:
        case GGUF_TYPE_INT64:
        case GGUF_TYPE_FLOAT64:
            return 8;
        default:
            return 4;
    }
}

// A list with an entry for each of n_blocks counts up to n_trunk.
void add_value(common_xxh3 & hash, const gguf_context * header, int64_t key, size_t n_blocks, size_t n_trunk) {
    const gguf_type type = gguf_get_kv_type(header, key);

    if (type == GGUF_TYPE_STRING) {
        hash.add(gguf_get_val_str(header, key));
    } else if (type != GGUF_TYPE_ARRAY) {
        hash.add(gguf_get_val_data(header, key), size_of(type));
    } else if (gguf_get_arr_type(header, key) != GGUF_TYPE_STRING) {
        const size_t n = gguf_get_arr_n(header, key);

        hash.add(gguf_get_arr_data(header, key),
                 (n == n_blocks ? n_trunk : n) * size_of(gguf_get_arr_type(header, key)));
    }
}

// 0 if no key ends so
uint32_t number_of(const gguf_context * header, const char * end) {
    for (int64_t key = 0; key < gguf_get_n_kv(header); ++key) {
        if (string_ends_with(gguf_get_key(header, key), end)) {
            const gguf_type type = gguf_get_kv_type(header, key);

            return type == GGUF_TYPE_UINT16 ? gguf_get_val_u16(header, key) :
                   type == GGUF_TYPE_UINT32 ? gguf_get_val_u32(header, key) :
                                              0;
        }
    }
    return 0;
}

// The sum of a hash for each key and tensor, since neither their order nor their division into files matters.
struct fingerprint {
    uint64_t sum     = 0;
    uint32_t n_files = 0;
    uint32_t n_trunk = 0;  // the blocks before an MTP head; 0 for all

    void add_file(const std::string & path) {
        const gguf_context_ptr header(gguf_init_from_file(path.c_str(), { /*.no_alloc =*/true, nullptr }));

        std::ifstream file(std::filesystem::u8path(path), std::ios::binary);

        if (header) {
            add_keys(header.get());
            add_tensors(header.get(), file);
        }
        if (!header || !file) {
            throw std::runtime_error("'" + path + "' cannot be read again, to name the states that it makes");
        }
    }

    void add_keys(const gguf_context * header) {
        const uint32_t n_blocks = number_of(header, ".block_count");

        n_trunk = n_blocks > 0 ? n_blocks - number_of(header, ".nextn_predict_layers") : n_trunk;

        for (int64_t key = 0; key < gguf_get_n_kv(header); ++key) {
            if (shapes_states(gguf_get_key(header, key))) {
                common_xxh3 hash;

                hash.add(gguf_get_key(header, key));
                add_value(hash, header, key, n_blocks, n_trunk);
                sum += hash.digest();
            }
        }
        n_files = number_of(header, "split.count");
    }

    void add_tensors(const gguf_context * header, std::istream & file) {
        char sample[SAMPLE_SIZE];

        for (int64_t i = 0; i < gguf_get_n_tensors(header); ++i) {
            const char * name  = gguf_get_tensor_name(header, i);
            const size_t start = gguf_get_data_offset(header) + gguf_get_tensor_offset(header, i);
            const size_t size  = gguf_get_tensor_size(header, i);
            const size_t n     = std::min(size, SAMPLE_SIZE);

            if (uint32_t block = 0; n_trunk > 0 && std::sscanf(name, "blk.%u.", &block) == 1 && block >= n_trunk) {
                continue;
            }

            common_xxh3 hash;

            hash.add(string_format("%s %s %zu", name, ggml_type_name(gguf_get_tensor_type(header, i)), size));
            for (size_t s = 0; s < (n < size ? N_SAMPLES : 1); ++s) {
                file.seekg(start + (size - n) * s / (N_SAMPLES - 1)).read(sample, n);
                hash.add(sample, n);
            }
            sum += hash.digest();
        }
    }
};

void add_override(common_xxh3 & hash, const llama_model_kv_override & entry) {
    hash.add(entry.key);
    if (entry.tag == LLAMA_KV_OVERRIDE_TYPE_STR) {
        hash.add(entry.val_str);
    } else {
        hash.add(&entry.val_i64, entry.tag == LLAMA_KV_OVERRIDE_TYPE_BOOL ? sizeof(bool) : sizeof(int64_t));
    }
}

std::string hash_of(std::vector<std::string> paths, const std::vector<llama_model_kv_override> & overrides = {}) {
    fingerprint files;

    files.add_file(paths[0]);

    const int32_t n_files = files.n_files;

    // the first part stands for the others
    char prefix[4096];
    char path[4096];
    if (paths.size() == 1 && n_files > 1 && llama_split_prefix(prefix, sizeof(prefix), paths[0].c_str(), 0, n_files)) {
        for (int32_t i = 1; i < n_files; ++i) {
            llama_split_path(path, sizeof(path), prefix, i, n_files);
            paths.push_back(path);
        }
    }
    for (size_t i = 1; i < paths.size(); ++i) {
        files.add_file(paths[i]);
    }

    common_xxh3 hash;

    hash.add(&files.sum, sizeof(files.sum));
    for (const llama_model_kv_override & entry : overrides) {
        if (entry.key[0] != '\0' && shapes_states(entry.key)) {
            add_override(hash, entry);
        }
    }
    return string_format("%016" PRIx64, hash.digest());
}

std::string scaled(const std::string & hash, float scale) {
    std::ostringstream text;

    text.precision(9);
    text << hash << " at scale " << scale;
    return text.str();
}

std::string list_of(const std::vector<std::string> & items) {
    return items.empty() ? "none" : string_join(items, " and ");
}

}  // namespace

std::string common_state_origin::text() const {
    std::string lines;
    for (const auto & [name, value] : fields) {
        lines += name + ": " + value + "\n";
    }
    return lines;
}

common_state_origin common_state_origin::parse(std::string_view text) {
    common_state_origin origin;

    for (const std::string & line : string_split<std::string>(std::string(text), '\n')) {
        if (const size_t colon = line.find(": "); colon != std::string::npos) {
            origin.fields[line.substr(0, colon)] = line.substr(colon + 2);
        }
    }
    return origin;
}

std::string common_state_origin::conflict(const common_state_origin & here) const {
    std::vector<std::string> changes;

    for (const auto & [name, theirs] : fields) {
        const auto ours = here.fields.find(name);

        // values that were saved transposed are turned as they load
        if (ours != here.fields.end() && ours->second != theirs && !(name == "flash_attn" && theirs == "off")) {
            changes.push_back(name + " " + theirs + " (here " + ours->second + ")");
        }
    }
    return changes.empty() ? "" : "saved with " + string_join(changes, ", ");
}

common_state_namer::common_state_namer(const common_params & params, const llama_context * ctx) :
    projector(params.mmproj.path.empty() ? "none" : hash_of({ params.mmproj.path })) {
    std::vector<std::string> vectors;
    for (const common_control_vector_load_info & vector : params.control_vectors) {
        vectors.push_back(
            scaled(hash_of({ vector.fname }), vector.strength) +
            string_format(" in layers %d to %d", params.control_vector_layer_start, params.control_vector_layer_end));
    }
    for (const common_adapter_lora_info & adapter : params.lora_adapters) {
        adapter_hashes[adapter.path] = hash_of({ adapter.path });
    }

    base.fields = {
        { "weights", hash_of(params.model.get_paths(), params.kv_overrides) },
        { "control vectors", list_of(vectors) },
        { "RoPE", llama_rope_describe(ctx) },
        { "type_k", ggml_type_name(params.cache_type_k) },
        { "type_v", ggml_type_name(params.cache_type_v) },
        { "flash_attn", params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED ? "off" : "on" },
    };
}

common_state_origin common_state_namer::origin(const common_adapter_list & adapters, bool has_media) const {
    std::vector<std::string> in_use;
    for (const common_adapter_lora_info & adapter : adapters) {
        if (adapter.scale != 0.0f) {
            in_use.push_back(scaled(adapter_hashes.at(adapter.path), adapter.scale));
        }
    }
    std::sort(in_use.begin(), in_use.end());

    common_state_origin result = base;

    result.fields["LoRA adapters"] = list_of(in_use);
    if (has_media) {
        result.fields["projector"] = projector;
    }
    return result;
}

std::optional<common_adapter_list> common_state_namer::adapters_of(const common_state_origin & saved,
                                                                   common_adapter_list         loaded) const {
    const auto        field = saved.fields.find("LoRA adapters");
    const std::string named = field == saved.fields.end() ? "" : field->second;

    for (common_adapter_lora_info & adapter : loaded) {
        const std::string start = adapter_hashes.at(adapter.path) + " at scale ";

        adapter.scale = 0.0f;
        if (const size_t at = named.find(start); at != std::string::npos) {
            std::istringstream(named.substr(at + start.size())) >> adapter.scale;
        }
    }
    return origin(loaded).fields.at("LoRA adapters") == named ? std::optional(loaded) : std::nullopt;
}
