#include "core/memory.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "core/device.h"
#include "core/report.h"
#include "core/scratch.h"
#include "core/settings.h"

namespace standin {
namespace {

// No process has addresses this high, so the host faults on touching one.
constexpr Address FIRST_ADDRESS = 1ul << 52;
constexpr uint64_t ADDRESSES_OF_A_DEVICE = 1ul << 48;

constexpr uint64_t LARGE_COPY = MIB;
constexpr size_t KEPT_PAGES = 256 * MIB / Pages::PAGE;

struct KeptPage {
    std::weak_ptr<Pages> pages;
    uint64_t page;
    uint32_t use_count;
};

struct Memory {
    std::mutex lock;
    std::map<Address, std::shared_ptr<Pages>> allocations;
    uint64_t next_offset = 0;
    std::atomic<uint64_t> used = 0;
    std::deque<KeptPage> kept;  // Where only shapes matter: what large copies wrote, oldest first.
};

Memory *const memories = new Memory[MAX_DEVICES];
std::atomic<bool> is_past_computing;

// A checked range, which holds its device's lock.
struct Range {
    Memory &memory = memories[current_device()];
    std::lock_guard<std::mutex> held{memory.lock};
    std::shared_ptr<Pages> pages;
    uint64_t offset;

    Range(Address address, uint64_t bytes) {
        auto after = memory.allocations.upper_bound(address);
        if (after != memory.allocations.begin()) {
            pages = std::prev(after)->second;
            offset = address - std::prev(after)->first;
        }
        REQUIRE(pages && offset < pages->size, RT_INVALID_PARAMETER,
                "%#lx is in no live allocation of device %d", address, current_device());
        REQUIRE(bytes <= pages->size - offset, RT_INVALID_PARAMETER,
                "%lu bytes at offset %lu pass the end of an allocation of %lu", bytes, offset,
                pages->size);
    }
};

uint64_t cost_of(uint64_t bytes) { return (bytes + 31) / 32 * 32 + 32; }

void count_memory() {
    uint64_t fullest = 0;
    for (int device = 0; device < MAX_DEVICES; device++) {
        fullest = std::max<uint64_t>(fullest, memories[device].used);
    }
    if (uint64_t limit = settings().shapes_only_from; limit && fullest >= limit) {
        is_past_computing = true;
    }
    set_count("memory", fullest);
    raise_count("peak_memory", fullest);
    publish_counts();
}

// A large copy may be a weight, or a step's inputs with its block tables, which must be checked.
// Nothing tells them apart, so each is kept for a while.
void store_for_a_while(Range &to, const uint8_t *from, uint64_t bytes) {
    auto &kept = to.memory.kept;
    for_each_page(to.offset, bytes, [&](uint64_t at, uint64_t part) {
        const uint8_t *source = from + (at - to.offset);
        if (source[0] == 0 && memcmp(source, source + 1, part - 1) == 0) {
            return to.pages->fill(at, part, 0);
        }
        memcpy(to.pages->use(at, part), source, part);
        uint64_t page = at / Pages::PAGE;
        if (part == Pages::PAGE) kept.push_back({to.pages, page, to.pages->use_count(page)});
        if (kept.size() > KEPT_PAGES) {
            KeptPage &oldest = kept.front();
            if (auto pages = oldest.pages.lock()) pages->forget(oldest.page, oldest.use_count);
            kept.pop_front();
        }
    });
}

}  // namespace

bool is_device_address(Address address) { return address >= FIRST_ADDRESS; }

Address allocate(uint64_t bytes) {
    Memory &memory = memories[current_device()];
    std::lock_guard held(memory.lock);
    uint64_t free = free_bytes();
    if (bytes > free || cost_of(bytes) > free) {
        throw Refusal{RT_OUT_OF_MEMORY,
                      format("%lu bytes were asked for, and %lu are free", bytes, free), false};
    }
    auto pages = std::make_shared<Pages>(bytes);
    // The runtime promises an alignment of 64 bytes, so an address has no more than that.
    Address address =
        FIRST_ADDRESS + current_device() * ADDRESSES_OF_A_DEVICE + memory.next_offset + 64;
    memory.allocations[address] = pages;
    memory.next_offset += (bytes / Pages::PAGE + 2) * Pages::PAGE;
    memory.used += cost_of(bytes);
    count_memory();
    return address;
}

void release(Address address) {
    REQUIRE(is_device_address(address) && address < 2 * FIRST_ADDRESS, RT_INVALID_PARAMETER,
            "%#lx is not a device address", address);
    Memory &memory = memories[(address - FIRST_ADDRESS) / ADDRESSES_OF_A_DEVICE];
    std::lock_guard held(memory.lock);
    auto allocation = memory.allocations.extract(address);
    REQUIRE(allocation, RT_INVALID_PARAMETER, "no live allocation starts at %#lx", address);
    memory.used -= cost_of(allocation.mapped()->size);
    count_memory();
}

uint64_t free_bytes() { return settings().capacity - memories[current_device()].used; }

bool only_shapes_matter() { return is_past_computing; }

void check_range(Address address, uint64_t bytes) { Range(address, bytes); }

uint8_t *access(Address address, uint64_t bytes) {
    Range range(address, bytes);
    return range.pages->use(range.offset, bytes);
}

void fill(Address address, uint64_t bytes, uint16_t pattern) {
    Range range(address, bytes);
    range.pages->fill(range.offset, bytes, pattern);
}

void copy_to_device(Address to, const void *from, uint64_t bytes) {
    Range range(to, bytes);
    if (only_shapes_matter() && bytes >= LARGE_COPY) {
        store_for_a_while(range, static_cast<const uint8_t *>(from), bytes);
    } else {
        memcpy(range.pages->use(range.offset, bytes), from, bytes);
    }
}

void copy_to_host(void *to, Address from, uint64_t bytes) {
    Range range(from, bytes);
    range.pages->read(range.offset, bytes, static_cast<uint8_t *>(to));
}

void copy_within_device(Address to, Address from, uint64_t bytes) {
    Scratch<uint8_t> piece;
    for (uint64_t done = 0; done < bytes; done += piece.size()) {
        piece.resize(std::min(bytes - done, 4 * LARGE_COPY));
        copy_to_host(piece.data(), from + done, piece.size());
        copy_to_device(to + done, piece.data(), piece.size());
    }
}

}  // namespace standin
