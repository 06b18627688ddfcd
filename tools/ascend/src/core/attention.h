// Attention within one sequence. A row's result never depends on the other rows.
#pragma once

#include <functional>

#include "core/tensor.h"

namespace standin {

struct Heads {
    int64_t query, kv, size;
    float scale;
};

struct Sequence {
    // Rows of `query × size` and of `kv × size` numbers.
    const float *queries, *keys, *values;
    float *results;
    // For each query, how many keys it sees before any mask.
    std::vector<int64_t> lengths;
    // The rows of `keys` and `values`. Values that no query sees still meet a weight of zero.
    int64_t positions;
    // If it is given, it writes what is added to one query's scores.
    std::function<void(int64_t query, float *mask)> mask;
    // Unless it is zero, the softmax's weights meet the values as int8, with a scale for each run
    // of so many keys. Their sum is taken before that.
    int64_t int8_run = 0;
};

void attend(const Heads &heads, const Sequence &sequence);

}  // namespace standin
