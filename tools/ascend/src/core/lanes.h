// The host's widest vector of floats.
#pragma once

#include <cstring>

namespace standin {

// `TILE_ROWS` rows by four vectors of sums fit in the registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_ROWS = 2;
#else
constexpr int LANES = 4, TILE_ROWS = 4;
#endif

using Lanes [[gnu::vector_size(LANES * sizeof(float))]] = float;

inline Lanes load_lanes(const float *from) {
    Lanes lanes;
    memcpy(&lanes, from, sizeof lanes);
    return lanes;
}

inline void store_lanes(Lanes lanes, float *to) { memcpy(to, &lanes, sizeof lanes); }

inline float sum_of(Lanes lanes) {
    using Four [[gnu::vector_size(4 * sizeof(float))]] = float;
    Four parts[LANES / 4], sum{};
    memcpy(parts, &lanes, sizeof lanes);
    for (Four part : parts) sum += part;
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

}  // namespace standin
