#include "disk.h"

#include "hash/hash.h"
#include "llama-states.h"
#include "spec/sources/cache.h"

#include <future>
#include <stdexcept>

static constexpr int32_t N_BLOCK = common_prefix_names::N_BLOCK;

// files that are read and checked while the one before goes to the device
static constexpr size_t N_READ_AHEAD = 4;

enum part { CELLS, TARGET, SOURCES, N_PARTS };

static std::string file_name(int32_t end, const std::array<uint8_t, 32> & digest, const char * kind) {
    std::string name = string_format("%08d-", end);
    for (size_t i = 0; i < digest.size() / 2; ++i) {
        name += string_format("%02x", digest[i]);
    }
    return name + kind;
}

common_prefix_names::common_prefix_names(const common_state_origin & origin,
                                         const llama_context *       ctx,
                                         const llama_tokens &        all) :
    tokens(all.begin(), std::find(all.begin(), all.end(), LLAMA_TOKEN_NULL)) {
    const std::string start = origin.text() + llama_cells_layout(ctx);

    chain.push_back(hash_sha256(start.data(), start.size()));
    for (int32_t end = N_BLOCK; end <= (int32_t) tokens.size(); end += N_BLOCK) {
        chain.push_back(next(end - N_BLOCK, end));
    }
}

common_prefix_names::digest common_prefix_names::next(int32_t first, int32_t end) const {
    std::string bytes(common_tree_view(chain[first / N_BLOCK]));

    bytes.append((const char *) (tokens.data() + first), (end - first) * sizeof(llama_token));
    return hash_sha256(bytes.data(), bytes.size());
}

std::string common_prefix_names::cells(int32_t end) const {
    return file_name(end, chain[end / N_BLOCK], ".cells");
}

std::string common_prefix_names::state(int32_t end) const {
    return file_name(end, next(end / N_BLOCK * N_BLOCK, end), ".state");
}

static size_t checked_cell_size(const llama_context * ctx) {
    if (!llama_cells_layout(ctx)) {
        throw std::runtime_error("this model's kind of cache cannot be kept on disk");
    }
    return llama_cell_size(ctx);
}

static bool has_more_than_cells(const llama_model * model) {
    return llama_model_is_hybrid(model) || llama_model_is_recurrent(model) || llama_model_n_swa(model) > 0;
}

common_prefix_disk::common_prefix_disk(const std::string & path, size_t n_bytes_max, llama_context * ctx) :
    ctx(ctx),
    needs_state(has_more_than_cells(llama_get_model(ctx))),
    cell_size(checked_cell_size(ctx)),
    folder(std::filesystem::u8path(path) / "llama-prefixes", n_bytes_max) {}

common_prefix_disk::match common_prefix_disk::find(const common_prefix_names & text, int32_t n_max) {
    const std::set<std::string> names = folder.names();

    n_max = std::min<int32_t>(n_max, text.tokens.size());

    match found;
    while (found.n_shared + N_BLOCK <= n_max && names.count(text.cells(found.n_shared + N_BLOCK))) {
        found.n_shared += N_BLOCK;
    }
    found.n_tokens = needs_state ? 0 : found.n_shared;

    // names sort by their ends
    for (auto name = names.rbegin(); name != names.rend() && !found.has_state; ++name) {
        const int64_t end = std::strtol(name->c_str(), nullptr, 10);

        if (end > 0 && end >= found.n_tokens && end <= std::min(n_max, found.n_shared + N_BLOCK - 1) &&
            string_ends_with(*name, ".state") && *name == text.state(end)) {
            found.n_tokens  = end;
            found.has_state = true;
        }
    }
    return found;
}

