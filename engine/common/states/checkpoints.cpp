#include "checkpoints.h"

#include <algorithm>
#include <cmath>

// the least distance between checkpoints inside a message
static constexpr int32_t N_STEP_MIN = 512;

// before the prompt's end: for a retry, and for an edit of its last lines
static constexpr int32_t N_RETRY = 4;
static constexpr int32_t N_EDIT  = N_RETRY + 512;

// Two prompts that part may share some more tokens by chance, and a third need not.
static constexpr int32_t N_BY_CHANCE = 12;

// a checkpoint has to save this share of the tokens that follow it
static constexpr double WORTH_MIN = 0.5;

common_checkpoint_plan::common_checkpoint_plan(const common_prompt_outline &    prompt,
                                               const common_checkpoint_limits & limits) :
    limits(limits) {
    // the opening of the reply may not come back as it is
    const int32_t n_opening = prompt.n_tokens - prompt.reply;
    const int32_t end       = prompt.reply >= 0 && n_opening > 0 && n_opening <= COMMON_CHECKPOINT_NEAR ?
                                  prompt.reply :
                                  prompt.n_tokens - N_RETRY;

    places.push_back({ end, 0 });

    const auto add = [&](int32_t at, int32_t n_near) {
        if (at > 0 && at < end && places.size() < limits.n_count) {
            places.push_back({ at, n_near });
        }
    };

    for (const int32_t turn : prompt.turns) {
        add(turn, COMMON_CHECKPOINT_NEAR);
    }
    for (const int32_t parting : prompt.partings) {
        if (std::none_of(places.begin(), places.end(), [&](const place & p) {
                return p.at <= parting && parting - p.at <= COMMON_CHECKPOINT_NEAR;
            })) {
            add(parting - N_BY_CHANCE, COMMON_CHECKPOINT_NEAR - N_BY_CHANCE);
        }
    }
    add(prompt.n_tokens - N_EDIT, COMMON_CHECKPOINT_NEAR);
}

bool common_checkpoint_plan::wants(int64_t n_last, int32_t n_tokens) const {
    const int64_t distance = n_tokens - n_last;

    if (std::any_of(places.begin(), places.end(),
                    [&](const place & p) { return p.at == n_tokens && distance > p.n_near; })) {
        return limits.n_count > 0;
    }
    return places.size() < limits.n_count && n_tokens < places[0].at && distance >= std::max(limits.n_step, N_STEP_MIN);
}

std::vector<int64_t> common_checkpoint_plan::surplus(std::vector<common_checkpoint_entry> held) const {
    // Those that serve a place rank above all others. The others rank by the tokens that they save, over those that follow.
    const auto worth = [&](size_t i) {
        const int64_t at = held[i].n_tokens;

        for (size_t p = 0; p < places.size(); ++p) {
            if (at <= places[p].at && places[p].at - at <= places[p].n_near && held[i + 1].n_tokens > places[p].at) {
                return 1e12 - p;
            }
        }

        // every turn uses the last one's end once
        const double n_saved =
            (at - (i > 0 ? held[i - 1].n_tokens : 0)) * std::pow(4.0, std::clamp(held[i].n_uses - 1, 0, 4));

        return n_saved / std::max<int64_t>(1, places[0].at - at);
    };

    size_t n_bytes = 0;
    for (const common_checkpoint_entry & entry : held) {
        n_bytes += entry.n_bytes;
    }

    std::vector<int64_t> dropped;

    while (held.size() > 1) {
        const bool is_over = held.size() > limits.n_count || n_bytes > limits.n_bytes;

        size_t least = SIZE_MAX;
        for (size_t i = 0; i + 1 < held.size(); ++i) {
            const bool is_step = held[i + 1].n_tokens - (i > 0 ? held[i - 1].n_tokens : 0) > limits.n_step;

            if ((is_over || (worth(i) < WORTH_MIN && !is_step)) && (least == SIZE_MAX || worth(i) < worth(least))) {
                least = i;
            }
        }
        if (least == SIZE_MAX) {
            break;
        }

        dropped.push_back(held[least].n_tokens);
        n_bytes -= held[least].n_bytes;
        held.erase(held.begin() + least);
    }
    return dropped;
}
