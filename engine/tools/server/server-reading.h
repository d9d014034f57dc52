#pragma once

// Where the reading of a prompt pauses: for checkpoints, and for the slots that generate.

#include "server-slot-sched.h"
#include "states/spares.h"

// A recurrent state resumes only from a checkpoint. These go where the next prompt of a chat is likely to leave this one:
//
//   the first user message    a side request shares only the system prompt
//   the last user message     it is edited
//   the message after that    the template drops the thinking from here on, once the user speaks again
//   the end                   a retry, or a reply that comes back in other words
//
// and at intervals between them. No position depends on the batch size.
class server_checkpoint_plan {
  public:
    server_checkpoint_plan(const server_task & task, int32_t min_step);

    // whether a checkpoint is due after the first n_tokens
    bool wants(const server_prompt & prompt, int32_t n_tokens) const;

    // whether a checkpoint there stands for one of the places above
    bool needs(int64_t n_tokens) const;

  private:
    const common_chat_msg_spans & spans;
    const int32_t                 min_step;

    std::vector<int32_t> places;  // the end comes first
};

// Whether a task that shares n_shared tokens with a slot is another conversation, or an edit, rather than the next turn.
bool server_is_other_conversation(const server_task & task, size_t n_shared, size_t n_slot);

// Gives the slots that generate a third of the time while a long prompt is read.
class server_prompt_pacer {
  public:
    // once for each step of the server, after the last one's results have arrived
    bool may_read(bool is_generating);

    // this step reads a part of a prompt, and more is to come
    void has_read() { t_read_us = ggml_time_us(); }

  private:
    int64_t t_read_us   = 0;
    int64_t t_resume_us = 0;
};
