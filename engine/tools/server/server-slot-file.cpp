#include "server-slot-file.h"

#include "log.h"
#include "states/proof.h"
#include "states/xxh3.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <stdexcept>

namespace fs = std::filesystem;

// the magic, the version and the number of the prompt's words
static constexpr size_t HEADER_SIZE = 3 * sizeof(uint32_t);

// set where a request, and not the server's flags, has scaled the adapters
static const std::string BY_REQUEST = "adapters by request";

// of bytes [first, end), without the seal at seal_at; empty if the file ends earlier
static std::optional<uint64_t> hash_part(std::istream & file, uint64_t first, uint64_t end, uint64_t seal_at) {
    common_xxh3 hash;

    std::vector<char> chunk(1 << 20);

    file.clear();
    for (uint64_t at = first; at < end;) {
        if (at == seal_at) {
            at += sizeof(server_slot_seal);
            continue;
        }

        const size_t n = std::min<uint64_t>(chunk.size(), (at < seal_at ? std::min(seal_at, end) : end) - at);
        if (!file.seekg(at) || !file.read(chunk.data(), n)) {
            return std::nullopt;
        }
        hash.add(chunk.data(), n);
        at += n;
    }
    return hash.digest();
}

static common_state_origin origin_of(const common_state_namer &  namer,
                                     const common_adapter_list & adapters,
                                     bool                        has_media,
                                     const common_params &       params) {
    common_state_origin origin = namer.origin(adapters, has_media);

    origin.fields["separate caches"] = std::to_string(params.kv_unified ? 1 : params.n_parallel);
    return origin;
}

// what killed writers of this file have left
static void remove_abandoned(const fs::path & path) {
    const std::string start = path.filename().u8string() + ".";

    std::error_code error;
    for (fs::directory_iterator it(fs::absolute(path).parent_path(), error); !error && it != fs::directory_iterator();
         it.increment(error)) {
        const std::string name = it->path().filename().u8string();

        std::error_code ignored;
        if (string_starts_with(name, start) && string_ends_with(name, ".partial") &&
            fs::file_time_type::clock::now() - it->last_write_time(ignored) > std::chrono::minutes(10)) {
            fs::remove(it->path(), ignored);
        }
    }
}

server_slot_writer::server_slot_writer(const std::string &        path,
                                       std::vector<char> &        packed,
                                       const server_prompt &      prompt,
                                       const common_state_namer & namer,
                                       const common_params &      params) :
    partial(string_format("%s.%08x.partial", path.c_str(), std::random_device()())),
    path(path) {
    remove_abandoned(fs::u8path(path));

    const llama_tokens & tokens = prompt.tokens.get_tokens_with_media();

    // an empty slot has run with none
    const common_adapter_list & adapters = tokens.empty() ? params.lora_adapters : prompt.lora;

    common_state_origin origin =
        origin_of(namer, adapters, std::count(tokens.begin(), tokens.end(), LLAMA_TOKEN_NULL), params);
    if (!are_lora_equal(adapters, params.lora_adapters)) {
        origin.fields[BY_REQUEST] = "yes";
    }

    std::string text = origin.text();

    const uint32_t size = GGML_PAD(text.size(), sizeof(llama_token));

    text.resize(size, '\n');
    text.append((const char *) &size, sizeof(size));

    packed.insert(packed.end(), text.begin(), text.end());
    n_packed = packed.size();
    packed.resize(n_packed + sizeof(server_slot_seal));
}

server_slot_writer::~server_slot_writer() {
    std::error_code ignored;
    fs::remove(fs::u8path(partial), ignored);
}

std::string server_slot_writer::finish(const std::array<size_t, server_slot_seal::N_PARTS> & sizes) {
    std::fstream file(fs::u8path(partial), std::ios::binary | std::ios::in | std::ios::out);

    server_slot_seal seal;

    for (size_t i = 0, first = 0; i < sizes.size(); first += sizes[i++]) {
        // reading it back also finds what a full disk has dropped from a buffer
        const auto hash = hash_part(file, first, first + sizes[i], HEADER_SIZE + n_packed);
        if (!hash) {
            return "the file is incomplete; the disk may be full";
        }
        seal.ends[i]   = first + sizes[i];
        seal.hashes[i] = *hash;
    }

    file.seekp(HEADER_SIZE + n_packed).write((const char *) &seal, sizeof(seal));
    file.close();
    if (!file) {
        return std::strerror(errno);
    }

    std::error_code error;
    fs::rename(fs::u8path(partial), fs::u8path(path), error);
    return error ? error.message() : "";
}

// Returns where it lies, or 0 if the file has none.
static uint64_t read_seal(std::istream & file, server_slot_seal & seal) {
    uint32_t header[3] = {};
    file.read((char *) header, sizeof(header));

    const uint64_t packed_end = HEADER_SIZE + uint64_t(header[2]) * sizeof(llama_token);
    const uint64_t at         = packed_end - sizeof(seal);

    const bool is_sealed = packed_end >= HEADER_SIZE + sizeof(seal) &&
                           file.seekg(at).read((char *) &seal, sizeof(seal)) &&
                           std::equal(seal.tag.begin(), seal.tag.end() - 1, server_slot_seal().tag.begin());

    return is_sealed ? at : 0;
}

