#pragma once

// A recurrent state resumes only from a checkpoint. This says where they go and which to give up, for the server and Python.

#include <cstddef>
#include <cstdint>
#include <vector>

// A checkpoint costs a pass and a copy of 150 MiB on the 27B. Reading this many tokens again is cheaper.
constexpr int32_t COMMON_CHECKPOINT_NEAR = 48;

// What is known of a prompt. All positions count the tokens before them.
struct common_prompt_outline {
    int32_t n_tokens = 0;
    int32_t reply    = -1;  // where the last message starts, if that is the reply's

    std::vector<int32_t> turns;     // where the next prompt is likely to leave it, the likeliest first
    std::vector<int32_t> partings;  // where other prompts have left it
};

struct common_checkpoint_limits {
    int32_t n_step;  // between checkpoints, where nothing else asks for one
    size_t  n_count;
    size_t  n_bytes;  // the newest stays, whatever its size
};

struct common_checkpoint_entry {
    int64_t n_tokens;
    size_t  n_bytes;
    int32_t n_uses;
};

// No position depends on the batch size.
class common_checkpoint_plan {
  public:
    common_checkpoint_plan(const common_prompt_outline & prompt, const common_checkpoint_limits & limits);

    // whether a checkpoint is due after n_tokens, with the one before at n_last, or 0
    bool wants(int64_t n_last, int32_t n_tokens) const;

    // Of checkpoints in ascending order, the positions of those to give up: to stay within the limits, and because they would
    // save little of what a prompt that left there had to read.
    std::vector<int64_t> surplus(std::vector<common_checkpoint_entry> held) const;

  private:
    struct place {
        int32_t at;
        int32_t n_near;  // a checkpoint this far before it serves too
    };

    const common_checkpoint_limits limits;

    std::vector<place> places;  // the end first, then by their worth
};
