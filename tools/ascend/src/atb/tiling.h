// How the 910B's kernels deal their work to its cores. A workspace follows the cores at work.
#pragma once

#include "core/attention.h"
#include "core/product.h"

namespace atb {
using namespace standin;

constexpr int64_t MATRIX_CORES = 20;

// The most numbers in a tile of an attention kernel.
constexpr int64_t TILE = 128 * 128;

struct Decodes {
    int64_t count, heads, longest, block;
    int64_t most_heads_of_a_core;
    bool may_split_keys;
};

int64_t cores_of_decodes(const Decodes &decodes);
int64_t cores_of_segments(const Heads &heads, const std::vector<int32_t> &lengths);

// For an int8 product that passes its sums to the vector cores, through a tile for each core.
int64_t bytes_of_sum_tiles(int64_t m, const Weight &weight);

}  // namespace atb
