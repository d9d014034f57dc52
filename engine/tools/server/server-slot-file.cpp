#include "server-slot-file.h"

#include "log.h"

#define XXH_INLINE_ALL
#include "hash/xxhash/xxhash.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <stdexcept>

namespace fs = std::filesystem;

// the magic, the version and the number of the prompt's words
static constexpr size_t HEADER_SIZE = 3 * sizeof(uint32_t);

// of bytes [first, end), without the seal at seal_at; empty if the file ends earlier
static std::optional<uint64_t> hash_part(std::istream & file, uint64_t first, uint64_t end, uint64_t seal_at) {
    XXH3_state_t state;
    XXH3_64bits_reset(&state);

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
        XXH3_64bits_update(&state, chunk.data(), n);
        at += n;
    }
    return XXH3_64bits_digest(&state);
}

server_slot_writer::server_slot_writer(const std::string & path, std::vector<char> & packed) :
    partial(path + ".partial"),
    path(path),
    n_packed(packed.size()) {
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

void server_slot_reader::check(const std::string & path) {
    std::ifstream file(fs::u8path(path), std::ios::binary);

    uint32_t header[3] = {};
    file.read((char *) header, sizeof(header));

    const uint64_t packed_end = HEADER_SIZE + uint64_t(header[2]) * sizeof(llama_token);
    const uint64_t seal_at    = packed_end - sizeof(server_slot_seal);

    server_slot_seal seal;

    is_sealed = packed_end >= HEADER_SIZE + sizeof(seal) && file.seekg(seal_at).read((char *) &seal, sizeof(seal)) &&
                seal.tag == server_slot_seal().tag;

    for (size_t i = 0; is_sealed && i < starts.size(); ++i) {
        const uint64_t first = i > 0 ? seal.ends[i - 1] : 0;
        const auto     hash  = hash_part(file, first, seal.ends[i], seal_at);

        starts[i] = first <= seal.ends[i] && hash == seal.hashes[i] ? first : SIZE_MAX;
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
}

void server_slot_reader::strip_seal(std::vector<llama_token> & packed) const {
    packed.resize(packed.size() - std::min(packed.size(), is_sealed * sizeof(server_slot_seal) / sizeof(llama_token)));
}

size_t server_slot_reader::start_of(server_slot_seal::part part, size_t unsealed) const {
    return is_sealed ? starts[part] : unsealed;
}

void server_slot_check_length(llama_context * ctx, llama_seq_id seq_id, size_t n_tokens) {
    const llama_memory_t mem = llama_get_memory(ctx);

    if (mem && llama_memory_seq_pos_max(mem, seq_id) + int64_t(1) < (int64_t) n_tokens) {
        throw std::runtime_error("the file is damaged: its state is shorter than its prompt");
    }
}
