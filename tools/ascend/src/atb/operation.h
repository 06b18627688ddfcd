// What all of ATB's operations share. Each one adds its parameters, its checks and its kernel.
#pragma once

#include <algorithm>
#include <span>

#include "atb/interface.h"
#include "core/launch.h"
#include "core/settings.h"
#include "core/status.h"

namespace atb {
using namespace standin;

// The name `Tensor` is taken here by the one in a caller's pack.
using Operand = standin::Tensor;

struct Definition {
    uint32_t inputs, outputs;
    // Checks the tensors and completes the kernel, which comes with its inputs and outputs. Those
    // that are read only on the host must be removed from it.
    std::function<void(const Tensors &in, const Tensors &out, Kernel &kernel)> plan;
};

// `name` is the operation's, and perhaps a dot and its form. `define` checks the parameters.
Status create(const std::string &name, std::span<const std::byte> parameters, Operation **operation,
              const std::function<Definition()> &define);

template <class Parameters>
Status create(const std::string &name, const Parameters &parameters, Operation **operation,
              Definition (*define)(Parameters)) {
    return create(name, std::as_bytes(std::span(&parameters, 1)), operation,
                  [&] { return define(parameters); });
}

// For reserved bytes, and for the fields of features that the stand-in lacks.
void require_zero(const auto &...fields) {
    auto is_zero = [](const auto &field) {
        auto bytes = std::as_bytes(std::span(&field, 1));
        return std::ranges::all_of(bytes, [](std::byte byte) { return byte == std::byte{}; });
    };
    REQUIRE((is_zero(fields) && ...), INVALID_PARAMETER,
            "a reserved byte is set, or the field of a feature that the stand-in lacks");
}

// Refuses a mix of types and formats that ATB's table lacks, and then bf16 where the chip lacks it.
void require_mix(bool is_in_table, const Kernel &kernel);

bool all_nd(const Tensors &tensors);
bool all_of_type(const Tensors &tensors, Type type);

void require_shape(const Operand &tensor, const char *role, const Dims &dims);

// The values of a tensor that must have a host pointer.
const std::vector<int32_t> &host_values(const Operand &tensor, const char *role);

// ATB lays its scratch buffers end to end, each at a multiple of 512 bytes.
uint64_t workspace_of(std::initializer_list<int64_t> buffers);

}  // namespace atb
