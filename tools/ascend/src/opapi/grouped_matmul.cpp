// GroupedMatmulV4, with one tensor of rows, one of weights and one of results.
#include <cmath>

#include "core/settings.h"
#include "opapi/executor.h"
#include "opapi/groups.h"

using namespace standin;

namespace {

struct GroupedProduct {
    Tensor x, y;
    Weight weight;
    Groups groups;
    std::optional<Tensor> bias, scale, row_scale;

    void operator()() const {
        int64_t n = weight.n, k = weight.k;
        Floats results(y.elements(), NAN);
        if (x.type == I8) {
            auto *rows = reinterpret_cast<const int8_t *>(x.data());
            auto biases = bias ? bias->integers() : std::vector<int64_t>();
            Floats scales = scale->floats(),
                   row_scales = row_scale ? row_scale->floats() : Floats();
            groups.for_each([&](int64_t expert, int64_t first, int64_t count) {
                multiply_int8(rows + first * k, count, weight.expert(expert),
                              bias ? &biases[expert * n] : nullptr, &scales[expert * n],
                              row_scale ? &row_scales[first] : nullptr, &results[first * n]);
            });
        } else {
            Floats rows = x.floats(), biases = bias ? bias->floats() : Floats();
            groups.for_each([&](int64_t expert, int64_t first, int64_t count) {
                multiply(&rows[first * k], count, weight.expert(expert), &results[first * n]);
                for (int64_t i = 0; bias && i < count * n; i++) {
                    results[first * n + i] += biases[expert * n + i % n];
                }
            });
        }
        y.store(results);
    }
};

void check_grouped_weight(const Weight &weight) {
    ACCEPT(weight.k <= 65535 && (weight.stored_by_output || weight.n <= 65535),
           "an inner dimension is above 65,535");
    Tensor stored = weight.stored();
    bool whole_tiles = stored.dims[0] % 16 == 0 && stored.dims[1] % strip_width(stored.type) == 0;
    ACCEPT(weight.format == ND || whole_tiles, "%s is not whole tiles", stored.text().c_str());
    ACCEPT(!on(Chip::Ascend310P) || (weight.type == F16 && weight.n % 16 == 0),
           "the 310P takes only f16, with outputs in multiples of 16");
}

}  // namespace

extern "C" int aclnnGroupedMatmulV4GetWorkspaceSize(
    const aclTensorList *xs, const aclTensorList *weights, const aclTensorList *biases,
    const aclTensorList *scales, const aclTensorList *offsets, const aclTensorList *weight_scales,
    const aclTensorList *weight_offsets, const aclTensorList *row_scales, const aclTensor *groups,
    const aclTensorList *activation_inputs, const aclTensorList *activation_scales,
    const aclTensorList *activation_offsets, int64_t split, int64_t axis, int64_t kind,
    int64_t activation, aclTensorList *results, aclTensorList *activations_out,
    aclTensorList *scales_out, uint64_t *size, aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        ACCEPT(!on(Chip::Ascend910), "the first 910 has no grouped product");
        ACCEPT(
            (split == 2 || split == 3) && axis == 0 && (kind == 0 || kind == 1) && !activation,
            "the stand-in takes one result, groups of rows, totals or counts, and no activation");
        const aclTensorList *unused[] = {offsets,           weight_scales,     weight_offsets,
                                         activation_inputs, activation_scales, activation_offsets,
                                         activations_out,   scales_out};
        for (auto *list : unused) {
            ACCEPT(!only_tensor(list, "an option"), "an option that the stand-in lacks was given");
        }
        GroupedProduct product;
        Tensor x = product.x = dense(only_tensor(xs, "x"), "x");
        ACCEPT(x.rank() == 2 && (is_half(x.type) || x.type == I8), "x cannot be %s",
               x.text().c_str());
        const aclTensor *handle = only_tensor(weights, "the weight");
        Weight weight = product.weight = weight_of(handle, x.width(), false, true);
        ACCEPT(handle->view.rank() == 3 && weight.type == x.type, "the weight cannot be %s",
               handle->view.text().c_str());
        check_grouped_weight(weight);
        int64_t m = x.rows(), n = weight.n, experts = handle->view.dims[0];
        ACCEPT(experts <= 1024, "there are %ld groups, and at most 1,024 are allowed", experts);
        product.groups = {dense(groups, "the group list", I64, {{experts}}), kind == 1, m};

        const aclTensor *bias = only_tensor(biases, "bias"), *scale = only_tensor(scales, "scale");
        const aclTensor *row_scale = only_tensor(row_scales, "the rows' scale");
        const aclTensor *out = only_tensor(results, "out");
        Type result = x.type != I8 ? x.type : dense(out, "out").type == BF16 ? BF16 : F16;
        product.y = dense(out, "out", result, {{m, n}});
        Kernel kernel{{x, stored_experts(weight, experts), product.groups.list}, {product.y}};
        auto input = [&](const Tensor &tensor) { return kernel.inputs.emplace_back(tensor); };
        if (x.type == I8) {
            product.scale =
                input(dense(scale, "scale", result == BF16 ? BF16 : F32, {{experts, n}}));
            if (row_scale)
                product.row_scale = input(dense(row_scale, "the rows' scale", F32, {{m}}));
        } else {
            ACCEPT(!scale && !row_scale, "a product of floats takes no scale");
        }
        Type bias_type = x.type == I8 ? I32 : x.type == BF16 ? F32 : F16;
        if (bias) product.bias = input(dense(bias, "bias", bias_type, {{experts, n}}));
        if (on_nz_chip() && weight.format == ND) kernel.workspace = kernel.inputs[1].bytes();
        kernel.check = [groups = product.groups] { groups.check(); };
        kernel.compute = product;
        return kernel;
    });
}
DEFINE_LAUNCH(aclnnGroupedMatmulV4)
