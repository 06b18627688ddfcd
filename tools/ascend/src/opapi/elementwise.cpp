// Operators on strided views: copies, arithmetic, and functions of each number or of each row.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "opapi/arguments.h"
#include "opapi/executor.h"

using namespace standin;

namespace {

Dims broadcast_shape(Dims a, Dims b) {
    if (a.size() < b.size()) std::swap(a, b);
    for (auto x = a.rbegin(), y = b.rbegin(); y != b.rend(); x++, y++) {
        ACCEPT(*x == *y || *x == 1 || *y == 1, "the shapes do not broadcast");
        *x = std::max(*x, *y);
    }
    return a;
}

// Whether no two of its elements can be in one place.
bool is_one_to_one(const View &view) {
    std::vector<std::pair<int64_t, int64_t>> axes;
    for (int axis = 0; axis < view.tensor.rank(); axis++) {
        axes.emplace_back(view.strides[axis], view.tensor.dims[axis]);
    }
    std::ranges::sort(axes);
    int64_t extent = 1;
    for (auto [stride, dim] : axes) {
        if (dim > 1 && stride < extent) return false;
        extent += (dim - 1) * stride;
    }
    return true;
}

// The kernel of an operator that changes all the numbers of `x` in some way.
Kernel changing(const aclTensor *input, const aclTensor *result, Results results, auto change) {
    View x = strided(input, "self"), y = result_of(result, x.tensor.type, x.tensor.dims);
    Kernel kernel{{x.span()}, {y.span()}, gathering_bytes(x), results};
    kernel.compute = [=] {
        Floats values = x.floats();
        change(values);
        y.store(values);
    };
    return kernel;
}

// The kernel of an operator on pairs of numbers. A second operand of 16 bits may be cast to f32.
Kernel combining(const aclTensor *self, const aclTensor *other, const aclTensor *result,
                 auto combine) {
    View a = strided(self, "self"), b = strided(other, "other");
    bool casts = a.tensor.type != b.tensor.type;
    ACCEPT(!casts || a.tensor.type == F32, "the stand-in promotes only the second operand");
    View y = result_of(result, a.tensor.type, broadcast_shape(a.tensor.dims, b.tensor.dims));
    uint64_t workspace = gathering_bytes(a) + gathering_bytes(b) + casts * 2 * b.tensor.bytes();
    Kernel kernel{{a.span(), b.span()}, {y.span()}, workspace, Results::InPlace};
    kernel.compute = [=] {
        Floats values = a.broadcast_to(y.tensor.dims).floats();
        Floats others = b.broadcast_to(y.tensor.dims).floats();
        std::ranges::transform(values, others, values.begin(), combine);
        y.store(values);
    };
    return kernel;
}

}  // namespace

extern "C" int aclnnInplaceCopyGetWorkspaceSize(aclTensor *target, const aclTensor *source,
                                                uint64_t *size, aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        View y = strided(target, "selfRef"), x = strided(source, "src");
        const Dims &dims = y.tensor.dims;
        ACCEPT(broadcast_shape(dims, x.tensor.dims) == dims, "%s does not broadcast to %s",
               x.tensor.text().c_str(), y.tensor.text().c_str());
        ACCEPT(is_one_to_one(y), "some elements of selfRef are in the same place");
        // The source is gathered, cast and broadcast in turn. Only the last of those steps can
        // write to the target, and only if that is contiguous.
        bool casts = x.tensor.type != y.tensor.type, broadcasts = x.tensor.dims != dims;
        uint64_t workspace = gathering_bytes(x) + broadcasts * gathering_bytes(y);
        if (casts && (broadcasts || !y.is_contiguous())) {
            workspace += x.tensor.elements() * size_of(y.tensor.type);
        }
        Results results = y.is_contiguous() ? Results::Apart : Results::Updates;
        Kernel kernel{{x.span()}, {y.span()}, workspace, results};
        kernel.compute = [=, all = x.broadcast_to(dims)] {
            casts ? y.store(all.floats()) : y.write(all.read().data());
        };
        return kernel;
    });
}
DEFINE_LAUNCH(aclnnInplaceCopy)

