#pragma once

// What the server knows of saved states and checkpoints, for one sequence (id 0), with a C ABI. Failures are as in dflash-c.h.
// A text that a call returns is valid until this thread's next call.

#include "dflash-c.h"

#ifdef __cplusplus
extern "C" {
#endif

// Names all that makes the context's states. It reads the files, so call it right after they are loaded. lora may be NULL.
LLAMA_DFLASH_API const char * llama_dflash_origin(const struct llama_context *        ctx,
                                                  const char *                        path,
                                                  const struct llama_model_params *   mparams,
                                                  const struct llama_context_params * cparams,
                                                  const char *                        lora,
                                                  float                               lora_scale);

// why a state of the first origin cannot go into a context of the second, as "saved with ..."; empty if it can
LLAMA_DFLASH_API const char * llama_dflash_origin_conflict(const char * saved, const char * here);

// For a loaded state that names no origin: reads its first tokens again, and compares. It is gone if that fails.
LLAMA_DFLASH_API bool llama_dflash_prove(struct llama_context * ctx, const llama_token * tokens, int32_t n_tokens);

LLAMA_DFLASH_API bool llama_dflash_checkpoint_is_finite(const struct llama_context * ctx,
                                                        const uint8_t *              data,
                                                        size_t                       size);

// A position that does not apply is -1.
struct llama_dflash_outline {
    int32_t n_tokens;
    int32_t reply;     // where the last message starts, if that is the reply's
    int32_t turns[3];  // where the next prompt is likely to leave this one, the likeliest first
    int32_t parting;   // where this one has left the last
    int32_t n_step;    // between checkpoints, where nothing else asks for one
    int32_t n_count;   // the most checkpoints
};

// The first position from `start` on where a checkpoint is due, with the one before at n_last; n_tokens for none.
LLAMA_DFLASH_API int32_t llama_dflash_next_checkpoint(const struct llama_dflash_outline * prompt,
                                                      int32_t                             n_last,
                                                      int32_t                             start);

// Of n checkpoints in ascending order, sets the positions of those to give up to 0.
LLAMA_DFLASH_API bool llama_dflash_sift_checkpoints(const struct llama_dflash_outline * prompt,
                                                    int32_t *                           positions,
                                                    const int32_t *                     uses,
                                                    int32_t                             n);

#ifdef __cplusplus
}
#endif
