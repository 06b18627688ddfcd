// Elewise: casts, sums, products and quantization.
#include "atb/operation.h"
#include "core/product.h"

namespace atb {

namespace infer {
struct ElewiseParam {
    enum : int32_t {
        CAST = 1,
        SCALE = 2,
        ADD = 8,
        MULTIPLY = 9,
        QUANTIZE = 17,
        QUANTIZE_ROWS = 19
    } kind;
    struct {
        float scale;
        uint8_t asymmetric;
        int32_t offset;
        uint8_t reserved[20];
    } quant;
    struct {
        float factor;
        uint8_t reserved[12];
    } scale;
    Type result_type;
    uint8_t reserved[8];
};
static_assert(sizeof(ElewiseParam) == 64);
}  // namespace infer

namespace {

// The numbers of `tensor`, repeated along its dimensions of 1 until they have the shape `dims`.
Floats broadcast(const Operand &tensor, const Dims &dims) {
    Floats values = tensor.floats();
    int64_t run = 1;
    for (int axis = dims.size() - 1, own = tensor.rank() - 1; axis >= 0;
         run *= dims[axis--], own--) {
        if (dims[axis] == (own < 0 ? 1 : tensor.dims[own])) continue;
        Floats repeated;
        repeated.reserve(values.size() * dims[axis]);
        for (auto start = values.begin(); start != values.end(); start += run) {
            for (int64_t i = 0; i < dims[axis]; i++)
                repeated.insert(repeated.end(), start, start + run);
        }
        values = std::move(repeated);
    }
    return values;
}

Dims common_shape(Dims a, Dims b) {
    if (a.size() < b.size()) std::swap(a, b);
    for (auto x = a.rbegin(), y = b.rbegin(); y != b.rend(); x++, y++) {
        REQUIRE(*x == *y || *x == 1 || *y == 1, WRONG_DIMENSION, "the shapes do not broadcast");
        *x = std::max(*x, *y);
    }
    return a;
}

void plan_arithmetic(bool adds, const Tensors &in, const Operand &y, Kernel &kernel) {
    require_mix(all_of_type(in, y.type) && (adds ? is_float(y.type) : is_half(y.type)), kernel);
    require_shape(y, "the result", common_shape(in[0].dims, in[1].dims));
    kernel.results = Results::InPlace;
    kernel.compute = [=] {
        Floats a = broadcast(in[0], y.dims), b = broadcast(in[1], y.dims);
        for (size_t i = 0; i < a.size(); i++) a[i] = adds ? a[i] + b[i] : a[i] * b[i];
        y.store(a);
    };
}

void plan_scale(float factor, const Operand &x, const Operand &y, Kernel &kernel) {
    require_mix(is_float(x.type) && y.type == x.type, kernel);
    require_shape(y, "the result", x.dims);
    kernel.results = Results::InPlace;
    kernel.compute = [=] {
        Floats values = x.floats();
        for (float &value : values) value *= factor;
        y.store(values);
    };
}

void plan_cast(Type wanted, const Operand &x, const Operand &y, Kernel &kernel) {
    auto is_between = [&](Type a, Type b) {
        return (x.type == a && y.type == b) || (x.type == b && y.type == a);
    };
    require_mix(is_between(F32, F16) || is_between(F32, BF16) || is_between(I32, I64), kernel);
    REQUIRE(y.type == wanted, INVALID_PARAMETER, "outTensorType is not the result's type");
    require_shape(y, "the result", x.dims);
    kernel.compute = [=] { is_float(x.type) ? y.store(x.floats()) : y.store(x.integers()); };
}

void plan_quantize(const Tensors &in, const Operand &y, Kernel &kernel) {
    const Operand &x = in[0], &scale = in[1], &offset = in[2];
    require_mix(is_half(x.type) && scale.type == x.type && offset.type == I8 && y.type == I8,
                kernel);
    require_shape(y, "the result", x.dims);
    require_shape(offset, "the offset", scale.dims);
    int64_t channels = scale.elements();
    REQUIRE(channels == 1 || (channels == x.width() && scale.rows() == 1), WRONG_DIMENSION,
            "the scale must be one number, or one for each column");
    if (on_nz_chip() && (channels == 1 ? x.elements() : channels) % 32 != 0) {
        kernel.tiling_failure = "this chip quantizes only multiples of 32 numbers";
    }
    kernel.compute = [=] {
        // The kernel works in f16. It multiplies by the inverse of a single scale, and divides by
        // those of columns.
        Floats values = x.floats(), scales = scale.floats();
        if (channels == 1) {
            scales[0] = 1 / scales[0];
            if (x.type == F16) round_to(F16, scales);
            for (float &value : values) value *= scales[0];
        } else {
            for (size_t start = 0; start < values.size(); start += channels) {
                for (int64_t i = 0; i < channels; i++) values[start + i] /= scales[i];
            }
        }
        round_to(F16, values);
        Floats offsets = offset.floats();
        offsets.resize(x.width(), offsets[0]);
        add_to_rows(values, offsets);
        round_to(F16, values);
        y.store(values);
    };
}

void plan_quantize_rows(const Operand &x, const Tensors &out, Kernel &kernel) {
    require_mix(is_half(x.type) && out[0].type == I8 && out[1].type == F32, kernel);
    REQUIRE(!on(Chip::Ascend910), KERNEL_CHECK_FAILED, "the first 910 has no such kernel");
    REQUIRE(x.rank() >= 2, WRONG_RANK, "x must have rows");
    int64_t widest = on_nz_chip() ? 4096 : x.type == BF16 ? 7552 : 26624;
    REQUIRE(x.width() <= widest, WRONG_DIMENSION, "a row may have at most %ld numbers", widest);
    if (on_nz_chip() && x.width() % 32 != 0)
        kernel.tiling_failure = "a row is not a multiple of 32";
    require_shape(out[0], "the result", x.dims);
    require_shape(out[1], "the scale", Dims(x.dims.begin(), x.dims.end() - 1));
    kernel.compute = [=] {
        out[1].store(
            quantize_rows(x.floats(), x.width(), reinterpret_cast<int8_t *>(out[0].data())));
    };
}

Definition define_elewise(infer::ElewiseParam p) {
    require_zero(p.quant.asymmetric, p.quant.reserved, p.scale.reserved, p.reserved);
    if (!settings().has_kernels) {
        throw Refusal{INVALID_PARAMETER, "Elewise needs the aclnn operators to load", false};
    }
    uint32_t inputs = p.kind == p.CAST || p.kind == p.SCALE || p.kind == p.QUANTIZE_ROWS ? 1
                      : p.kind == p.ADD || p.kind == p.MULTIPLY                          ? 2
                      : p.kind == p.QUANTIZE                                             ? 3
                                                                                         : 0;
    REQUIRE(inputs, INVALID_PARAMETER, "the stand-in has no elementwise type %d", p.kind);
    auto plan = [p](const Tensors &in, const Tensors &out, Kernel &kernel) {
        require_mix(all_nd(in) && all_nd(out), kernel);
        switch (p.kind) {
            case p.CAST: return plan_cast(p.result_type, in[0], out[0], kernel);
            case p.SCALE: return plan_scale(p.scale.factor, in[0], out[0], kernel);
            case p.QUANTIZE: return plan_quantize(in, out[0], kernel);
            case p.QUANTIZE_ROWS: return plan_quantize_rows(in[0], out, kernel);
            default: return plan_arithmetic(p.kind == p.ADD, in, out[0], kernel);
        }
    };
    return {inputs, p.kind == p.QUANTIZE_ROWS ? 2u : 1u, plan};
}

}  // namespace

template <>
Status CreateOperation(const infer::ElewiseParam &p, Operation **operation) {
    return create("Elewise", p, operation, define_elewise);
}

}  // namespace atb
