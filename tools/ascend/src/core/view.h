// A tensor whose elements lie at any strides.
#pragma once

#include "core/tensor.h"

namespace standin {

struct View {
    // Its type and its dimensions, and the address of its first element.
    Tensor tensor;
    Dims strides;

    // The elements from its first to its last, with the gaps.
    int64_t extent() const;
    bool is_contiguous() const;

    // The memory that a kernel touches for it, from a multiple of 32 bytes.
    Tensor span() const;

    // The same elements, repeated along dimensions of 1 and new leading ones.
    View broadcast_to(const Dims &dims) const;

    // The elements in order, and the reverse.
    Scratch<uint8_t> read() const;
    void write(const void *elements) const;

    Floats floats() const;
    void store(const Floats &values) const;
};

bool is_contiguous(const Dims &dims, const Dims &strides);

}  // namespace standin
