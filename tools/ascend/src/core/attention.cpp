#include "core/attention.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <span>

#include "core/lanes.h"

namespace standin {
namespace {

constexpr int64_t COLUMNS = 4 * LANES;

// `c` [TILE_ROWS, width] = `a` [TILE_ROWS, depth] × `b` [depth, width]. Each sum runs in the order
// of depth, so further terms of zero change nothing.
void accumulate(const float *a, int64_t a_stride, const float *b, int64_t depth, int64_t width,
                float *c) {
    for (int64_t first = 0; first < width; first += COLUMNS) {
        // `b` is stored in strips of `COLUMNS`.
        const float *strip = b + first * depth;
        Lanes sums[TILE_ROWS][4] = {};
        for (int64_t i = 0; i < depth; i++) {
            for (int part = 0; part < 4; part++) {
                Lanes lanes = load_lanes(strip + i * COLUMNS + part * LANES);
                for (int row = 0; row < TILE_ROWS; row++) {
                    sums[row][part] += a[row * a_stride + i] * lanes;
                }
            }
        }
#pragma GCC unroll 16
        for (int i = 0; i < TILE_ROWS * 4; i++) {
            store_lanes(sums[i / 4][i % 4], c + i / 4 * width + first + i % 4 * LANES);
        }
    }
}

// e to a power that is at most zero, within 3e-7, in a form that vectorises.
inline float exponential(float power) {
    float whole = std::rint(std::max(power, -87.f) * float(M_LOG2E));
    float rest = power - whole * 0.693359375f + whole * 2.12194440e-4f, series = 1;
    for (float term : {6.f, 5.f, 4.f, 3.f, 2.f, 1.f}) series = 1 + series * rest * (1 / term);
    float scale = std::bit_cast<float>(uint32_t(int32_t(whole) + 127) << 23);
    return power < -87.f ? 0 : series * scale;
}

// Turns scores into weights that are not yet divided by their sum, and gives the sum.
float exponentiate(float *scores, int64_t width) {
    Lanes most = load_lanes(scores), sum{};
    for (int64_t i = 0; i < width; i += LANES) {
        Lanes next = load_lanes(scores + i);
        most = next > most ? next : most;
    }
    float largest = most[0];
    for (int lane = 1; lane < LANES; lane++) largest = std::max(largest, most[lane]);
    for (int64_t i = 0; i < width; i++) scores[i] = exponential(scores[i] - largest);
    for (int64_t i = 0; i < width; i += LANES) sum += load_lanes(scores + i);
    return sum_of(sum);
}

void round_to_int8(float *weights, int64_t count, int64_t run) {
    for (int64_t first = 0; first < count; first += run) {
        std::span part(weights + first, std::min(run, count - first));
        float step = std::ranges::max(part) / 127;
        if (step < FLT_MIN) continue;
        for (float &weight : part) weight = std::rint(weight / step) * step;
    }
}

}  // namespace

void attend(const Heads &heads, const Sequence &sequence) {
    int64_t size = heads.size, positions = sequence.positions, group = heads.query / heads.kv;
    int64_t width = round_up(positions, COLUMNS), padded_size = round_up(size, COLUMNS);
    int64_t count = sequence.lengths.size() * group;
    Floats keys(size * width), values(positions * padded_size), mask(width);
    Floats queries(TILE_ROWS * size), scores(TILE_ROWS * width), mixed(TILE_ROWS * padded_size);

    for (int64_t head = 0; head < heads.kv; head++) {
        for (int64_t position = 0; position < positions; position++) {
            int64_t from = (position * heads.kv + head) * size;
            float *column = &keys[position / COLUMNS * COLUMNS * size + position % COLUMNS];
            for (int64_t i = 0; i < size; i++) column[i * COLUMNS] = sequence.keys[from + i];
            for (int64_t i = 0; i < size; i += COLUMNS) {
                std::copy_n(sequence.values + from + i, std::min(COLUMNS, size - i),
                            &values[i * positions + position * COLUMNS]);
            }
        }
        // The queries that share this head are numbered row by row.
        auto place = [&](int64_t query) {
            return (query / group * heads.query + head * group + query % group) * size;
        };
        for (int64_t first = 0; first < count; first += TILE_ROWS) {
            int64_t taken = std::min<int64_t>(TILE_ROWS, count - first);
            for (int64_t i = 0; i < taken; i++) {
                std::copy_n(sequence.queries + place(first + i), size, &queries[i * size]);
            }
            accumulate(queries.data(), size, keys.data(), size, width, scores.data());
            float sums[TILE_ROWS];
            for (int64_t i = 0; i < taken; i++) {
                int64_t row = (first + i) / group, length = sequence.lengths[row];
                float *seen = &scores[i * width];
                if (sequence.mask && (first + i) % group == 0) sequence.mask(row, mask.data());
                for (int64_t j = 0; j < length; j++) seen[j] = seen[j] * heads.scale + mask[j];
                std::fill(seen + length, seen + width, -INFINITY);
                sums[i] = exponentiate(seen, width);
                if (sequence.int8_run) round_to_int8(seen, length, sequence.int8_run);
            }
            accumulate(scores.data(), width, values.data(), positions, padded_size, mixed.data());
            for (int64_t i = 0; i < taken; i++) {
                float *result = sequence.results + place(first + i);
                for (int64_t j = 0; j < size; j++) result[j] = mixed[i * padded_size + j] / sums[i];
            }
        }
    }
}

}  // namespace standin
