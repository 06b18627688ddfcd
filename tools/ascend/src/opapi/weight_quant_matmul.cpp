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

// Only the 310P's NZ weight is described as [n, k], and so are its factors.
bool is_seen_by_output(Format format) { return on_nz_chip() && format == NZ; }

Factors factors_of(const aclTensor *handle, const char *role, Type type, const Weight &weight,
                   int64_t groups) {
    auto [view, strides, stored_dims, offset] = described(handle, role);
    int64_t n = weight.n;
    bool by_output = is_seen_by_output(weight.format);
    if (groups == 1) {
        Dims matrix = by_output ? Dims{n, 1} : Dims{1, n};
        return {dense(handle, role, type, {{n}, matrix, {1}, {1, 1}}), view.elements() > 1};
    }
    if (by_output) return {dense(handle, role, type, {{n, groups}}), groups, 1};
    // Whatever its strides say, the kernel takes it to be transposed exactly when the weight is.
    Dims wanted = weight.stored_by_output ? Dims{1, groups} : Dims{n, 1};
    ACCEPT(view.type == type && view.format == ND && (view.dims == Dims{groups, n}) &&
               strides == wanted,
           "%s must be %s [%ld, %ld] with strides [%ld, %ld]", role, name_of(type), groups, n,
           wanted[0], wanted[1]);
    return {view, strides[1], strides[0]};
}

// An i32 holds eight weights of a stored row. The strides alone say that those are inputs, and not
// outputs, which is the form that the stand-in lacks.
Weight packed_weight(const aclTensor *handle, int64_t k) {
    auto [view, strides, stored_dims, offset] = described(handle, "the weight");
    ACCEPT(!on_nz_chip(), "only the 910B takes weights of four bits");
    ACCEPT(view.format == ND && view.dims[0] * 8 == k && (strides == Dims{1, k / 8}),
           "the stand-in takes packed weights only as ND [k / 8, n] with strides [1, k / 8]");
    return {I32, ND, view.address, view.dims[1], k, true, true};
}

// What is needed beyond the workspace of every operator.
uint64_t weight_only_workspace(int64_t m, const Weight &weight, int64_t groups) {
    int64_t n = weight.n, k = weight.k;
    if (on_nz_chip()) {
        // The kernel takes an NZ weight [n, k], and factors [groups, n].
        int64_t copies = weight.format == NZ ? 0 : weight.stored_by_output ? 1 : 2;
        return copies * round_up(n, 16) * round_up(k, 32) + (groups > 1) * groups * n * 4;
    }
    // The kernel for a few rows asks for 64 MiB in all.
    if (groups == 1 && m <= 64 && n % 32 == 0 && k % 32 == 0) return 48 * MIB;
    // The usual one widens up to three tiles ahead for each core. Their width is chosen in a closed
    // library, so this takes the widest.
    return std::min<int64_t>(round_up(n, 256), 3 * 20 * 256) * round_up(k, 256) * 2;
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
        ACCEPT((view.type == I8 || view.type == I32) && view.rank() == 2, "the weight cannot be %s",
               view.text().c_str());
        Weight weight = view.type == I32 ? packed_weight(given_weight, x.width())
                                         : weight_of(given_weight, x.width(),
                                                     is_seen_by_output(view.format), false);
        int64_t m = x.rows(), n = weight.n, k = weight.k;
        ACCEPT(on_nz_chip() || std::max(n, k) <= 65535, "n or k is above 65,535");
        ACCEPT(group == 0 || (group > 0 && group % 32 == 0 && group < k),
               "a group of %d is not a multiple of 32 below %ld", group, k);
        ACCEPT(on_nz_chip() || weight.format == ND || group == 0,
               "an int8 NZ weight has no groups");
        ACCEPT(!on_nz_chip() || group == 0 || m * k <= 512'000'000,
               "with groups the 310P takes at most 512,000,000 numbers in x");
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
        kernel.workspace = weight_only_workspace(m, weight, groups);
        kernel.compute = [=] {
            Floats scales = scale.tensor.floats(), results(m * n);
            Floats offsets = offset ? offset->floats() : Floats();
            multiply(x.floats().data(), m, weight, results.data(), [&](int64_t output, float *row) {
                auto combine = [&](const Floats &factors, auto operation) {
                    const float *factor = &factors[output * scale.output_stride];
                    for (int64_t first = 0; first < k; first += span) {
                        float number = factor[first / span * scale.group_stride];
                        for (int64_t i = first; i < std::min(k, first + span); i++)
                            row[i] = operation(row[i], number);
                    }
                };
                // The vector cores compute in f16, but must widen bf16 to f32.
                if (offset) combine(offsets, std::plus());
                if (offset && x.type == F16) round_to(F16, std::span(row, k));
                combine(scales, std::multiplies());
                round_to(x.type, std::span(row, k));
            });
            if (bias) add_to_rows(results, bias->floats());
            y.store(results);
        };
        return kernel;
    });
}
DEFINE_LAUNCH(aclnnWeightQuantBatchMatmulV2)
