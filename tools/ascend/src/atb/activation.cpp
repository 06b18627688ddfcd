// Activation: ReLU, GELU, swish, sigmoid and SwiGLU.
#include <cmath>

#include "atb/operation.h"

namespace atb {

namespace infer {
struct ActivationParam {
    enum : int32_t { RELU = 1, GELU = 2, SWISH = 4, SWIGLU = 6, SIGMOID = 8 } kind;
    float scale;
    int32_t dim;
    enum : int32_t { TANH, ERF } gelu_mode;
    uint8_t reserved[8];
};
static_assert(sizeof(ActivationParam) == 24);
}  // namespace infer

namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

float activate(const infer::ActivationParam &p, float x) {
    if (p.kind == p.RELU) return x < 0 ? 0 : x;
    if (p.kind == p.SWISH) return x * sigmoid(p.scale * x);
    if (p.kind == p.SIGMOID) return sigmoid(x);
    if (p.gelu_mode == p.ERF) return x / 2 * std::erfc(-x * float(M_SQRT1_2));
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    return x * sigmoid(float(2 * std::sqrt(2 / M_PI)) * (x + 0.044715f * x * x * x));
}

void plan_swiglu(const Operand &x, const Operand &y, Kernel &kernel) {
    Dims doubled = y.dims;
    doubled.back() *= 2;
    require_shape(x, "the input", doubled);
    REQUIRE(!on(Chip::Ascend310P) || x.width() % 32 == 0, WRONG_DIMENSION,
            "on the 310P the row must be a multiple of 32");
    kernel.compute = [=] {
        Floats rows = x.floats(), gated(y.elements());
        for (int64_t row = 0, width = y.width(), count = y.rows(); row < count; row++) {
            const float *gate = &rows[2 * row * width], *up = gate + width;
            for (int64_t i = 0; i < width; i++) {
                gated[row * width + i] = gate[i] * sigmoid(gate[i]) * up[i];
            }
        }
        y.store(gated);
    };
}

Definition define_activation(infer::ActivationParam p) {
    require_zero(p.reserved);
    auto kinds = {p.RELU, p.GELU, p.SWISH, p.SWIGLU, p.SIGMOID};
    REQUIRE(std::ranges::count(kinds, p.kind), INVALID_PARAMETER,
            "the stand-in has no activation %d", p.kind);
    REQUIRE(p.dim == -1, INVALID_PARAMETER, "dim must be -1");
    auto plan = [p](const Tensors &in, const Tensors &out, Kernel &kernel) {
        const Operand &x = in[0], &y = out[0];
        bool has_type = p.kind == p.RELU                         ? x.type == F32 || x.type == BF16
                        : p.kind == p.GELU || p.kind == p.SWIGLU ? is_float(x.type)
                                                                 : is_half(x.type);
        require_mix(has_type && y.type == x.type && all_nd(in) && all_nd(out), kernel);
        if (p.kind == p.SWIGLU) return plan_swiglu(x, y, kernel);
        require_shape(y, "the result", x.dims);
        kernel.results = Results::InPlace;
        kernel.compute = [=] {
            Floats values = x.floats();
            for (float &value : values) value = activate(p, value);
            y.store(values);
        };
    };
    return {1, 1, plan};
}

}  // namespace

template <>
Status CreateOperation(const infer::ActivationParam &p, Operation **operation) {
    const char *name = p.kind == p.SWIGLU ? "Activation.swiglu" : "Activation";
    return create(name, p, operation, define_activation);
}

}  // namespace atb
