// The host memory behind one allocation.
#pragma once

#include <cstdint>
#include <vector>

namespace standin {

// Filled with this, memory is NaN in f16, bf16 and f32, and far out of range as an index.
constexpr uint16_t POISON = 0x7fff;

// A page that holds one repeated pattern costs the host nothing until it is used. That makes it
// cheap to clear a cache of 60 GB, and to overwrite a workspace at every launch.
class Pages {
  public:
    static constexpr uint64_t PAGE = 1 << 16;

    explicit Pages(uint64_t size);
    Pages(const Pages &) = delete;
    ~Pages();

    uint8_t *use(uint64_t offset, uint64_t bytes);
    void fill(uint64_t offset, uint64_t bytes, uint16_t pattern);
    void read(uint64_t offset, uint64_t bytes, uint8_t *to) const;

    // Gives a page back to the host, and leaves zeros, unless it was used again after `use_count`.
    void forget(uint64_t page, uint32_t use_count);
    uint32_t use_count(uint64_t page) const { return uses[page]; }

    const uint64_t size;

  private:
    static constexpr int32_t STORED = -1;

    uint8_t *storage;
    std::vector<int32_t> patterns;
    std::vector<uint32_t> uses;
};

// Calls `visit(offset, bytes)` for each part of a range that lies within one page.
void for_each_page(uint64_t offset, uint64_t bytes, auto visit) {
    for (uint64_t end = offset + bytes, next; offset < end; offset = next) {
        next = std::min(end, (offset / Pages::PAGE + 1) * Pages::PAGE);
        visit(offset, next - offset);
    }
}

}  // namespace standin
