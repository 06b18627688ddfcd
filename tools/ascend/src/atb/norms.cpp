// RmsNorm and LayerNorm, over the last dimension.
#include <cmath>

#include "atb/operation.h"

namespace atb {

namespace infer {
struct RmsNormParam {
    int32_t layer_type;
    struct {
        int32_t quant_type;
        float epsilon;
        double unused_epsilon;
        uint8_t gives_scales;
        int32_t precision_mode, model_type, dynamic_quant_type;
        uint8_t reserved[32];
    } norm;
    struct {
        int32_t quant_type;
        float epsilon;
        uint8_t has_bias, reserved[23];
    } pre_norm, post_norm;
    uint8_t reserved[8];
};
static_assert(sizeof(RmsNormParam) == 144);

struct LayerNormParam {
    int32_t layer_type;
    struct {
        int32_t quant_type;
        float epsilon;
        int32_t first_norm_axis, first_parameter_axis, dynamic_quant_type;
        uint8_t reserved[20];
    } norm;
    struct {
        int32_t quant_type;
        float epsilon;
        uint64_t mode;
        float zoom;
        uint8_t reserved[20];
    } pre_norm, post_norm;
    uint8_t reserved[8];
};
static_assert(sizeof(LayerNormParam) == 136);
}  // namespace infer

namespace {

void require_plain_norm(int32_t layer_type, std::initializer_list<double> epsilons) {
    REQUIRE(layer_type == 1, INVALID_PARAMETER, "the stand-in has only layerType 1");
    for (double epsilon : epsilons) {
        REQUIRE(std::abs(epsilon) >= 2e-38, INVALID_PARAMETER, "an epsilon is zero");
    }
}

// With a third input, the bias, the rows are also centred.
void plan_norm(const Tensors &in, const Operand &y, float epsilon, Kernel &kernel) {
    require_shape(y, "the result", in[0].dims);
    int64_t width = y.width();
    for (const Operand &vector : std::span(in).subspan(1)) {
        REQUIRE(vector.width() == width && vector.rows() == 1, WRONG_DIMENSION,
                "a gain or bias must be one row of %ld", width);
    }
    kernel.results = Results::InPlace;
    kernel.compute = [=] {
        bool centres = in.size() == 3;
        Floats x = in[0].floats(), gains = in[1].floats();
        Floats biases = centres ? in[2].floats() : Floats(width);
        const float *gain = gains.data(), *bias = biases.data();
        for (float *row = x.data(); row < x.data() + x.size(); row += width) {
            double sum = 0, squares = 0;
            for (int64_t i = 0; centres && i < width; i++) sum += row[i];
            float mean = sum / width;
            for (int64_t i = 0; i < width; i++) squares += double(row[i] - mean) * (row[i] - mean);
            float scale = 1 / std::sqrt(squares / width + epsilon);
            for (int64_t i = 0; i < width; i++)
                row[i] = (row[i] - mean) * scale * gain[i] + bias[i];
        }
        y.store(x);
    };
}

Definition define_rms_norm(infer::RmsNormParam p) {
    require_zero(p.norm.quant_type, p.norm.gives_scales, p.norm.precision_mode, p.norm.model_type,
                 p.norm.dynamic_quant_type, p.norm.reserved, p.pre_norm.quant_type,
                 p.pre_norm.reserved, p.post_norm.quant_type, p.post_norm.reserved, p.reserved);
    require_plain_norm(p.layer_type, {p.norm.epsilon, p.norm.unused_epsilon, p.pre_norm.epsilon,
                                      p.post_norm.epsilon});
    auto plan = [p](const Tensors &in, const Tensors &out, Kernel &kernel) {
        Type type = out[0].type;
        require_mix(is_half(type) && all_of_type(in, type) && all_nd(in) && all_nd(out), kernel);
        REQUIRE(in[0].width() % 16 == 0, WRONG_SIZE, "the width must be a multiple of 16");
        plan_norm(in, out[0], p.norm.epsilon, kernel);
    };
    return {2, 1, plan};
}

Definition define_layer_norm(infer::LayerNormParam p) {
    require_zero(p.norm.quant_type, p.norm.dynamic_quant_type, p.norm.reserved, p.pre_norm.reserved,
                 p.post_norm.quant_type, p.post_norm.reserved, p.reserved);
    require_plain_norm(p.layer_type, {p.norm.epsilon});
    auto plan = [p](const Tensors &in, const Tensors &out, Kernel &kernel) {
        Type type = out[0].type;
        require_mix(is_float(type) && all_of_type(in, type) && all_nd(in) && all_nd(out), kernel);
        for (int32_t axis : {p.norm.first_norm_axis, p.norm.first_parameter_axis}) {
            REQUIRE((axis == -1 || axis == in[0].rank() - 1) && in[1].rank() == 1,
                    INVALID_PARAMETER,
                    "both axes must be the last one, with a gain of one dimension");
        }
        plan_norm(in, out[0], p.norm.epsilon, kernel);
        // The kernel also writes each row's mean and variance.
        int64_t column = in[0].rows() * size_of(type);
        kernel.workspace = workspace_of({column, column});
    };
    return {3, 1, plan};
}

}  // namespace

template <>
Status CreateOperation(const infer::RmsNormParam &p, Operation **operation) {
    return create("RmsNorm", p, operation, define_rms_norm);
}

template <>
Status CreateOperation(const infer::LayerNormParam &p, Operation **operation) {
    return create("LayerNorm", p, operation, define_layer_norm);
}

}  // namespace atb
