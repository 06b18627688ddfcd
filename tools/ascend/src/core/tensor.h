// A contiguous tensor on the device.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/memory.h"
#include "core/numbers.h"
#include "core/scratch.h"

namespace standin {

enum Format : int32_t { ND = 2, NZ = 29 };

using Dims = std::vector<int64_t>;
using Floats = Scratch<float>;

struct Tensor {
    Type type;
    Format format;
    Dims dims;
    Address address;
    // What ATB read through the host pointer during `Setup`.
    std::optional<std::vector<int32_t>> host;

    int rank() const { return dims.size(); }
    int64_t elements() const;
    int64_t width() const { return dims.back(); }
    int64_t rows() const { return elements() / width(); }

    // What it takes in memory. In NZ form that includes the padding of the last two dimensions.
    int64_t bytes() const;
    uint8_t *data() const { return access(address, bytes()); }

    Floats floats() const;
    std::vector<int64_t> integers() const;
    void store(const Floats &values) const;
    void store(const std::vector<int64_t> &values) const;

    // Such as "f16 NZ [576, 256]".
    std::string text() const;
};

using Tensors = std::vector<Tensor>;

// The number of columns in one strip of an NZ matrix.
inline int64_t strip_width(Type type) { return type == I8 ? 32 : 16; }

std::string text_of(const Tensors &tensors);

// Logs a call in the form of verdicts.jsonl, if a report is wanted.
void log_call(const std::string &operation, const std::vector<int32_t> &parameters,
              const Tensors &inputs, const Tensors &outputs, const std::string &verdict,
              uint64_t workspace);

}  // namespace standin
