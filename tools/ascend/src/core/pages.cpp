#include "core/pages.h"

#include <sys/mman.h>

#include <cstring>

#include "core/status.h"

namespace standin {

static void repeat(uint16_t pattern, uint64_t offset, uint64_t bytes, uint8_t *to) {
    if (offset % 2) pattern = __builtin_bswap16(pattern);
    for (uint64_t at = 0; at + 1 < bytes; at += 2) memcpy(to + at, &pattern, 2);
    if (bytes % 2) to[bytes - 1] = uint8_t(pattern);
}

Pages::Pages(uint64_t size)
    : size(size), patterns((size + PAGE - 1) / PAGE, POISON), uses(patterns.size()) {
    void *mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) {
        throw Refusal{RT_OUT_OF_MEMORY, format("the host cannot map %lu bytes", size), false};
    }
    madvise(mapped, size, MADV_NOHUGEPAGE);
    storage = static_cast<uint8_t *>(mapped);
}

Pages::~Pages() { munmap(storage, size); }

uint8_t *Pages::use(uint64_t offset, uint64_t bytes) {
    for_each_page(offset, bytes, [&](uint64_t at, uint64_t) {
        uint64_t page = at / PAGE, start = page * PAGE;
        if (patterns[page] != STORED) {
            repeat(patterns[page], start, std::min(PAGE, size - start), storage + start);
        }
        patterns[page] = STORED;
        uses[page]++;
    });
    return storage + offset;
}

void Pages::fill(uint64_t offset, uint64_t bytes, uint16_t pattern) {
    for_each_page(offset, bytes, [&](uint64_t at, uint64_t part) {
        if (part == PAGE || patterns[at / PAGE] == pattern) {
            patterns[at / PAGE] = pattern;
        } else {
            repeat(pattern, at, part, use(at, part));
        }
    });
}

void Pages::read(uint64_t offset, uint64_t bytes, uint8_t *to) const {
    for_each_page(offset, bytes, [&](uint64_t at, uint64_t part) {
        if (patterns[at / PAGE] == STORED) {
            memcpy(to + (at - offset), storage + at, part);
        } else {
            repeat(patterns[at / PAGE], at, part, to + (at - offset));
        }
    });
}

void Pages::forget(uint64_t page, uint32_t use_count) {
    if (uses[page] != use_count) return;
    madvise(storage + page * PAGE, PAGE, MADV_DONTNEED);
    if (patterns[page] == STORED) patterns[page] = 0;
}

}  // namespace standin
