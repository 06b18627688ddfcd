// BatchMatMul of f16, or of f32, which the matrix cores take only at a lower precision.
#include "core/settings.h"
#include "opapi/arguments.h"
#include "opapi/executor.h"

using namespace standin;

namespace {

constexpr int8_t ALLOW_FP32_DOWN_PRECISION = 1;

// On every chip the sums are f32.
void round_operand(Type type, std::span<float> values) {
    if (type == F32) on_nz_chip() ? round_to(F16, values) : round_to_hf32(values);
}

Floats as_multiplied(const View &operand) {
    Floats values = operand.floats();
    round_operand(operand.tensor.type, values);
    return values;
}

bool is_transposed(View operand) {
    std::swap(operand.tensor.dims[1], operand.tensor.dims[2]);
    std::swap(operand.strides[1], operand.strides[2]);
    return operand.is_contiguous();
}

Floats batch_product(const View &a, const View &b) {
    Type type = a.tensor.type;
    int64_t batch = a.tensor.dims[0], m = a.tensor.dims[1], k = a.tensor.dims[2];
    int64_t n = b.tensor.width();
    Floats left = as_multiplied(a), sums(batch * m * n);
    if (is_transposed(b) && !b.is_contiguous()) {
        Weight first{type, ND, b.tensor.address, n, k, true};
        auto round = [=](int64_t, float *row) { round_operand(type, std::span(row, k)); };
        for (int64_t i = 0; i < batch; i++)
            multiply(&left[i * m * k], m, first.expert(i), &sums[i * m * n], round);
    } else {
        Floats right = as_multiplied(b);
        for (int64_t i = 0; i < batch; i++)
            add_product(&left[i * m * k], &right[i * k * n], m, k, n, &sums[i * m * n]);
    }
    return sums;
}

// A kernel reads a transposed matrix as it lies.
uint64_t operand_workspace(const View &operand) {
    uint64_t gathered = is_transposed(operand) ? 0 : gathering_bytes(operand);
    // The NZ chips cast it, and then convert that.
    Tensor halves{F16, ND, operand.tensor.dims}, tiled{F16, NZ, operand.tensor.dims};
    return gathered + (on_nz_chip() ? halves.bytes() + tiled.bytes() : 0);
}

}  // namespace

extern "C" int aclnnBatchMatMulGetWorkspaceSize(const aclTensor *self, const aclTensor *mat2,
                                                aclTensor *result, int8_t math_type, uint64_t *size,
                                                aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        View a = strided(self, "self"), b = strided(mat2, "mat2");
        Type type = a.tensor.type;
        ACCEPT(type != BF16 && b.tensor.type == type && math_type == ALLOW_FP32_DOWN_PRECISION,
               "the stand-in takes only f16 or f32, with cubeMathType 1");
        ACCEPT(a.tensor.rank() == 3 && b.tensor.rank() == 3, "both must have three dimensions");
        int64_t batch = a.tensor.dims[0], m = a.tensor.dims[1], k = a.tensor.dims[2];
        int64_t n = b.tensor.width();
        ACCEPT(b.tensor.dims == Dims({batch, k, n}), "%s cannot multiply %s",
               a.tensor.text().c_str(), b.tensor.text().c_str());
        View y = result_of(result, type, {batch, m, n});
        uint64_t workspace = operand_workspace(a) + operand_workspace(b);
        if (on_nz_chip()) workspace += Tensor{type, NZ, y.tensor.dims}.bytes();
        Kernel kernel{{a.span(), b.span()}, {y.span()}, workspace};
        kernel.compute = [=] { y.store(batch_product(a, b)); };
        return kernel;
    });
}
DEFINE_LAUNCH(aclnnBatchMatMul)
