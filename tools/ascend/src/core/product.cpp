#include "core/product.h"

#include <bit>
#include <cmath>

#include "core/lanes.h"

namespace standin {
namespace {

// So many outputs of a weight are widened at a time, and used for every row while in the cache.
constexpr int64_t PANEL = 16;

// Floats that start on a cache line, so that no vector straddles two.
struct AlignedFloats {
    Scratch<Lanes> lanes;
    explicit AlignedFloats(int64_t count) : lanes(ceil_div(count, LANES)) {}
    float *data() { return reinterpret_cast<float *>(lanes.data()); }
};

// Widens outputs from `first` into rows of `stride`. An NZ weight's padding comes along, as on a
// card, where it meets zeros and does no harm unless it is NaN.
template <class T>
void read_panel(const Weight &weight, const uint8_t *data, int64_t first, int64_t stride, T *panel,
                auto convert) {
    int64_t size = size_of(weight.type), outputs = std::min(PANEL, weight.n - first);
    int64_t height = weight.stored_by_output ? weight.n : weight.k;
    int64_t width = weight.stored_by_output ? weight.k : weight.n;
    // An ND matrix is a single strip.
    int64_t strip = weight.format == NZ ? strip_width(weight.type) : width;
    auto at = [&](int64_t strip_index, int64_t row) {
        return data + (strip_index * round_up(height, 16) + row) * strip * size;
    };
    if (weight.stored_by_output) {
        for (int64_t index = 0; index * strip < width; index++) {
            // The processor does not follow so many strips by itself.
            for (int64_t byte = 0; weight.format == NZ && byte < PANEL * 32; byte += 64) {
                __builtin_prefetch(at(index, first + PANEL) + byte, 0, 2);
            }
            convert(at(index, first), outputs, strip, panel + index * strip);
        }
        return;
    }
    for (int64_t input = 0; input < weight.k; input++) {
        T column[PANEL];
        convert(at(first / strip, input) + first % strip * size, 1, outputs, column);
        for (int64_t row = 0; row < outputs; row++) panel[row * stride + input] = column[row];
    }
}

// The same for signed numbers of four bits.
void unpack_panel(const uint8_t *data, int64_t outputs, int64_t k, int64_t stride, float *panel) {
    for (int64_t output = 0; output < outputs; output++, data += k / 2, panel += stride) {
        for (int64_t i = 0; i < k / 2; i++) {
            panel[2 * i] = int8_t(data[i] << 4) >> 4;
            panel[2 * i + 1] = int8_t(data[i]) >> 4;
        }
    }
}

template <int ROWS>
void multiply_tile(const float *x, const float *panel, int64_t stride, float (*y)[PANEL]) {
    for (int first = 0; first < PANEL; first += 4) {
        Lanes sums[ROWS][4] = {};
        for (int64_t i = 0; i < stride; i += LANES) {
            for (int output = 0; output < 4; output++) {
                Lanes weights = load_lanes(panel + (first + output) * stride + i);
                for (int row = 0; row < ROWS; row++) {
                    sums[row][output] += load_lanes(x + row * stride + i) * weights;
                }
            }
        }
#pragma GCC unroll 16
        for (int i = 0; i < ROWS * 4; i++) y[i / 4][first + i % 4] = sum_of(sums[i / 4][i % 4]);
    }
}

// Four vectors of columns of `y` stay in registers while the whole of `k` is added to them.
template <int ROWS>
void add_tile(const float *a, const float *b, int64_t k, int64_t n, float *y) {
    Lanes sums[ROWS][4];
    for (int i = 0; i < ROWS * 4; i++)
        sums[i / 4][i % 4] = load_lanes(y + i / 4 * n + i % 4 * LANES);
    for (int64_t i = 0; i < k; i++) {
        for (int part = 0; part < 4; part++) {
            Lanes lanes = load_lanes(b + i * n + part * LANES);
            for (int row = 0; row < ROWS; row++) sums[row][part] += a[row * k + i] * lanes;
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < ROWS * 4; i++)
        store_lanes(sums[i / 4][i % 4], y + i / 4 * n + i % 4 * LANES);
}

}  // namespace

void multiply(const float *x, int64_t m, const Weight &weight, float *y,
              const Dequantize &dequantize) {
    int64_t n = weight.n, k = weight.k, stride = round_up(k, 32);
    AlignedFloats rows(round_up(m, TILE_ROWS) * stride), panel(PANEL * stride);
    for (int64_t row = 0; row < m; row++) std::copy_n(x + row * k, k, rows.data() + row * stride);
    const uint8_t *data = weight.stored().data();
    auto convert = [&](const uint8_t *from, int64_t outputs, int64_t count, float *to) {
        widen_rows(weight.type, from, outputs, count, to, stride);
    };
    for (int64_t first = 0; first < n; first += PANEL) {
        int64_t outputs = std::min(PANEL, n - first);
        if (weight.is_packed) {
            unpack_panel(data + first * k / 2, outputs, k, stride, panel.data());
        } else {
            read_panel(weight, data, first, stride, panel.data(), convert);
        }
        for (int64_t i = 0; dequantize && i < outputs; i++) {
            dequantize(first + i, panel.data() + i * stride);
        }
        for (int64_t row = 0; row < m; row += TILE_ROWS) {
            float tile[TILE_ROWS][PANEL];
            auto kernel = row + 1 == m ? multiply_tile<1> : multiply_tile<TILE_ROWS>;
            kernel(rows.data() + row * stride, panel.data(), stride, tile);
            for (int64_t i = 0; i < std::min<int64_t>(TILE_ROWS, m - row); i++) {
                std::copy_n(tile[i], outputs, y + (row + i) * n + first);
            }
        }
    }
}

void multiply_int8(const int8_t *x, int64_t m, const Weight &weight, const int64_t *bias,
                   const float *scales, const float *row_scales, float *y) {
    int64_t n = weight.n, k = weight.k, stride = round_up(k, 32);
    Scratch<int16_t> rows(m * stride), panel(PANEL * stride);
    for (int64_t row = 0; row < m; row++) std::copy_n(x + row * k, k, &rows[row * stride]);
    const uint8_t *data = weight.stored().data();
    auto convert = [&](const uint8_t *from, int64_t outputs, int64_t count, int16_t *to) {
        for (int64_t i = 0; i < outputs; i++) {
            std::copy_n(reinterpret_cast<const int8_t *>(from) + i * count, count, to + i * stride);
        }
    };
    for (int64_t first = 0; first < n; first += PANEL) {
        read_panel(weight, data, first, stride, panel.data(), convert);
        for (int64_t row = 0; row < m; row++) {
            int32_t sums[PANEL];
            for (int64_t four = 0; four < PANEL; four += 4) {
                const int16_t *inputs = &rows[row * stride], *weights = &panel[four * stride];
                int32_t a = 0, b = 0, c = 0, d = 0;
                for (int64_t i = 0; i < stride; i++) {
                    a += inputs[i] * weights[i];
                    b += inputs[i] * weights[stride + i];
                    c += inputs[i] * weights[2 * stride + i];
                    d += inputs[i] * weights[3 * stride + i];
                }
                sums[four] = a, sums[four + 1] = b, sums[four + 2] = c, sums[four + 3] = d;
            }
            for (int64_t output = first; output < std::min(n, first + PANEL); output++) {
                float sum = int32_t(sums[output - first] + (bias ? bias[output] : 0));
                y[row * n + output] = sum * scales[output] * (row_scales ? row_scales[row] : 1);
            }
        }
    }
}

void add_product(const float *a, const float *b, int64_t m, int64_t k, int64_t n,
                 float *__restrict y) {
    int64_t tiled = n - n % (4 * LANES);
    for (int64_t first = 0; first < tiled; first += 4 * LANES) {
        int64_t row = 0;
        for (; row + TILE_ROWS <= m; row += TILE_ROWS)
            add_tile<TILE_ROWS>(a + row * k, b + first, k, n, y + row * n + first);
        for (; row < m; row++) add_tile<1>(a + row * k, b + first, k, n, y + row * n + first);
    }
    for (int64_t row = 0; tiled < n && row < m; row++) {
        for (int64_t i = 0; i < k; i++) {
            for (int64_t j = tiled; j < n; j++) y[row * n + j] += a[row * k + i] * b[i * n + j];
        }
    }
}

void add_to_rows(Floats &y, const Floats &bias) {
    for (size_t start = 0; start < y.size(); start += bias.size()) {
        for (size_t i = 0; i < bias.size(); i++) y[start + i] += bias[i];
    }
}

Floats scales_in(const Tensor &scales) {
    if (is_float(scales.type)) return scales.floats();
    Floats values;
    for (int64_t bits : scales.integers()) values.push_back(std::bit_cast<float>(uint32_t(bits)));
    return values;
}

Floats quantize_rows(Floats x, int64_t width, int8_t *quantized) {
    Floats scales;
    for (float *row = x.data(); row < x.data() + x.size(); row += width) {
        float largest = 0;
        for (int64_t i = 0; i < width; i++) {
            if (std::abs(row[i]) > largest || std::isnan(row[i])) largest = std::abs(row[i]);
        }
        float scale = scales.emplace_back(largest / 127);
        for (int64_t i = 0; i < width; i++) row[i] /= scale;
    }
    narrow(I8, x.data(), x.size(), quantized);
    return scales;
}

}  // namespace standin
