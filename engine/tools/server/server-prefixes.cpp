#include "server-prefixes.h"

#include "spec/sources/panel.h"
#include "states/data.h"

#include <algorithm>
#include <utility>

using stage = server_prefix_slot::stage;

// copying a token's state takes at most about this share of reading it
static constexpr int32_t N_COPIED_PER_READ = 64;

// the least that is worth waiting for
static constexpr int32_t N_WAIT_MIN = 128;

static bool reads_text(const server_task & task) {
    return task.type == SERVER_TASK_TYPE_COMPLETION || task.type == SERVER_TASK_TYPE_INFILL;
}

// An activated LoRA starts inside the prompt, and a child gets its parent's state.
static bool may_reuse(const server_task & task, const server_prompt & prompt) {
    return reads_text(task) && task.params.cache_prompt && !task.is_child() && !task.tokens.empty() &&
           !lora_all_alora(prompt.lora);
}

static bool load(llama_context * ctx, llama_seq_id id, const common_state_data & data, llama_state_seq_flags flags) {
    return !ctx ||
           (!data.empty() && llama_state_seq_set_data_ext(ctx, data.data(), data.size(), id, flags) == data.size());
}

server_prefixes::server_prefixes(const common_params & params, const contexts & ctx, server_prompt_cache * cache) :
    ctx(ctx),
    cache(cache),
    is_recurrent(llama_model_is_hybrid(llama_get_model(ctx.target)) ||
                 llama_model_is_recurrent(llama_get_model(ctx.target))),
    has_checkpoints(params.n_ctx_checkpoints > 0),
    // a shift would move the other slot's cells too
    shares_cells(params.kv_unified && !ctx.draft && ctx.n_swa == 0 && llama_get_memory(ctx.target) &&
                 !llama_memory_can_shift(llama_get_memory(ctx.target))) {
    if (!params.cache_disk.empty() || !params.slot_save_path.empty()) {
        names.emplace(params, ctx.target);
    }
    if (params.cache_disk.empty()) {
        return;
    }
    if (params.ctx_shift || params.n_cache_reuse > 0) {
        throw std::invalid_argument(
            "--cache-disk keeps no shifted states: leave out --context-shift and --cache-reuse");
    }
    try {
        disk.emplace(params.cache_disk, (size_t) params.cache_disk_max_mib << 20, ctx.target);
    } catch (const std::exception & err) {
        throw std::invalid_argument(std::string("--cache-disk: ") + err.what());
    }
}

common_prefix_names server_prefixes::names_of(const server_tokens &       tokens,
                                              const common_adapter_list & adapters) const {
    return { names->origin(adapters), ctx.target, tokens.get_tokens_with_media() };
}

server_prefixes::offer server_prefixes::offer_of(const server_prefix_slot & to,
                                                 const server_prompt &      prompt,
                                                 llama_pos                  pos_min) const {
    offer result = { &prompt };

    result.n_shared =
        are_lora_equal(prompt.lora, to.prompt.lora) ? prompt.tokens.get_common_prefix(to.task->tokens) : 0;
    if (result.n_shared > 0) {
        result.reuse = prompt.get_reuse(result.n_shared, result.n_shared < to.task->n_tokens(), ctx.n_swa, pos_min);
    }
    return result;
}

// the slot's own comes first
std::vector<server_prefixes::offer> server_prefixes::offers(const server_prefix_slot &              to,
                                                            const std::vector<server_prefix_slot> & slots) const {
    const llama_memory_t memory = llama_get_memory(ctx.target);

    std::vector<offer> all = { offer_of(to, to.prompt, llama_memory_seq_pos_min(memory, to.id)) };

    for (const server_prefix_slot & other : slots) {
        const bool is_settled = llama_memory_seq_pos_max(memory, other.id) + 1 == other.prompt.tokens.pos_next();

        if (other.id != to.id && is_settled && (!other.task || reads_text(*other.task))) {
            all.push_back(offer_of(to, other.prompt, llama_memory_seq_pos_min(memory, other.id)));
            all.back().slot = &other;
        }
    }
    if (cache) {
        for (server_prompt_cache_state & state : cache->states) {
            const llama_pos end = state.prompt.tokens.pos_next();

            all.push_back(offer_of(to, state.prompt,
                                   is_recurrent  ? end - 1 :
                                   ctx.n_swa > 0 ? std::max(0, end - ctx.n_swa) :
                                                   0));
            all.back().cached = &state;
        }
    }
    return all;
}

