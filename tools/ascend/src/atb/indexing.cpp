// Gather and IndexAdd.
#include "atb/operation.h"

namespace atb {

namespace infer {
struct GatherParam {
    int64_t axis, batch_dims;
    uint8_t reserved[16];
};
static_assert(sizeof(GatherParam) == 32);

struct IndexAddParam {
    int32_t kind;
    int64_t axis;
    uint8_t reserved[16];
};
static_assert(sizeof(IndexAddParam) == 32);
}  // namespace infer

namespace {

std::function<void()> index_check(const Operand &indices, int64_t count) {
    return [=] {
        for (int64_t index : indices.integers()) {
            REQUIRE(index >= 0 && index < count, RT_KERNEL_FAULT, "index %ld is not below %ld",
                    index, count);
        }
    };
}

Definition define_gather(infer::GatherParam p) {
    require_zero(p.batch_dims, p.reserved);
    REQUIRE(p.axis >= 0, INVALID_PARAMETER, "the axis cannot be negative");
    auto plan = [axis = p.axis](const Tensors &in, const Tensors &out, Kernel &kernel) {
        const Operand &x = in[0], &indices = in[1], &y = out[0];
        bool are_indices = indices.type == I32 || indices.type == U32 || indices.type == I64;
        require_mix(x.type != I8 && x.type != U64 && y.type == x.type && are_indices &&
                        all_nd(in) && all_nd(out),
                    kernel);
        REQUIRE(axis < x.rank(), INVALID_PARAMETER, "x has no axis %ld", axis);
        Dims shape = x.dims;
        shape.insert(shape.erase(shape.begin() + axis), indices.dims.begin(), indices.dims.end());
        require_shape(y, "the result", shape);
        kernel.check = index_check(indices, x.dims[axis]);
        kernel.compute = [=] {
            int64_t run = size_of(x.type);
            for (int inner = axis + 1; inner < x.rank(); inner++) run *= x.dims[inner];
            auto chosen = indices.integers();
            // `x` may be a whole cache, which would not fit in the host's memory.
            Address from = x.address, end = from + x.bytes();
            for (uint8_t *to = y.data(); from < end; from += x.dims[axis] * run) {
                for (int64_t index : chosen) copy_to_host(to, from + index * run, run), to += run;
            }
        };
    };
    return {2, 1, plan};
}

Definition define_index_add(infer::IndexAddParam p) {
    require_zero(p.axis, p.reserved);
    REQUIRE(p.kind == 1, INVALID_PARAMETER, "the stand-in has only indexType 1");
    auto plan = [](const Tensors &in, const Tensors &out, Kernel &kernel) {
        const Operand &x = in[0], &indices = in[1], &source = in[2], &alpha = in[3];
        require_mix(is_half(x.type) && all_of_type({source, alpha, out[0]}, x.type) &&
                        indices.type == I32 && all_nd(in) && all_nd(out),
                    kernel);
        REQUIRE(indices.rank() == 1, WRONG_SIZE, "the indices must be a vector");
        Dims shape = x.dims;
        shape[0] = indices.width();
        require_shape(source, "the source", shape);
        require_shape(alpha, "alpha", {1});
        require_shape(out[0], "the result", x.dims);
        kernel.results = Results::Updates;
        kernel.check = index_check(indices, x.dims[0]);
        kernel.compute = [=] {
            int64_t width = x.elements() / x.dims[0];
            Floats added = source.floats();
            const float *more = added.data(), factor = alpha.floats()[0];
            for (int64_t index : indices.integers()) {
                Operand row{x.type, ND, {width}, x.address + index * width * size_of(x.type)};
                Floats values = row.floats();
                for (float &value : values) value += factor * *more++;
                row.store(values);
            }
        };
    };
    return {4, 1, plan};
}

}  // namespace

template <>
Status CreateOperation(const infer::GatherParam &p, Operation **operation) {
    return create("Gather", p, operation, define_gather);
}

template <>
Status CreateOperation(const infer::IndexAddParam &p, Operation **operation) {
    return create("IndexAdd", p, operation, define_index_add);
}

}  // namespace atb