static std::string read_origin(std::istream & file, uint64_t seal_at) {
    uint32_t size = 0;

    file.clear();
    file.seekg(seal_at - sizeof(size)).read((char *) &size, sizeof(size));
    if (!file || HEADER_SIZE + size + sizeof(size) > seal_at) {
        throw std::runtime_error("the file is damaged: it does not say what made it");
    }

    std::string text(size, '\0');

    file.seekg(seal_at - sizeof(size) - size).read(text.data(), size);
    return text;
}

void server_slot_reader::check(const std::string &        path,
                               const common_state_namer & namer,
                               const common_params &      params) {
    std::ifstream file(fs::u8path(path), std::ios::binary);
    if (!file) {
        throw std::runtime_error(std::string("the file cannot be opened: ") + std::strerror(errno));
    }

    this->path = path;
    adapters   = params.lora_adapters;

    const uint64_t seal_at = read_seal(file, seal.emplace());
    if (seal_at == 0) {
        seal.reset();
        return;
    }
    if (seal->tag.back() != '1' && seal->tag != server_slot_seal().tag) {
        throw std::runtime_error("the file is damaged, or from a later version");
    }

    for (size_t i = 0; i < starts.size(); ++i) {
        const uint64_t first = i > 0 ? seal->ends[i - 1] : 0;
        const auto     hash  = hash_part(file, first, seal->ends[i], seal_at);

        starts[i] = first <= seal->ends[i] && hash == seal->hashes[i] ? first : SIZE_MAX;
        if (starts[i] != SIZE_MAX) {
            continue;
        }

        const char * problem = hash ? "does not match its checksum" : "is cut short";
        if (i == server_slot_seal::STATE) {
            throw std::runtime_error(std::string("the file is damaged: its state ") + problem);
        }
        LOG_WRN("'%s' is restored without its %s, which %s\n", path.c_str(),
                i == server_slot_seal::DRAFT ? "draft" : "list of checkpoints", problem);
    }

    n_added  = sizeof(server_slot_seal);
    is_named = seal->tag == server_slot_seal().tag;
    if (!is_named) {
        return;
    }

    const std::string         text  = read_origin(file, seal_at);
    const common_state_origin saved = common_state_origin::parse(text);

    n_added += text.size() + sizeof(uint32_t);

    // it then serves the requests that scale them alike
    if (saved.fields.count(BY_REQUEST)) {
        adapters = namer.adapters_of(saved, adapters).value_or(adapters);
    }
    if (const std::string conflict = saved.conflict(origin_of(namer, adapters, true, params)); !conflict.empty()) {
        throw std::runtime_error("the file was " + conflict);
    }
}

void server_slot_reader::strip_seal(std::vector<llama_token> & packed) const {
    const size_t n_bytes = packed.size() * sizeof(llama_token);

    if (seal && (n_bytes < n_added ||
                 std::memcmp((const char *) packed.data() + n_bytes - sizeof(*seal), &*seal, sizeof(*seal)) != 0)) {
        throw std::runtime_error("another program has replaced the file meanwhile");
    }
    packed.resize(packed.size() - n_added / sizeof(llama_token));
}

void server_slot_reader::check_state(llama_context *       ctx,
                                     llama_seq_id          seq_id,
                                     server_prompt &       prompt,
                                     const common_params & params) const {
    const llama_memory_t mem    = llama_get_memory(ctx);
    const llama_tokens & tokens = prompt.tokens.get_tokens_with_media();

    const int64_t n_text = std::find(tokens.begin(), tokens.end(), LLAMA_TOKEN_NULL) - tokens.begin();

    if (mem && llama_memory_seq_pos_max(mem, seq_id) + int64_t(1) < n_text) {
        throw std::runtime_error("the file is damaged: its state is shorter than its prompt");
    }

    prompt.lora = adapters;
    if (!is_named) {
        const bool may_be_shifted = params.ctx_shift || params.n_cache_reuse > 0;

        common_set_adapter_lora(ctx, prompt.lora);
        common_state_prove(ctx, seq_id, may_be_shifted ? llama_tokens() : tokens);
    }
}

size_t server_slot_reader::start_of(server_slot_seal::part part, size_t unsealed) const {
    return seal ? starts[part] : unsealed;
}

void server_slot_reader::sift(llama_context * ctx, server_prompt & prompt) const {
    std::ifstream    file(fs::u8path(path), std::ios::binary);
    server_slot_seal now;

    const bool is_replaced = seal && (read_seal(file, now) == 0 || now.hashes != seal->hashes);

    int64_t n_last = 0;

    prompt.checkpoints.remove_if([&](const std::shared_ptr<const common_prompt_checkpoint> & checkpoint) {
        const common_state_data & data = checkpoint->data_tgt;

        const bool is_sound = !is_replaced && checkpoint->n_tokens > n_last &&
                              checkpoint->n_tokens <= prompt.n_tokens() &&
                              (seal || common_checkpoint_is_finite(ctx, data.data(), data.size()));

        n_last = is_sound ? checkpoint->n_tokens : n_last;
        return !is_sound;
    });
}
