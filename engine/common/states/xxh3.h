#pragma once

#define XXH_INLINE_ALL
#include "hash/xxhash/xxhash.h"

#include <string_view>

// the XXH3 of all that is added
class common_xxh3 {
  public:
    common_xxh3() { XXH3_64bits_reset(&state); }

    void add(const void * data, size_t size) { XXH3_64bits_update(&state, data, size); }

    void add(std::string_view bytes) { add(bytes.data(), bytes.size()); }

    uint64_t digest() const { return XXH3_64bits_digest(&state); }

  private:
    XXH3_state_t state;
};