std::pair<server_prefix_slot *, int32_t> server_prefixes::leader(const server_prefix_slot &        slot,
                                                                 std::vector<server_prefix_slot> & slots,
                                                                 int32_t                           n_ready) const {
    std::pair<server_prefix_slot *, int32_t> best = { nullptr, n_ready + N_WAIT_MIN };

    for (server_prefix_slot & other : slots) {
        // one that waits leads nobody, so no two wait for each other
        const bool is_under_way = other.now == stage::READING || (other.now == stage::STARTING && other.search.is_done);

        // a request that uses no cache is split as it would be alone
        if (!is_under_way || other.task->type != SERVER_TASK_TYPE_COMPLETION || !other.task->params.cache_prompt ||
            !are_lora_equal(other.prompt.lora, slot.prompt.lora) ||
            (!has_checkpoints && (is_recurrent || ctx.n_swa > 0))) {
            continue;
        }

        const int32_t n_shared = other.task->tokens.get_common_prefix(slot.task->tokens);

        if (n_shared > best.second && (other.now == stage::STARTING || other.prompt.n_tokens() < n_shared)) {
            best = { &other, n_shared };
        }
    }
    return best;
}

void server_prefixes::serve(std::vector<server_prefix_slot> slots) {
    for (server_prefix_slot & slot : slots) {
        if (slot.task && slot.search.id_task != slot.task->id) {
            slot.search = { slot.task->id, false, false, {} };
        }
    }
    for (server_prefix_slot & slot : slots) {
        if (slot.now == stage::STARTING && !slot.search.is_done) {
            if (llama_get_memory(ctx.target) && may_reuse(*slot.task, slot.prompt) &&
                slot.task->n_tokens() < (int32_t) llama_n_ctx_seq(ctx.target)) {
                serve(slot, slots);
            }
            slot.search.is_done = !slot.search.is_early;
        }
    }
}

void server_prefixes::serve(server_prefix_slot & slot, std::vector<server_prefix_slot> & slots) {
    if (disk && slot.task->params.n_cache_reuse > 0 && llama_memory_can_shift(llama_get_memory(ctx.target)) &&
        !std::exchange(has_shifted, true)) {
        SRV_WRN("%s", "a request with n_cache_reuse shifts the cache: nothing more is written to --cache-disk\n");
    }

    const std::vector<offer> all = offers(slot, slots);

    const auto worth = [&](const offer & o) {
        const int32_t n_copied = o.slot && shares_cells ? 0 : o.prompt->n_tokens();

        return o.reuse.n_past - (&o == &all[0] ? 0 : COMMON_CHECKPOINT_NEAR + n_copied / N_COPIED_PER_READ);
    };

    const offer & best =
        *std::max_element(all.begin(), all.end(), [&](auto & a, auto & b) { return worth(a) < worth(b); });
    const offer & closest =
        *std::max_element(all.begin(), all.end(), [](auto & a, auto & b) { return a.n_shared < b.n_shared; });

    const auto [first, n_coming] = leader(slot, slots, best.reuse.n_past);

    slot.search.is_early = first != nullptr;
    if (first) {
        if (auto & partings = first->search.partings; !std::count(partings.begin(), partings.end(), n_coming)) {
            partings.push_back(n_coming);
        }
        return;
    }

    const auto text  = disk ? std::optional(names_of(slot.task->tokens, slot.prompt.lora)) : std::nullopt;
    auto       found = disk ? disk->find(*text, slot.task->n_tokens() - 1) : common_prefix_disk::match();

    const int32_t n_ready =
        found.n_tokens > best.reuse.n_past + COMMON_CHECKPOINT_NEAR ? found.n_tokens : best.reuse.n_past;

    // A prompt that leaves another in its reply says nothing of the next.
    const auto & passed = closest.prompt->checkpoints;

    if (found.n_shared > closest.n_shared) {
        slot.search.partings.push_back(found.n_shared);
    } else if (!passed.empty() && closest.n_shared <= passed.back()->n_tokens) {
        slot.search.partings.push_back(closest.n_shared);
    }
    explain(slot, closest, n_ready);

    if (n_ready > best.reuse.n_past) {
        // a damaged file is gone after the attempt, and an earlier state may still serve
        for (int32_t n_failed = INT32_MAX; found.n_tokens > 0 && found.n_tokens < n_failed;) {
            if (take(slot, *text, found)) {
                return;
            }
            n_failed = found.n_tokens;
            found    = disk->find(*text, slot.task->n_tokens() - 1);
        }
    } else if (best.reuse.ckpt) {
        best.reuse.ckpt->n_uses++;
    }
    if (&best != &all[0]) {
        take(slot, best);
    }
}

