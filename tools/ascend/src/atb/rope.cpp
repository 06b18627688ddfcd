// Rope, for queries and keys at once.
#include <numeric>

#include "atb/operation.h"

namespace atb {

namespace infer {
struct RopeParam {
    int32_t rotary_coefficient, angle_format;
    uint8_t reserved[8];
};
static_assert(sizeof(RopeParam) == 16);
}  // namespace infer

namespace {

// A head is cut into `parts`, and each even part turns with the one after it.
void rotate(const Operand &x, const Floats &cos, const Floats &sin, int64_t size, int64_t parts,
            const Operand &y) {
    Floats values = x.floats();
    int64_t part = size / parts;
    for (int64_t head = 0, end = values.size(), width = x.width(); head < end; head += size) {
        const float *c = &cos[head / width * size], *s = &sin[head / width * size];
        float *numbers = &values[head];
        for (int64_t pair = 0; pair < size; pair += 2 * part) {
            for (int64_t i = pair, j = pair + part; i < pair + part; i++, j++) {
                float first = numbers[i], second = numbers[j];
                numbers[i] = first * c[i] - second * s[i];
                numbers[j] = second * c[j] + first * s[j];
            }
        }
    }
    y.store(values);
}

// It follows the number of cores at work, so more rows do not always need more.
uint64_t rope_workspace(const Operand &q, const Operand &cos, int64_t parts) {
    int64_t cores = on(Chip::Ascend910B) ? 40 : on(Chip::Ascend310P) ? 8 : 32;
    int64_t rows = q.rows(), size = cos.width(), joined = 1;
    // Many narrow rows are treated as fewer wide ones.
    if (cos.type == F16 && rows >= 64 && size / parts % 16 == 0) {
        joined = std::max<int64_t>(1, 4096 / q.width());
        while (rows % joined != 0) joined--;
        if (rows / joined < cores) joined = 1;
    }
    int64_t busy = ceil_div(rows / joined, ceil_div(rows / joined, cores));
    int64_t of_a_core = 12 * (q.width() / size) * round_up(size * joined, 16);
    return workspace_of({16 * MIB + busy * of_a_core + 4 * rows * size + 32 * busy});
}

Definition define_rope(infer::RopeParam p) {
    require_zero(p.angle_format, p.reserved);
    auto plan = [p](const Tensors &in, const Tensors &out, Kernel &kernel) {
        const Operand &q = in[0], &k = in[1], &cos = in[2], &sin = in[3], &lengths = in[4];
        bool angles_fit =
            sin.type == cos.type && (cos.type == q.type || (cos.type == F32 && q.type == F16));
        require_mix(is_half(q.type) && k.type == q.type && all_of_type(out, q.type) && angles_fit &&
                        (lengths.type == I32 || lengths.type == U32) && all_nd(in) && all_nd(out),
                    kernel);
        REQUIRE(q.rank() == 2 && k.rank() == 2 && cos.rank() == 2 && lengths.rank() == 1,
                WRONG_DIMENSION, "the stand-in takes matrices, and a vector of lengths");
        int64_t rows = q.rows(), size = cos.width(), parts = p.rotary_coefficient;
        REQUIRE(
            k.rows() == rows && sin.dims == cos.dims && q.width() % k.width() == 0, WRONG_SIZE,
            "q and k need equal rows, k's width must divide q's, and cos must be shaped as sin");
        REQUIRE(size >= 16 && size <= 4096 && k.width() % size == 0, WRONG_DIMENSION,
                "a head has 16 to 4,096 numbers, and a row is whole heads");
        REQUIRE((parts == 2 || parts == 4 || parts == size) && size % parts == 0 && size % 2 == 0,
                INVALID_PARAMETER, "rotaryCoeff must be 2, 4 or the head's size, and divide it");
        REQUIRE(k.width() % 16 == 0, KERNEL_CHECK_FAILED, "a row must be a multiple of 16");
        REQUIRE(cos.rows() >= rows, WRONG_DIMENSION, "there are fewer angles than rows");
        require_shape(out[0], "the rotated q", q.dims);
        require_shape(out[1], "the rotated k", k.dims);
        kernel.workspace = rope_workspace(q, cos, parts);
        kernel.results = Results::InPlace;
        kernel.check = [=] {
            auto each = lengths.integers();
            int64_t total = std::reduce(each.begin(), each.end());
            REQUIRE(total == rows, RT_KERNEL_FAULT, "the lengths add up to %ld", total);
        };
        kernel.compute = [=] {
            Floats cosines = cos.floats(), sines = sin.floats();
            rotate(q, cosines, sines, size, parts, out[0]);
            rotate(k, cosines, sines, size, parts, out[1]);
        };
    };
    return {5, 2, plan};
}

}  // namespace

template <>
Status CreateOperation(const infer::RopeParam &p, Operation **operation) {
    return create("Rope", p, operation, define_rope);
}

}  // namespace atb
