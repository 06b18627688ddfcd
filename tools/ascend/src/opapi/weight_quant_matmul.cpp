// WeightQuantBatchMatmulV2: float rows by a weight of eight bits or of four, which is widened as
// (w + offset) × scale.
#include "core/settings.h"
#include "opapi/arguments.h"
#include "opapi/executor.h"

using namespace standin;

namespace {

// A scale or an offset for the whole weight, for each output, or for each group of an output.
struct Factors {
    Tensor tensor;
    int64_t output_stride = 0, group_stride = 0;
};

Factors factors_of(const aclTensor *handle, const char *role, Type type, const Weight &weight,
                   int64_t groups) {
    auto [view, strides, stored_dims, offset] = described(handle, role);
    int64_t n = weight.n;
    if (groups == 1) {
        Dims matrix = on_nz_chip() ? Dims{n, 1} : Dims{1, n};
        return {dense(handle, role, type, {{n}, matrix, {1}, {1, 1}}), view.elements() > 1};
    }
    if (on_nz_chip() && weight.format == NZ) {
        return {dense(handle, role, type, {{n, groups}}), groups, 1};
    }
    // Its view is [groups, n], and it is transposed exactly when the weight is.
    Dims wanted = weight.stored_by_output ? Dims{1, groups} : Dims{n, 1};
    ACCEPT(view.type == type && (view.dims == Dims{groups, n}) && strides == wanted,
           "%s must be %s [%ld, %ld] with strides [%ld, %ld]", role, name_of(type), groups, n,
           wanted[0], wanted[1]);
    return {view, strides[1], strides[0]};
}

// An i32 holds eight weights along the stored rows, of which the stand-in takes only outputs.
Weight packed_weight(const aclTensor *handle, int64_t k) {
    ACCEPT(k % 8 == 0, "%ld inputs are not whole words", k);
    Weight weight = weight_of(handle, k / 8, false, false);
    ACCEPT(weight.stored_by_output, "the stand-in takes a packed weight only transposed");
    weight.k = k, weight.is_packed = true;
    return weight;
}

}  // namespace

extern "C" int aclnnWeightQuantBatchMatmulV2GetWorkspaceSize(
    const aclTensor *input, const aclTensor *given_weight, const aclTensor *given_scale,
    const aclTensor *given_offset, const aclTensor *result_scale, const aclTensor *result_offset,
    const aclTensor *given_bias, int group, const aclTensor *out, uint64_t *size,
    aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        REQUIRE(!on(Chip::Ascend910), 361001, "the first 910 lacks this operator");
        ACCEPT(!result_scale && !result_offset, "the stand-in does not quantize the result");
        Tensor x = dense(input, "x"), view = described(given_weight, "the weight").view;
        ACCEPT(is_half(x.type) && x.rank() == 2, "x cannot be %s", x.text().c_str());
        bool is_packed = view.type == I32 && view.format == ND && !on_nz_chip();
        ACCEPT((view.type == I8 || is_packed) && view.rank() == 2, "the weight cannot be %s",
               view.text().c_str());
        // Only the 310P's NZ weight is described as [n, k].
        Weight weight =
            is_packed
                ? packed_weight(given_weight, x.width())
                : weight_of(given_weight, x.width(), on_nz_chip() && view.format == NZ, false);
        int64_t m = x.rows(), n = weight.n, k = weight.k;
        ACCEPT(on_nz_chip() || std::max(n, k) <= 65535, "n or k is above 65,535");
        ACCEPT(group == 0 || (group > 0 && group % 32 == 0 && group < k),
               "a group of %d is not a multiple of 32 below %ld", group, k);
        ACCEPT(on_nz_chip() || weight.format == ND || group == 0,
               "an int8 NZ weight has no groups");
        int64_t span = group ? group : k, groups = ceil_div(k, span);

        Tensor y = dense(out, "y", x.type, {{m, n}});
        Factors scale = factors_of(given_scale, "the scale", x.type, weight, groups);
        Kernel kernel{{x, weight.stored(), scale.tensor}, {y}};
        std::optional<Tensor> offset, bias;
        if (given_offset) {
            offset = factors_of(given_offset, "the offset", x.type, weight, groups).tensor;
            ACCEPT(offset->dims == scale.tensor.dims, "the offset's shape is not the scale's");
            kernel.inputs.push_back(*offset);
        }
        if (given_bias) {
            bias = dense(given_bias, "bias", x.type == BF16 ? F32 : F16, {{n}, {1, n}});
            kernel.inputs.push_back(*bias);
        }
        if (on_nz_chip() && weight.format == ND) kernel.workspace = weight.stored().bytes();
        kernel.compute = [=] {
            Floats scales = scale.tensor.floats(), results(m * n);
            Floats offsets = offset ? offset->floats() : Floats(scales.size());
            std::vector<uint16_t> halves(k);
            multiply(x.floats().data(), m, weight, results.data(), [&](int64_t output, float *row) {
                for (int64_t index = 0; index < groups; index++) {
                    int64_t at = output * scale.output_stride + index * scale.group_stride;
                    for (int64_t i = index * span; i < std::min(k, (index + 1) * span); i++) {
                        row[i] = (row[i] + offsets[at]) * scales[at];
                    }
                }
                narrow(x.type, row, k, halves.data());
                widen(x.type, halves.data(), k, row);
            });
            if (bias) add_to_rows(results, bias->floats());
            y.store(results);
        };
        return kernel;
    });
}
DEFINE_LAUNCH(aclnnWeightQuantBatchMatmulV2)
