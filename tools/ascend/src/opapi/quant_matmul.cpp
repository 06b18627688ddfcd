// QuantMatmulV4: int8 rows by an int8 weight, with a result of 16-bit floats.
#include "core/settings.h"
#include "opapi/arguments.h"
#include "opapi/executor.h"

using namespace standin;

static bool is_allowed_mix(Type scale, Type bias, bool by_row, Type result) {
    bool whole_bias = bias == UNDEFINED || bias == I32;
    if (result == BF16) return (scale == F32 || scale == BF16) && bias != F16;
    if (!by_row) return (scale == I64 || scale == U64) && whole_bias;
    return scale == F32 && (whole_bias || (!on_nz_chip() && bias != BF16));
}

extern "C" int aclnnQuantMatmulV4GetWorkspaceSize(
    const aclTensor *input, const aclTensor *given_weight, const aclTensor *given_scale,
    const aclTensor *offset, const aclTensor *given_row_scale, const aclTensor *given_bias,
    bool transpose_x, bool transpose_weight, const aclTensor *out, uint64_t *size,
    aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        ACCEPT(!on(Chip::Ascend910), "the first 910 lacks this operator");
        ACCEPT(!offset && !transpose_x, "the stand-in takes no offset and no transposed x");
        Tensor x = dense(input, "x");
        Weight weight = weight_of(given_weight, x.width(), transpose_weight, false);
        ACCEPT(x.type == I8 && x.rank() == 2 && weight.type == I8, "it takes two int8 matrices");
        int64_t m = x.rows(), n = weight.n;
        Tensor y = dense(out, "out", dense(out, "out").type == BF16 ? BF16 : F16, {{m, n}});
        Tensor scale = dense(given_scale, "scale", dense(given_scale, "scale").type, {{n}, {1}});
        Kernel kernel{{x, weight.stored(), scale}, {y}};
        std::optional<Tensor> row_scale, bias;
        if (given_row_scale) {
            row_scale = kernel.inputs.emplace_back(dense(given_row_scale, "row scale", F32, {{m}}));
        }
        if (given_bias) {
            Type type = dense(given_bias, "bias").type;
            bias = kernel.inputs.emplace_back(
                dense(given_bias, "bias", is_float(type) ? type : I32, {{n}}));
        }
        ACCEPT(is_allowed_mix(scale.type, bias ? bias->type : UNDEFINED, bool(row_scale), y.type),
               "no kernel takes %s to %s", text_of(kernel.inputs).c_str(), y.text().c_str());
        ACCEPT(std::max(weight.k, weight.stored().width()) <= 65535 ||
                   (!on_nz_chip() && is_float(scale.type)),
               "an inner dimension is above 65,535");
        ACCEPT(!on_nz_chip() || (weight.format == NZ ? weight.stored_by_output : !row_scale),
               "on the 310P an NZ weight is [n, k], and scales by row need an NZ weight");
        if (on_nz_chip() && weight.format == ND) kernel.workspace = weight.stored().bytes();
        kernel.compute = [=] {
            Floats scales = scales_in(scale), results(m * n);
            scales.resize(n, scales[0]);
            bool whole_bias = bias && bias->type == I32;
            multiply_int8(reinterpret_cast<const int8_t *>(x.data()), m, weight,
                          whole_bias ? bias->integers().data() : nullptr, scales.data(),
                          row_scale ? row_scale->floats().data() : nullptr, results.data());
            if (bias && !whole_bias) add_to_rows(results, bias->floats());
            y.store(results);
        };
        return kernel;
    });
}
DEFINE_LAUNCH(aclnnQuantMatmulV4)
