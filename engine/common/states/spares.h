#pragma once

// Most of a checkpoint's time would go to faulting in its pages, while the GPU waits. This has that done ahead, on other
// threads, for two checkpoints: a chat's turn ends with that many.

#include "common.h"

#include <deque>
#include <future>
#include <memory>

class common_checkpoint_spares {
  public:
    // An empty checkpoint, which after the first has room for as much as an earlier one.
    std::shared_ptr<common_prompt_checkpoint> take();

    // Call it once that is filled. It gives up the room that it did not need, which no cache's limit would count.
    void replace(common_prompt_checkpoint & filled);

  private:
    std::deque<std::future<std::shared_ptr<common_prompt_checkpoint>>> spares;
};
