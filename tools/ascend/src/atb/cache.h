// One layer's keys, or its values, in blocks.
#pragma once

#include "atb/operation.h"

namespace atb {

struct Cache {
    Operand tensor;
    int64_t blocks, block, channels;
    // A block is strips of so many channels, each with all its positions. ND has a single strip.
    int64_t strip;

    // The cache must be in the chip's form, and hold `heads` of `size`.
    Cache(const Operand &tensor, int64_t heads, int64_t size)
        : tensor(tensor), channels(heads * size), strip(on_nz_chip() ? 16 : channels) {
        REQUIRE(tensor.rank() == 4, WRONG_RANK, "a cache has four dimensions");
        REQUIRE(tensor.format == (on_nz_chip() ? NZ : ND), WRONG_DIMENSION,
                "the cache is not in this chip's format");
        blocks = tensor.dims[0], block = tensor.dims[on_nz_chip() ? 2 : 1];
        REQUIRE(!on_nz_chip() || channels % 16 == 0, WRONG_DIMENSION,
                "an NZ cache holds a multiple of 16 channels");
        require_shape(tensor, "the cache",
                      on_nz_chip() ? Dims{blocks, channels / 16, block, 16}
                                   : Dims{blocks, block, heads, size});
    }

    uint16_t *block_data(int64_t number) const {
        int64_t bytes = block * channels * sizeof(uint16_t);
        return reinterpret_cast<uint16_t *>(access(tensor.address + number * bytes, bytes));
    }

    void write(int64_t slot, const uint16_t *row) const {
        uint16_t *to = block_data(slot / block) + slot % block * strip;
        for (int64_t i = 0; i < channels; i += strip) std::copy_n(row + i, strip, to + i * block);
    }

    // The first `positions` of a sequence, as rows of `channels`.
    Floats read(const int64_t *table_row, int64_t positions) const {
        Floats rows(positions * channels);
        for (int64_t first = 0; first < positions; first += block) {
            const uint16_t *from = block_data(table_row[first / block]);
            for (int64_t i = 0; i < channels; i += strip) {
                widen_rows(tensor.type, from + i * block, std::min(block, positions - first), strip,
                           &rows[first * channels + i], channels);
            }
        }
        return rows;
    }
};

}  // namespace atb
