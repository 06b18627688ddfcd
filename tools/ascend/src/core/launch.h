// A kernel that has passed its operator's checks, and how it gets onto a stream.
#pragma once

#include <functional>

#include "core/tensor.h"

namespace standin {

// Where a kernel's results may lie.
enum class Results {
    Apart,    // They overlap no input.
    InPlace,  // One may be exactly an input.
    Updates,  // They are inputs, of which the kernel changes a part.
};

struct Kernel {
    Tensors inputs, outputs;
    uint64_t workspace = 0;
    Results results = Results::Apart;
    // Checks the values on the device that decide what is accessed. It runs in every mode.
    std::function<void()> check;
    std::function<void()> compute;
    // Why ATB's tiling would fail. `Setup` hides that, and `Execute` reports it.
    std::string tiling_failure;
};

// Queues the kernel of the current call. A misplaced tensor is refused with `status`.
void launch(Kernel kernel, const void *workspace, uint64_t workspace_size, const void *stream,
            int status);

// Replaces a result with numbers that are finite and wrong.
void spoil(const Tensor &result);

}  // namespace standin
