#pragma once

// Where the reading of a prompt pauses: for checkpoints, and for the slots that generate.

#include "server-slot-sched.h"
#include "states/checkpoints.h"
#include "states/spares.h"

// The next prompt of a chat is likely to leave this one at:
//
//   the end                                   a retry, or a reply that comes back in other words
//   the message after the last user message   the template drops the thinking from here on, once the user speaks again
//   the first user message                    a side request shares only the system prompt
//   the last user message                     it is edited
common_checkpoint_plan server_checkpoint_plan(const server_task &          task,
                                              const std::vector<int32_t> & partings,
                                              const common_params &        params);

// whether a checkpoint is due at the end of what the slot has read
bool server_wants_checkpoint(const common_checkpoint_plan & plan, const server_prompt & prompt);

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
