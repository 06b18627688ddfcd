// The 310P's products that quantize their own rows: QuantMatmulDequant and its grouped form.
#include <cmath>
#include <cstring>

#include "core/settings.h"
#include "opapi/executor.h"
#include "opapi/groups.h"

using namespace standin;

namespace {

struct DequantArguments {
    const aclTensor *x, *weight, *scale, *bias, *x_scale, *x_offset, *smooth;
    const char *mode;
    bool transposed;
    const aclTensor *out;
};

Kernel quant_matmul_dequant(const DequantArguments &given, bool grouped, const aclTensor *ends) {
    ACCEPT(on(Chip::Ascend310P), "only the 310P has this operator");
    ACCEPT(given.transposed, "the weight must be transposed");
    REQUIRE(!given.bias && !given.x_offset, ACLNN_NULL_ARGUMENT, "bias and xOffset must be null");
    ACCEPT(given.mode && !strcmp(given.mode, "pertoken") && !given.x_scale && !given.smooth,
           "the stand-in takes only \"pertoken\", with no xScale or smoothScale");
    Tensor x = dense(given.x, "x");
    ACCEPT(x.type == F16 && x.rank() == 2, "x cannot be %s", x.text().c_str());
    Weight weight = weight_of(given.weight, x.width(), true, grouped);
    const Tensor &view = given.weight->view;
    int64_t m = x.rows(), n = weight.n, k = weight.k, experts = grouped ? view.dims[0] : 1;
    ACCEPT(weight.type == I8 && weight.stored_by_output && n % 16 == 0 && k % 16 == 0,
           "the weight must be contiguous int8, with n and k in multiples of 16");
    ACCEPT(grouped || weight.format == ND || view.rank() == 4,
           "the view of an NZ weight must be [k / 32, n / 16, 16, 32]");
    Tensor scale = dense(given.scale, "the scale", F32, {grouped ? Dims{experts, n} : Dims{n}});
    Tensor y = dense(given.out, "out", F16, {{m, n}});

    Kernel kernel{{x, stored_experts(weight, experts), scale}, {y}};
    kernel.workspace = round_up(m, 16) * (round_up(k, 32) + sizeof(float));
    // An ND weight is converted at every call.
    if (weight.format == ND) kernel.workspace += experts * n * round_up(k, 32);
    std::optional<Groups> groups;
    if (grouped) {
        groups = Groups{dense(ends, "the group list", I64, {{experts}}), false, m};
        kernel.inputs.push_back(groups->list);
        kernel.check = [=] { groups->check(); };
    }
    kernel.compute = [=] {
        std::vector<int8_t> rows(m * k);
        Floats row_scales = quantize_rows(x.floats(), k, rows.data());
        Floats scales = scale.floats(), results(m * n, NAN);
        auto run = [&](int64_t expert, int64_t first, int64_t count) {
            multiply_int8(&rows[first * k], count, weight.expert(expert), nullptr,
                          &scales[expert * n], &row_scales[first], &results[first * n]);
        };
        groups ? groups->for_each(run) : run(0, 0, m);
        y.store(results);
    };
    return kernel;
}

}  // namespace

extern "C" int aclnnQuantMatmulDequantGetWorkspaceSize(
    const aclTensor *x, const aclTensor *weight, const aclTensor *scale, const aclTensor *bias,
    const aclTensor *x_scale, const aclTensor *x_offset, const aclTensor *smooth, char *mode,
    bool transposed, const aclTensor *out, uint64_t *size, aclOpExecutor **executor) {
    DequantArguments given{x,        weight, scale, bias,       x_scale,
                           x_offset, smooth, mode,  transposed, out};
    return plan(__func__, size, executor,
                [&] { return quant_matmul_dequant(given, false, nullptr); });
}
DEFINE_LAUNCH(aclnnQuantMatmulDequant)

extern "C" int aclnnQuantGroupedMatmulDequantGetWorkspaceSize(
    const aclTensor *x, const aclTensor *weight, const aclTensor *scale, const aclTensor *ends,
    const aclTensor *bias, const aclTensor *x_scale, const aclTensor *x_offset,
    const aclTensor *smooth, char *mode, bool transposed, const aclTensor *out, uint64_t *size,
    aclOpExecutor **executor) {
    DequantArguments given{x,        weight, scale, bias,       x_scale,
                           x_offset, smooth, mode,  transposed, out};
    return plan(__func__, size, executor, [&] { return quant_matmul_dequant(given, true, ends); });
}
DEFINE_LAUNCH(aclnnQuantGroupedMatmulDequant)