common_checkpoint_ptr common_prefix_disk::restore(const common_prefix_names & text,
                                                  const match &               found,
                                                  llama_seq_id                seq_id,
                                                  int32_t                     n_held) {
    const int32_t tail = found.n_tokens / N_BLOCK * N_BLOCK;

    std::vector<std::string> used;
    for (int32_t end = N_BLOCK; end <= tail; end += N_BLOCK) {
        used.push_back(text.cells(end));
    }
    if (found.has_state) {
        used.push_back(text.state(found.n_tokens));
    }
    folder.mark_used(used);

    std::deque<std::future<std::vector<common_state_data>>> ahead;
    std::vector<common_state_data>                          parts;

    for (size_t i = std::min(n_held, tail) / N_BLOCK; i < used.size(); ++i) {
        while (ahead.size() < N_READ_AHEAD && i + ahead.size() < used.size()) {
            ahead.push_back(
                std::async(std::launch::async, &common_state_folder::read, &folder, used[i + ahead.size()]));
        }
        parts = ahead.front().get();
        ahead.pop_front();

        const int32_t first = i * N_BLOCK;
        const int32_t n     = std::min(N_BLOCK, found.n_tokens - first);

        if (parts.size() != (first < tail ? 1 : N_PARTS) || parts[CELLS].size() != n * cell_size ||
            !llama_cells_set(ctx, seq_id, first, n, text.tokens.data() + first, parts[CELLS].data())) {
            return nullptr;
        }
    }

    auto checkpoint = std::make_shared<common_prompt_checkpoint>();

    if (found.has_state) {
        checkpoint->data_tgt = std::move(parts[TARGET]);
        checkpoint->data_spec.assign(parts[SOURCES].begin(), parts[SOURCES].end());
    }
    if (needs_state && !checkpoint->load_tgt(ctx, seq_id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)) {
        return nullptr;
    }

    checkpoint->update_pos(found.n_tokens, llama_memory_seq_pos_min(llama_get_memory(ctx), seq_id), found.n_tokens - 1);
    return checkpoint;
}

// A text that outgrew the folder would push out its own start. So these are the last that fit with their cells, the last first.
static std::vector<common_checkpoint_ptr> fitting(const std::list<common_checkpoint_ptr> & checkpoints,
                                                  int64_t                                  n_tokens,
                                                  size_t                                   cell_size,
                                                  size_t                                   n_bytes) {
    std::vector<common_checkpoint_ptr> kept;

    for (auto it = checkpoints.rbegin(); it != checkpoints.rend(); ++it) {
        const size_t size = (*it)->size() + (kept.empty() ? (*it)->n_tokens : N_BLOCK) * cell_size;

        if ((*it)->n_tokens <= n_tokens && size <= n_bytes) {
            kept.push_back(*it);
            n_bytes -= size;
        }
    }
    return kept;
}

void common_prefix_disk::keep(const common_prefix_names &              text,
                              llama_seq_id                             seq_id,
                              const std::list<common_checkpoint_ptr> & checkpoints) {
    struct file {
        int32_t               first;
        int32_t               end;
        common_checkpoint_ptr checkpoint;
        common_state_data     cells = {};
    };

    const auto kept = fitting(checkpoints, text.tokens.size(), cell_size, folder.n_bytes_max / 8 * 7);

    std::map<std::string, file> files;
    for (int32_t end = N_BLOCK; !kept.empty() && end <= kept[0]->n_tokens; end += N_BLOCK) {
        files[text.cells(end)] = { end - N_BLOCK, end, nullptr };
    }
    for (const common_checkpoint_ptr & checkpoint : kept) {
        const int32_t end = checkpoint->n_tokens;

        files[text.state(end)] = { end / N_BLOCK * N_BLOCK, end, checkpoint };
    }

    std::vector<std::string> used;
    for (const auto & [name, f] : files) {
        used.push_back(name);
    }

    // before the writes make room, and after, so that all have one time
    folder.mark_used(used);

    for (const std::string & name : folder.names()) {
        files.erase(name);
    }
    for (const auto & [name, wanted] : files) {
        const auto f = std::make_shared<file>(wanted);

        f->cells.resize((f->end - f->first) * cell_size);

        std::vector<std::string_view> parts = { common_tree_view(f->cells) };
        if (f->checkpoint) {
            parts.insert(parts.end(),
                         { common_tree_view(f->checkpoint->data_tgt), common_tree_view(f->checkpoint->data_spec) });
        }
        if (llama_cells_get(ctx, seq_id, f->first, f->end - f->first, f->cells.data())) {
            folder.write(name, parts, f);
        }
    }
    folder.mark_used(used);
}

void common_prefix_disk::give_up(const common_prefix_names & text, const std::vector<int64_t> & ends) {
    std::vector<std::string> names;
    for (const int64_t end : ends) {
        if (end <= (int64_t) text.tokens.size()) {
            names.push_back(text.state(end));
        }
    }
    folder.mark_unwanted(names);
}
