// What both kinds of attention check and read alike.
#pragma once

#include "atb/operation.h"
#include "core/attention.h"

namespace atb {

// The head size is left for the tensors to give. No KV heads means as many as there are query
// heads.
inline Heads heads_of(int32_t query, int32_t kv, float scale) {
    REQUIRE(query > 0 && kv >= 0 && (kv == 0 || query % kv == 0), INVALID_PARAMETER,
            "%d KV heads do not divide %d heads", kv, query);
    return {query, kv ? kv : query, 0, scale};
}

// A mask that is [height, width], or in NZ form [1, width / 16, height, 16].
struct Mask {
    Operand tensor;
    int64_t height, width;

    explicit Mask(const Operand &tensor) : tensor(tensor) {
        const Dims &dims = tensor.dims;
        bool is_nz = tensor.format == NZ;
        REQUIRE(is_nz ? dims.size() == 4 && dims[0] == 1 && dims[2] % 16 == 0 && dims[3] == 16
                      : dims.size() == 2,
                KERNEL_CHECK_FAILED, "the stand-in takes a mask that is one whole matrix");
        height = dims[is_nz ? 2 : 0], width = is_nz ? dims[1] * 16 : dims[1];
    }

    // Reads the first `count` numbers of a row from the tensor's `data`.
    void read(const uint8_t *data, int64_t row, int64_t count, float *to) const {
        int64_t strip = tensor.format == NZ ? 16 : width;
        for (int64_t first = 0; first < count; first += strip) {
            widen(tensor.type, data + (first * height + row * strip) * sizeof(uint16_t),
                  std::min(strip, count - first), to + first);
        }
    }
};

}  // namespace atb
