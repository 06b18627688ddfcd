// Matrix products. A row's result never depends on the other rows.
#pragma once

#include <functional>

#include "core/tensor.h"

namespace standin {

// A weight with `n` outputs and `k` inputs.
struct Weight {
    Type type;
    Format format;
    Address address;
    int64_t n, k;
    bool stored_by_output;  // As [n, k], and otherwise as [k, n].
    bool is_packed = false;  // As i32 [n, k / 8], with the first of eight in the lowest four bits.

    Tensor stored() const {
        if (is_packed) return {type, format, {n, k / 8}, address};
        return {type, format, stored_by_output ? Dims{n, k} : Dims{k, n}, address};
    }

    // One of several weights that lie end to end.
    Weight expert(int64_t index) const {
        return {type, format, address + index * stored().bytes(), n, k, stored_by_output};
    }
};

// Changes the `k` widened numbers of one output before they are used.
using Dequantize = std::function<void(int64_t output, float *numbers)>;

// `x` is [m, k], and `y` is [m, n].
void multiply(const float *x, int64_t m, const Weight &weight, float *y,
              const Dequantize &dequantize = {});

// The same for an int8 weight. The sums and any bias are exact, and are then scaled for each output
// and, unless `row_scales` is null, for each row.
void multiply_int8(const int8_t *x, int64_t m, const Weight &weight, const int64_t *bias,
                   const float *scales, const float *row_scales, float *y);

// Adds the product of `a` [m, k] and `b` [k, n] to `y`.
void add_product(const float *a, const float *b, int64_t m, int64_t k, int64_t n, float *y);

void add_to_rows(Floats &y, const Floats &bias);

// Scales that are floats, or 64-bit integers whose low half is an f32.
Floats scales_in(const Tensor &scales);

// Scales each row so that its largest magnitude is 127, and gives the scales.
Floats quantize_rows(Floats x, int64_t width, int8_t *quantized);

}  // namespace standin
