#include "panel.h"

#include "log.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

static constexpr int32_t N_FAILURES_MAX = 8;

static constexpr std::string_view STATE_TAG = "sources1";

common_tree_panel::common_tree_panel(const common_tree_env & env, std::vector<common_tree_source_ptr> sources) :
    n_vocab(llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(env.ctx_tgt)))),
    n_seq(env.n_seq()) {
    for (auto & source : sources) {
        members.push_back({ std::move(source) });
    }
}

llama_context * common_tree_panel::context(size_t s) const {
    const common_tree_cache * cache = members[s].source->cache();

    return cache ? cache->ctx : nullptr;
}

std::vector<llama_context *> common_tree_panel::contexts() const {
    std::vector<llama_context *> result;
    for (size_t s = 0; s < size(); ++s) {
        if (context(s)) {
            result.push_back(context(s));
        }
    }
    return result;
}

bool common_tree_panel::guard(member & m, const std::function<void(common_tree_source &)> & body) {
    if (m.n_failures >= N_FAILURES_MAX) {
        return false;
    }

    try {
        body(*m.source);
        return true;
    } catch (const std::exception & err) {
        m.n_failures++;
        LOG_WRN("the source '%s' %s: %s\n", m.source->info.name,
                m.n_failures < N_FAILURES_MAX ? "starts afresh" : "keeps failing and is now off", err.what());
    }

    if (common_tree_cache * cache = m.source->cache()) {
        for (llama_seq_id seq_id = 0; seq_id < n_seq; ++seq_id) {
            cache->remove(seq_id, -1, -1);
        }
        llama_memory_clear(llama_get_memory(cache->ctx), true);  // a NaN spreads even from a masked cell
    }
    return false;
}

void common_tree_panel::guard_caches(const std::function<void(common_tree_cache &)> & body) {
    for (member & m : members) {
        if (m.source->cache()) {
            guard(m, [&](common_tree_source & source) { body(*source.cache()); });
        }
    }
}

// a small model's vocabulary can have more padding than the target's, and a file of n-grams can be another model's
void common_tree_panel::drop_foreign(common_tree_lattice & lattice, size_t first_row) const {
    for (size_t r = first_row; r < lattice.rows.size(); ++r) {
        auto & all = lattice.rows[r].candidates;

        all.erase(
            std::remove_if(all.begin(), all.end(), [&](const auto & c) { return c.token < 0 || c.token >= n_vocab; }),
            all.end());
    }
}

std::vector<common_tree_lattice> common_tree_panel::propose(size_t s, const std::vector<common_tree_anchor> & anchors) {
    std::vector<common_tree_lattice> lattices;

    if (guard(members[s], [&](common_tree_source & source) { lattices = source.propose(anchors); })) {
        for (common_tree_lattice & lattice : lattices) {
            drop_foreign(lattice, 0);
            members[s].n_failures *= lattice.rows.empty();
        }
    }

    lattices.resize(anchors.size());
    return lattices;
}

bool common_tree_panel::expand(size_t s, const std::vector<common_tree_frontier> & frontiers) {
    std::vector<size_t> n_rows;
    for (const common_tree_frontier & f : frontiers) {
        n_rows.push_back(f.lattice->rows.size());
    }

    const bool ok = guard(members[s], [&](common_tree_source & source) { source.expand(frontiers); });

    for (size_t i = 0; i < frontiers.size(); ++i) {
        if (ok) {
            drop_foreign(*frontiers[i].lattice, n_rows[i]);
        } else {
            frontiers[i].lattice->rows.clear();
        }
    }
    return ok;
}

void common_tree_panel::observe(size_t s, const std::vector<common_tree_run> & runs, common_tree_phase phase) {
    for (size_t i = 0; members[s].source->cache() && i < runs.size(); ++i) {
        members[s].source->cache()->cut.observe(runs[i].tokens);
    }
    guard(members[s], [&](common_tree_source & source) { source.observe(runs, phase); });
}

