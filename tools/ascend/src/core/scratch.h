// Vectors whose large blocks are used again. A caller may have told malloc to give such blocks back
// at once, and faulting them in at every launch would then take longer than the arithmetic.
#pragma once

#include <cstddef>
#include <vector>

namespace standin {

void *take_block(size_t bytes);
void give_back_block(void *block, size_t bytes);

template <class T>
struct Recycling {
    using value_type = T;
    static constexpr size_t FEW = 65536 / sizeof(T);

    Recycling() = default;
    template <class Other>
    Recycling(const Recycling<Other> &) {}
    bool operator==(const Recycling &) const = default;

    T *allocate(size_t count) {
        if (count < FEW) return std::allocator<T>().allocate(count);
        return static_cast<T *>(take_block(count * sizeof(T)));
    }

    void deallocate(T *block, size_t count) {
        if (count < FEW) return std::allocator<T>().deallocate(block, count);
        give_back_block(block, count * sizeof(T));
    }
};

template <class T>
using Scratch = std::vector<T, Recycling<T>>;

}  // namespace standin
