#include "core/numbers.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "core/lanes.h"
#include "core/settings.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace standin {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

int64_t size_of(Type type) {
    switch (type) {
        case I8: return 1;
        case F16:
        case BF16: return 2;
        case F32:
        case I32:
        case U32: return 4;
        case I64:
        case U64: return 8;
        default: return 0;
    }
}

const char *name_of(Type type) {
    switch (type) {
        case F32: return "f32";
        case F16: return "f16";
        case BF16: return "bf16";
        case I8: return "i8";
        case I32: return "i32";
        case U32: return "u32";
        case I64: return "i64";
        case U64: return "u64";
        default: return "an unknown type";
    }
}

// GCC does not vectorise conversions of f16 on x86 by itself.
static inline void widen_f16(const Half *from, int64_t count, float *to) {
    int64_t i = 0;
#ifdef __F16C__
    for (; i + 8 <= count; i += 8) {
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + i))));
    }
#endif
    for (; i < count; i++) to[i] = from[i];
}

static void narrow_f16(const float *from, int64_t count, Half *to) {
    int64_t i = 0;
#ifdef __F16C__
    for (; i + 8 <= count; i += 8) {
        __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128((__m128i *)(to + i), halves);
    }
#endif
    for (; i < count; i++) to[i] = Half(from[i]);
}

static uint16_t to_bf16(float value) {
    uint32_t bits = std::bit_cast<uint32_t>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void widen(Type type, const void *from, int64_t count, float *to) {
    if (type == F16) {
        widen_f16(static_cast<const Half *>(from), count, to);
    } else if (type == BF16) {
        auto *halves = static_cast<const uint16_t *>(from);
        for (int64_t i = 0; i < count; i++) to[i] = std::bit_cast<float>(uint32_t(halves[i]) << 16);
    } else if (type == I8) {
        std::copy_n(static_cast<const int8_t *>(from), count, to);
    } else {
        memcpy(to, from, count * sizeof(float));
    }
}

void widen_rows(Type type, const void *from, int64_t rows, int64_t count, float *to,
                int64_t stride) {
    // An NZ strip is so narrow that a loop of unknown length would take most of the time.
    if (type == F16 && count == 16) {
        auto *halves = static_cast<const Half *>(from);
        for (int64_t row = 0; row < rows; row++)
            widen_f16(halves + row * 16, 16, to + row * stride);
        return;
    }
    auto *bytes = static_cast<const uint8_t *>(from);
    for (int64_t row = 0; row < rows; row++) {
        widen(type, bytes + row * count * size_of(type), count, to + row * stride);
    }
}

// A card would also turn NaN into zero. It is kept, so that reading unwritten memory still shows.
static void saturate(Type type, void *numbers, int64_t count) {
    if (type == F16) {
        auto *bits = static_cast<uint16_t *>(numbers);
        for (int64_t i = 0; i < count; i++) bits[i] -= (bits[i] & 0x7fff) == 0x7c00;
    } else if (type == F32) {
        auto *values = static_cast<float *>(numbers);
        for (int64_t i = 0; i < count; i++) values[i] = std::clamp(values[i], -FLT_MAX, FLT_MAX);
    }
}

void narrow(Type type, const float *from, int64_t count, void *to) {
    if (type == F16) {
        narrow_f16(from, count, static_cast<Half *>(to));
    } else if (type == BF16) {
        std::transform(from, from + count, static_cast<uint16_t *>(to), to_bf16);
    } else if (type == I8) {
        std::transform(from, from + count, static_cast<int8_t *>(to), [](float value) {
            return int8_t(value != value ? 0 : std::rint(std::clamp(value, -128.f, 127.f)));
        });
    } else {
        memcpy(to, from, count * sizeof(float));
    }
    if (on_nz_chip()) saturate(type, to, count);
}

void round_to(Type type, std::span<float> values) {
    uint16_t halves[1024];
    for (size_t first = 0; first < values.size(); first += std::size(halves)) {
        int64_t count = std::min(std::size(halves), values.size() - first);
        narrow(type, &values[first], count, halves);
        widen(type, halves, count, &values[first]);
    }
}

void round_to_hf32(std::span<float> values) {
    for (float &value : values) {
        uint32_t rounded = (std::bit_cast<uint32_t>(value) + 0x1000) & ~0x1fff;
        value = value == value ? std::bit_cast<float>(rounded) : value;
    }
}

float extreme(Type type, const void *numbers, int64_t count, bool largest) {
    constexpr int64_t PIECE = 64 * LANES;
    float piece[PIECE], sign = largest ? 1 : -1;
    Lanes most = Lanes{} - INFINITY;
    auto any_nan = most != most;
    for (int64_t first = 0; first < count; first += PIECE) {
        int64_t taken = std::min(PIECE, count - first);
        widen(type, static_cast<const uint8_t *>(numbers) + first * size_of(type), taken, piece);
        std::fill(piece + taken, piece + PIECE, piece[0]);
        for (int64_t i = 0; i < PIECE; i += LANES) {
            Lanes next = load_lanes(piece + i) * sign;
            most = next > most ? next : most, any_nan |= next != next;
        }
    }
    float best = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) {
        if (any_nan[lane]) return NAN;
        best = std::max(best, most[lane]);
    }
    return best * sign;
}

}  // namespace standin
