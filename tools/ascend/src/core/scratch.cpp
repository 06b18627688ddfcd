#include "core/scratch.h"

#include <bit>
#include <new>

#include "core/settings.h"

namespace standin {
namespace {

constexpr std::align_val_t CACHE_LINE{64};
constexpr size_t MOST_SPARE_BYTES = 128 * MIB;

// Their sizes are powers of two.
struct SpareBlocks {
    std::vector<void *> by_power[64];
    size_t bytes = 0;

    ~SpareBlocks() {
        for (auto &blocks : by_power) {
            for (void *block : blocks) operator delete(block, CACHE_LINE);
        }
    }
};

thread_local SpareBlocks spare_blocks;

}  // namespace

void *take_block(size_t bytes) {
    bytes = std::bit_ceil(bytes);
    auto &blocks = spare_blocks.by_power[std::countr_zero(bytes)];
    if (blocks.empty()) return operator new(bytes, CACHE_LINE);
    void *block = blocks.back();
    blocks.pop_back();
    spare_blocks.bytes -= bytes;
    return block;
}

void give_back_block(void *block, size_t bytes) {
    bytes = std::bit_ceil(bytes);
    if (spare_blocks.bytes + bytes > MOST_SPARE_BYTES) return operator delete(block, CACHE_LINE);
    spare_blocks.by_power[std::countr_zero(bytes)].push_back(block);
    spare_blocks.bytes += bytes;
}

}  // namespace standin