void server_prefixes::explain(const server_prefix_slot & slot, const offer & closest, int32_t n_ready) const {
    constexpr int32_t N_SHOWN = 8;
    constexpr int32_t N_QUIET = 64;

    const server_tokens & ours   = slot.task->tokens;
    const server_tokens & theirs = closest.prompt->tokens;
    const int32_t         at     = closest.n_shared;

    if (at == 0 || std::min<int32_t>(theirs.size(), ours.size()) - n_ready <= N_QUIET) {
        return;
    }

    const auto quote = [&](const server_tokens & tokens, int32_t first, int32_t end) {
        std::string text;
        for (int32_t i = std::max(0, first); i < std::min<int32_t>(end, tokens.size()); ++i) {
            text += tokens[i] == LLAMA_TOKEN_NULL ? "[media]" : common_token_to_piece(ctx.target, tokens[i]);
        }
        return safe_json_to_str(text);
    };

    SLT_INF(
        slot,
        "reading from token %d: the prompt leaves the closest earlier one at %d, after %s, with %s in place of %s\n",
        n_ready, at, quote(ours, at - N_SHOWN, at).c_str(), quote(ours, at, at + N_SHOWN).c_str(),
        quote(theirs, at, at + N_SHOWN).c_str());
}

void server_prefixes::clear(server_prefix_slot & slot) {
    for (llama_context * context : { ctx.target, ctx.draft }) {
        if (context) {
            llama_memory_seq_rm(llama_get_memory(context), slot.id, -1, -1);
        }
    }
    if (ctx.sources) {
        ctx.sources->remove(slot.id, -1, -1);
    }
    slot.prompt.clear();
}

// those of both lists that lie in the first n_shared tokens of the first
static void merge(std::list<common_checkpoint_ptr> & into, std::list<common_checkpoint_ptr> own, int32_t n_shared) {
    own.remove_if([&](const common_checkpoint_ptr & checkpoint) { return checkpoint->n_tokens > n_shared; });

    into.merge(own, [](auto & a, auto & b) { return a->n_tokens < b->n_tokens; });
    into.unique([](auto & a, auto & b) { return a->n_tokens == b->n_tokens; });
}

bool server_prefixes::take(server_prefix_slot & slot, const offer & from) {
    server_prompt prompt = from.prompt->clone();

    merge(prompt.checkpoints, slot.prompt.checkpoints, slot.prompt.tokens.get_common_prefix(prompt.tokens));
    clear(slot);

    const bool is_shared = from.slot && shares_cells;

    if (!(is_shared ? share(slot.id, from) : copy(slot.id, from))) {
        clear(slot);
        return false;
    }
    if (is_shared) {
        prompt.tokens.keep_first(from.reuse.n_past);
    }
    slot.prompt = std::move(prompt);

    SLT_INF(slot, "%s %d tokens of %s\n", is_shared ? "shares" : "copies", from.reuse.n_past,
            from.slot ? string_format("slot %d", from.slot->id).c_str() : "the prompt cache");

    if (from.cached) {
        auto & states = cache->states;

        states.splice(states.end(), states,
                      std::find_if(states.begin(), states.end(), [&](auto & state) { return &state == from.cached; }));
    }
    return true;
}

bool server_prefixes::share(llama_seq_id id, const offer & from) {
    const common_checkpoint_ptr & checkpoint = from.reuse.ckpt;

    llama_memory_seq_cp(llama_get_memory(ctx.target), from.slot->id, id, 0, from.reuse.pos_next);

    if (ctx.sources) {
        ctx.sources->load(id, common_tree_view(checkpoint ? checkpoint->data_spec : ctx.sources->save(from.slot->id)));
    }

    // a recurrent state of its own
    constexpr auto PARTIAL = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

    return checkpoint ? checkpoint->load_tgt(ctx.target, id, PARTIAL) :
                        load(ctx.target, id, common_state_of(ctx.target, from.slot->id, PARTIAL), PARTIAL);
}

