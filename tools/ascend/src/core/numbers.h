// Element types, and conversion between them and f32.
#pragma once

#include <cstdint>
#include <span>

namespace standin {

enum Type : int32_t {
    UNDEFINED = -1,
    F32 = 0,
    F16 = 1,
    I8 = 2,
    I32 = 3,
    U32 = 8,
    I64 = 9,
    U64 = 10,
    BF16 = 27,
};

// Zero for a type that the stand-in does not have.
int64_t size_of(Type type);
const char *name_of(Type type);

inline bool is_half(Type type) { return type == F16 || type == BF16; }
inline bool is_float(Type type) { return is_half(type) || type == F32; }

// From a float type or i8.
void widen(Type type, const void *from, int64_t count, float *to);

// The same for `rows` that lie end to end, into rows that lie `stride` apart.
void widen_rows(Type type, const void *from, int64_t rows, int64_t count, float *to,
                int64_t stride);

// To a float type or to i8, rounding to the nearest and ties to even. An i8 saturates, and on the
// NZ chips so does a float: they have no infinities.
void narrow(Type type, const float *from, int64_t count, void *to);

// Leaves each number as a type of 16 bits would hold it.
void round_to(Type type, std::span<float> values);

// The same for HF32, which has f32's range, and is taken here to be no more precise than f16.
void round_to_hf32(std::span<float> values);

// The largest or the least of some floats of that type, or NaN if any is.
float extreme(Type type, const void *numbers, int64_t count, bool largest);

inline int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
inline int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace standin
