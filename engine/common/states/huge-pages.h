#pragma once

// Faulting in 150 MiB page by page takes longer than copying a state into it.

#include <cstddef>
#include <cstdint>

#ifdef __linux__
#    include <sys/mman.h>
#endif

// Call it before the first write. It is advice, which the system may ignore.
inline void common_prefer_huge_pages([[maybe_unused]] void * data, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t page = 2 << 20;

    const uintptr_t begin = ((uintptr_t) data + page - 1) / page * page;
    const uintptr_t end   = ((uintptr_t) data + size) / page * page;

    if (begin < end) {
        madvise((void *) begin, end - begin, MADV_HUGEPAGE);
    }
#endif
}

// Makes room for a state in a vector of bytes, and for a little more: a small field after it, or a slightly longer window.
template <typename bytes> void common_reserve_state(bytes & data, size_t size) {
    if (size > data.capacity()) {
        data.reserve(size + size / 16);
        common_prefer_huge_pages(data.data(), data.capacity());
    }
}