bool server_prefixes::copy(llama_seq_id id, const offer & from) {
    constexpr auto WHOLE = LLAMA_STATE_SEQ_FLAGS_NONE;

    server_prompt_data live;

    if (from.slot) {
        const common_tree_bytes sources = ctx.sources ? ctx.sources->save(from.slot->id) : common_tree_bytes();

        live.main = common_state_of(ctx.target, from.slot->id, WHOLE);
        live.drft = ctx.draft ? common_state_of(ctx.draft, from.slot->id, WHOLE) :
                                common_state_data(sources.begin(), sources.end());
    }

    const server_prompt_data & data = from.slot ? live : from.cached->data;

    if (ctx.sources) {
        ctx.sources->load(id, common_tree_view(data.drft));
    }
    return load(ctx.target, id, data.main, WHOLE) && load(ctx.draft, id, data.drft, WHOLE);
}

bool server_prefixes::take(server_prefix_slot &              slot,
                           const common_prefix_names &       text,
                           const common_prefix_disk::match & found) {
    const int64_t t_start = ggml_time_us();
    const int32_t n_held  = std::min<int32_t>(slot.prompt.tokens.get_common_prefix(slot.task->tokens), found.n_tokens);

    const common_checkpoint_ptr restored = disk->restore(text, found, slot.id, n_held);
    if (!restored) {
        clear(slot);
        return false;
    }

    std::list<common_checkpoint_ptr> checkpoints;

    // a chain's draft starts empty, and so has nothing to go back to
    if (ctx.draft) {
        llama_memory_seq_rm(llama_get_memory(ctx.draft), slot.id, -1, -1);
    } else if (has_checkpoints && (is_recurrent || ctx.n_swa > 0)) {
        checkpoints = { restored };
        merge(checkpoints, slot.prompt.checkpoints, n_held);
    }
    if (ctx.sources) {
        ctx.sources->remove(slot.id, -1, -1);
        ctx.sources->load(slot.id, common_tree_view(restored->data_spec));
    }

    slot.prompt.tokens      = server_tokens(llama_tokens(text.tokens.begin(), text.tokens.begin() + found.n_tokens),
                                            slot.prompt.tokens.has_mtmd);
    slot.prompt.checkpoints = std::move(checkpoints);

    SLT_INF(slot, "restores %d tokens from disk in %.0f ms\n", found.n_tokens, (ggml_time_us() - t_start) / 1e3);
    return true;
}

void server_prefixes::settle(llama_seq_id                   id,
                             const server_task &            task,
                             server_prompt &                prompt,
                             const common_checkpoint_plan & plan) {
    std::vector<common_checkpoint_entry> held;
    for (const common_checkpoint_ptr & checkpoint : prompt.checkpoints) {
        held.push_back({ checkpoint->n_tokens, checkpoint->size(), checkpoint->n_uses });
    }

    const std::vector<int64_t> surplus = plan.surplus(held);

    prompt.checkpoints.remove_if(
        [&](auto & checkpoint) { return std::count(surplus.begin(), surplus.end(), checkpoint->n_tokens); });

    if (disk && !has_shifted && may_reuse(task, prompt)) {
        const common_prefix_names text = names_of(prompt.tokens, prompt.lora);

        disk->give_up(text, surplus);
        disk->keep(text, id, prompt.checkpoints);
    }
}

void server_prefixes::keep(llama_seq_id id, const server_task * task, const server_prompt & prompt) {
    if (!disk || has_shifted || !task || !may_reuse(*task, prompt) || prompt.tokens.empty() ||
        llama_memory_seq_pos_max(llama_get_memory(ctx.target), id) + 1 != prompt.tokens.pos_next()) {
        return;
    }

    const auto end = std::make_shared<common_prompt_checkpoint>();

    end->n_tokens = prompt.n_tokens();
    end->update_tgt(ctx.target, id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    end->data_spec = ctx.sources ? ctx.sources->save(id) : common_tree_bytes();

    auto checkpoints = prompt.checkpoints;

    checkpoints.push_back(end);
    disk->keep(names_of(prompt.tokens, prompt.lora), id, checkpoints);
}
