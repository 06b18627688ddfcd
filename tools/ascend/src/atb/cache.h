// One layer's keys, or its values, in blocks; and the table that says whose the blocks are.
#pragma once

#include <cstring>

#include "atb/operation.h"

namespace atb {

inline Format cache_format() { return on_nz_chip() ? NZ : ND; }

struct Cache {
    Operand tensor;
    int64_t blocks, block, channels;
    // A block is strips of so many channels, each with all its positions. ND has a single strip.
    int64_t strip;

    // The cache must be in this format, and hold `heads` of `size`.
    Cache(const Operand &tensor, int64_t heads, int64_t size, Format format = cache_format())
        : tensor(tensor),
          channels(heads * size),
          strip(format == NZ ? strip_width(tensor.type) : channels) {
        REQUIRE(tensor.rank() == 4, WRONG_RANK, "a cache has four dimensions");
        REQUIRE(tensor.format == format, WRONG_DIMENSION, "the cache is in the wrong format");
        blocks = tensor.dims[0], block = tensor.dims[format == NZ ? 2 : 1];
        REQUIRE(channels % strip == 0, WRONG_DIMENSION,
                "an NZ cache holds a multiple of %ld channels", strip);
        require_shape(tensor, "the cache",
                      format == NZ ? Dims{blocks, channels / strip, block, strip}
                                   : Dims{blocks, block, heads, size});
    }

    int64_t bytes_of(int64_t numbers) const { return numbers * size_of(tensor.type); }

    uint8_t *block_data(int64_t number) const {
        int64_t bytes = bytes_of(block * channels);
        return access(tensor.address + number * bytes, bytes);
    }

    void write(int64_t slot, const uint8_t *row) const {
        int64_t run = bytes_of(strip), end = bytes_of(channels);
        uint8_t *to = block_data(slot / block) + slot % block * run;
        for (int64_t i = 0; i < end; i += run) memcpy(to + i * block, row + i, run);
    }

    // Widens the first `positions` of a sequence into rows that lie `stride` apart.
    void read(const int64_t *table_row, int64_t positions, float *rows, int64_t stride) const {
        for (int64_t first = 0; first < positions; first += block) {
            const uint8_t *from = block_data(table_row[first / block]);
            for (int64_t i = 0; i < channels; i += strip) {
                widen_rows(tensor.type, from + bytes_of(i * block),
                           std::min(block, positions - first), strip, rows + first * stride + i,
                           stride);
            }
        }
    }
};

struct BlockTable {
    Operand table, lengths;

    // The 910B reads them on the host, and the other chips on the device.
    std::vector<int64_t> context_lengths() const {
        return on_nz_chip() ? lengths.integers()
                            : std::vector<int64_t>(lengths.host->begin(), lengths.host->end());
    }

    // Every sequence must have a key, and all its keys in the first `blocks` of the cache.
    void check(int64_t block, int64_t blocks) const {
        auto contexts = context_lengths(), numbers = table.integers();
        REQUIRE(!lengths.host || !lengths.address ||
                    std::ranges::equal(*lengths.host, lengths.integers()),
                RT_KERNEL_FAULT, "the lengths on the host and on the device differ");
        for (size_t i = 0; i < contexts.size(); i++) {
            int64_t length = contexts[i], room = table.width() * block;
            REQUIRE(length > 0 && length <= room, RT_KERNEL_FAULT,
                    "sequence %zu has %ld keys, and its table has room for %ld", i, length, room);
            for (int64_t number : std::span(&numbers[i * table.width()], ceil_div(length, block))) {
                REQUIRE(number >= 0 && number < blocks, RT_KERNEL_FAULT,
                        "sequence %zu reads block %ld of %ld", i, number, blocks);
            }
        }
    }

    // Calls `visit(table_row, lengths)` for each sequence. With `joins`, neighbours that have the
    // same table row come together: such decodes are a chunk in disguise, whose keys are read once.
    void for_each(bool joins, auto visit) const {
        auto contexts = context_lengths(), numbers = table.integers();
        int64_t width = table.width(), count = contexts.size();
        for (int64_t first = 0, end; first < count; first = end) {
            const int64_t *row = &numbers[first * width];
            end = first + 1;
            while (joins && end < count && std::equal(row, row + width, &numbers[end * width]))
                end++;
            visit(row, std::vector(contexts.begin() + first, contexts.begin() + end));
        }
    }
};

}  // namespace atb