extern "C" int aclnnMulGetWorkspaceSize(const aclTensor *self, const aclTensor *other,
                                        aclTensor *result, uint64_t *size,
                                        aclOpExecutor **executor) {
    return plan(__func__, size, executor,
                [&] { return combining(self, other, result, std::multiplies()); });
}
DEFINE_LAUNCH(aclnnMul)

extern "C" int aclnnDivGetWorkspaceSize(const aclTensor *self, const aclTensor *other,
                                        aclTensor *result, uint64_t *size,
                                        aclOpExecutor **executor) {
    return plan(__func__, size, executor,
                [&] { return combining(self, other, result, std::divides()); });
}
DEFINE_LAUNCH(aclnnDiv)

extern "C" int aclnnAddGetWorkspaceSize(const aclTensor *self, const aclTensor *other,
                                        const aclScalar *alpha, aclTensor *result, uint64_t *size,
                                        aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        ACCEPT(acl_scalars.get(alpha)->value == 1, "the stand-in takes only an alpha of 1");
        return combining(self, other, result, std::plus());
    });
}
DEFINE_LAUNCH(aclnnAdd)

extern "C" int aclnnAbsGetWorkspaceSize(const aclTensor *self, aclTensor *result, uint64_t *size,
                                        aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        return changing(self, result, Results::InPlace, [](Floats &values) {
            for (float &value : values) value = std::abs(value);
        });
    });
}
DEFINE_LAUNCH(aclnnAbs)

extern "C" int aclnnClampMinGetWorkspaceSize(const aclTensor *self, const aclScalar *least_scalar,
                                             aclTensor *result, uint64_t *size,
                                             aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        float least = acl_scalars.get(least_scalar)->value;
        return changing(self, result, Results::InPlace, [=](Floats &values) {
            for (float &value : values) value = std::max(value, least);
        });
    });
}
DEFINE_LAUNCH(aclnnClampMin)

extern "C" int aclnnSoftmaxGetWorkspaceSize(const aclTensor *self, int64_t dim, aclTensor *result,
                                            uint64_t *size, aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        Tensor x = described(self, "self").view;
        ACCEPT(dim == -1 || dim == x.rank() - 1, "the stand-in takes only the last dimension");
        return changing(self, result, Results::Apart, [width = x.width()](Floats &values) {
            for (auto start = values.begin(); start != values.end(); start += width) {
                std::span row(start, width);
                float largest = std::ranges::max(row), total = 0;
                for (float &value : row) total += value = std::exp(value - largest);
                for (float &value : row) value /= total;
            }
        });
    });
}
DEFINE_LAUNCH(aclnnSoftmax)

// Its page lists only the 910B, but its source has a list of types for the older chips too.
extern "C" int aclnnExpGetWorkspaceSize(const aclTensor *self, aclTensor *result, uint64_t *size,
                                        aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        return changing(self, result, Results::InPlace, [](Floats &values) {
            for (float &value : values) value = std::exp(value);
        });
    });
}
DEFINE_LAUNCH(aclnnExp)

extern "C" int aclnnSoftplusGetWorkspaceSize(const aclTensor *self, const aclScalar *beta_scalar,
                                             const aclScalar *threshold_scalar, aclTensor *result,
                                             uint64_t *size, aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        float beta = acl_scalars.get(beta_scalar)->value;
        float threshold = acl_scalars.get(threshold_scalar)->value;
        return changing(self, result, Results::InPlace, [=](Floats &values) {
            for (float &x : values) {
                if (beta * x <= threshold) x = std::log(1 + std::exp(beta * x)) / beta;
            }
        });
    });
}
DEFINE_LAUNCH(aclnnSoftplus)

extern "C" int aclnnCumsumGetWorkspaceSize(const aclTensor *self, int64_t dim, Type type,
                                           aclTensor *result, uint64_t *size,
                                           aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        Tensor x = described(self, "self").view;
        ACCEPT(dim == -1 || dim == x.rank() - 1, "the stand-in takes only the last dimension");
        ACCEPT(type == F32 && x.type == F32, "the stand-in adds up only f32");
        return changing(self, result, Results::Apart, [width = x.width()](Floats &values) {
            for (auto row = values.begin(); row != values.end(); row += width) {
                std::partial_sum(row, row + width, row);
            }
        });
    });
}
DEFINE_LAUNCH(aclnnCumsum)