void common_tree_panel::unlearn() {
    for (member & m : members) {
        guard(m, [](common_tree_source & source) { source.unlearn(); });
    }
    guard_caches([](common_tree_cache & cache) { cache.cut.forget(); });
}

void common_tree_panel::learn(size_t s, llama_seq_id seq_id, const llama_tokens & sampled) {
    guard(members[s], [&](common_tree_source & source) { source.learn(seq_id, sampled); });
}

void common_tree_panel::begin(llama_seq_id seq_id) {
    for (member & m : members) {
        guard(m, [&](common_tree_source & source) { source.begin(seq_id); });
    }
}

void common_tree_panel::predict(llama_seq_id seq_id, const llama_tokens & tokens) {
    for (member & m : members) {
        guard(m, [&](common_tree_source & source) { source.predict(seq_id, tokens); });
    }
}

void common_tree_panel::remove(llama_seq_id seq_id, llama_pos p0, llama_pos p1) {
    guard_caches([&](common_tree_cache & cache) { cache.remove(seq_id, p0, p1); });
}

void common_tree_panel::shift(llama_seq_id seq_id, llama_pos p0, llama_pos p1, llama_pos delta) {
    guard_caches([&](common_tree_cache & cache) { cache.shift(seq_id, p0, p1, delta); });
}

void common_tree_panel::copy(llama_seq_id from, llama_seq_id to) {
    load(to, common_tree_view(save(from)));
}

common_tree_bytes common_tree_panel::save(llama_seq_id seq_id, common_tree_bytes out) {
    out.clear();

    for (member & m : members) {
        if (!m.source->cache()) {
            continue;
        }

        const size_t n_before = out.size();

        if (out.empty()) {
            out.assign(STATE_TAG.begin(), STATE_TAG.end());
        }

        const std::string_view name = m.source->info.name;

        std::copy(name.begin(), name.end(), common_tree_add_field(out, name.size()));

        // a window is large, so the source writes its field in place
        common_tree_add_field(out, 0);
        const size_t start = out.size();

        if (guard(m, [&](common_tree_source & source) { source.cache()->save(seq_id, out); })) {
            const uint64_t size = out.size() - start;
            std::memcpy(out.data() + start - sizeof(size), &size, sizeof(size));
        } else {
            out.resize(n_before);
        }
    }
    return out;
}

// an unfit state is no fault of the source, and concerns one sequence
bool common_tree_panel::guard_load(member &                                         m,
                                   llama_seq_id                                     seq_id,
                                   const std::function<void(common_tree_cache &)> & body) {
    common_tree_cache & cache = *m.source->cache();

    try {
        body(cache);
        return true;
    } catch (const std::exception & err) {
        LOG_WRN("the source '%s' starts sequence %d afresh: %s\n", m.source->info.name, seq_id, err.what());
        cache.remove(seq_id, -1, -1);
        return false;
    }
}

bool common_tree_panel::is_state(std::string_view state) {
    return state.substr(0, STATE_TAG.size()) == STATE_TAG;
}

bool common_tree_panel::load(llama_seq_id seq_id, std::string_view state) {
    if (!is_state(state)) {
        return false;
    }

    bool is_whole = true;

    for (member & m : members) {
        if (!m.source->cache()) {
            continue;
        }

        is_whole &= guard_load(m, seq_id, [&](common_tree_cache & cache) {
            for (std::string_view rest = state.substr(STATE_TAG.size()); !rest.empty();) {
                const std::string_view name = common_tree_take_field(rest);
                std::string_view       own  = common_tree_take_field(rest);

                if (name == m.source->info.name) {
                    cache.load(seq_id, own);
                    return;
                }
            }
            throw std::runtime_error("the state was saved without it");
        });
    }
    return is_whole;
}

bool common_tree_panel::load_context(llama_seq_id seq_id, std::string_view state) {
    return !members.empty() && members[0].source->cache() &&
           guard_load(members[0], seq_id, [&](common_tree_cache & cache) { cache.load_context(seq_id, state); });
}
