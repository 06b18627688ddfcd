// ArgMax and Topk, along the last dimension; and Max and Min, of a whole tensor.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "opapi/arguments.h"
#include "opapi/executor.h"

using namespace standin;

namespace {

// Rows that may lie further apart than they are wide, as logits with a padded vocabulary do.
struct Rows {
    Tensor view;
    int64_t stride;

    Rows(const aclTensor *handle, int64_t dim) {
        aclTensor tensor = described(handle, "x");
        view = tensor.view;
        ACCEPT(is_float(view.type) && view.format == ND, "x cannot be %s", view.text().c_str());
        ACCEPT(dim == -1 || dim == view.rank() - 1, "the stand-in takes only the last dimension");
        stride = view.rows() > 1 ? tensor.strides[view.rank() - 2] : view.width();
        Dims padded = view.dims;
        padded.back() = stride;
        ACCEPT(stride >= view.width() && is_contiguous(padded, tensor.strides),
               "the stand-in takes only evenly spaced rows");
    }

    Tensor span() const {
        if (stride == view.width()) return view;
        return {view.type, ND, {(view.rows() - 1) * stride + view.width()}, view.address};
    }

    // Rows with gaps are first copied together.
    uint64_t workspace() const { return stride == view.width() ? 0 : view.bytes(); }

    Floats row(int64_t index) const {
        Address start = view.address + index * stride * size_of(view.type);
        return Tensor{view.type, ND, {view.width()}, start}.floats();
    }

    Dims with_width(int64_t width) const {
        Dims dims = view.dims;
        dims.back() = width;
        return dims;
    }
};

// NaN counts as the largest number, as in torch.
bool is_below(float a, float b) { return a < b || (std::isnan(b) && !std::isnan(a)); }

Kernel extreme_of(const aclTensor *input, const aclTensor *result, bool largest) {
    View x = strided(input, "self");
    ACCEPT(x.is_contiguous(), "the stand-in takes only a contiguous tensor");
    View y = result_of(result, x.tensor.type, {1});
    Kernel kernel{{x.span()}, {y.span()}};
    kernel.compute = [=] {
        y.store({extreme(x.tensor.type, x.tensor.data(), x.tensor.elements(), largest)});
    };
    return kernel;
}

}  // namespace

extern "C" int aclnnMaxGetWorkspaceSize(const aclTensor *input, aclTensor *result, uint64_t *size,
                                        aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] { return extreme_of(input, result, true); });
}
DEFINE_LAUNCH(aclnnMax)

extern "C" int aclnnMinGetWorkspaceSize(const aclTensor *input, aclTensor *result, uint64_t *size,
                                        aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] { return extreme_of(input, result, false); });
}
DEFINE_LAUNCH(aclnnMin)

extern "C" int aclnnAmaxGetWorkspaceSize(const aclTensor *input, const aclIntArray *axes, bool keep,
                                         aclTensor *result, uint64_t *size,
                                         aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        Dims dims = acl_int_arrays.get(axes)->values;
        ACCEPT(dims.size() == 1 && keep, "the stand-in takes only one dimension, and keeps it");
        Rows x(input, dims[0]);
        Tensor out = dense(result, "out", x.view.type, {x.with_width(1)});
        auto compute = [=] {
            Floats largest;
            for (int64_t index = 0; index < x.view.rows(); index++) {
                Floats row = x.row(index);
                largest.push_back(extreme(F32, row.data(), row.size(), true));
            }
            out.store(largest);
        };
        return Kernel{{x.span()}, {out}, x.workspace(), Results::Apart, {}, compute};
    });
}
DEFINE_LAUNCH(aclnnAmax)

extern "C" int aclnnArgMaxGetWorkspaceSize(const aclTensor *input, int64_t dim, bool keep,
                                           aclTensor *result, uint64_t *size,
                                           aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        Rows x(input, dim);
        Dims shape = x.with_width(1);
        if (!keep && shape.size() > 1) shape.pop_back();
        Tensor out = dense(result, "out", dense(result, "out").type == I32 ? I32 : I64, {shape});
        auto compute = [=] {
            std::vector<int64_t> best;
            for (int64_t index = 0; index < x.view.rows(); index++) {
                Floats row = x.row(index);
                auto below = [](float a, float b) { return is_below(a, b); };
                best.push_back(std::max_element(row.begin(), row.end(), below) - row.begin());
            }
            out.store(best);
        };
        return Kernel{{x.span()}, {out}, x.workspace(), Results::Apart, {}, compute};
    });
}
DEFINE_LAUNCH(aclnnArgMax)

extern "C" int aclnnTopkGetWorkspaceSize(const aclTensor *input, int64_t k, int64_t dim,
                                         bool largest, bool sorted, aclTensor *values_out,
                                         aclTensor *indices_out, uint64_t *size,
                                         aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        Rows x(input, dim);
        ACCEPT(k > 0 && k <= x.view.width(), "k is %ld, for rows of %ld", k, x.view.width());
        ACCEPT(sorted, "only sorted results are supported");
        Tensor values = dense(values_out, "values", x.view.type, {x.with_width(k)});
        Tensor indices = dense(indices_out, "indices", I64, {x.with_width(k)});
        auto compute = [=] {
            Floats best;
            std::vector<int64_t> places, order(x.view.width());
            for (int64_t index = 0; index < x.view.rows(); index++) {
                Floats row = x.row(index);
                // No order is promised among equals, so they come in the less convenient one.
                auto comes_first = [&](int64_t a, int64_t b) {
                    if (is_below(row[a], row[b])) return !largest;
                    return is_below(row[b], row[a]) ? largest : a > b;
                };
                std::iota(order.begin(), order.end(), 0);
                std::partial_sort(order.begin(), order.begin() + k, order.end(), comes_first);
                for (int64_t i = 0; i < k; i++) best.push_back(row[places.emplace_back(order[i])]);
            }
            values.store(best);
            indices.store(places);
        };
        return Kernel{{x.span()}, {values, indices}, x.workspace(), Results::Apart, {}, compute};
    });
}
DEFINE_LAUNCH(aclnnTopk)
