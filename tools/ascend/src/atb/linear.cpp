// Linear: floats, which may be added to an f32 sum; static int8; int8 with a scale for each row;
// and a weight for each head.
#include "atb/operation.h"
#include "atb/tiling.h"
#include "core/view.h"

namespace atb {

namespace infer {
struct LinearParam {
    uint8_t transpose_x, transpose_weight, has_bias;
    Type result_type;
    uint8_t accumulates, product_type, quant_mode;
    uint8_t reserved[21];

    bool is_int8() const { return result_type != UNDEFINED; }
    bool is_per_token() const { return quant_mode == 2; }
    bool is_by_head() const { return product_type == 1; }
};
static_assert(sizeof(LinearParam) == 32);
}  // namespace infer

namespace {

bool is_linear_mix(const infer::LinearParam &p, const Tensors &in, const Operand &y) {
    const Operand &x = in[0], &weight = in[1];
    for (const Operand &tensor : in) {
        if (&tensor != &weight && tensor.format != ND) return false;
    }
    if (y.format != ND || weight.type != x.type) return false;
    if (!p.is_int8()) {
        bool has_type = x.type == F16 || (x.type == BF16 && !on_nz_chip());
        bool bias_fits = !p.has_bias || in[2].type == x.type ||
                         (in[2].type == F32 && weight.format == ND && !on_nz_chip());
        if (p.accumulates) {
            return has_type && weight.format == ND && in[2].type == F32 && y.type == F32;
        }
        return has_type && bias_fits && y.type == x.type;
    }
    if (x.type != I8 || y.type != p.result_type) return false;
    if (p.is_per_token()) return weight.format == ND && in[2].type == F32 && in[3].type == F32;
    Type scale = in.back().type;
    bool wants_f32 = y.type == BF16 || on(Chip::Ascend910);
    return (!p.has_bias || in[2].type == I32) &&
           (wants_f32 ? scale == F32 : scale == I64 || scale == U64);
}

Weight linear_weight(const Operand &weight, bool by_output) {
    int64_t height = weight.dims[0], width = weight.width();
    if (weight.format == NZ && weight.rank() == 4) {
        REQUIRE(
            weight.dims[0] == 1 && weight.dims[2] % 16 == 0 && width == strip_width(weight.type),
            WRONG_DIMENSION, "an NZ weight is [1, strips, rows, strip], with rows in sixteens");
        height = weight.dims[2], width *= weight.dims[1];
    } else {
        REQUIRE(weight.rank() == 2, WRONG_RANK, "the stand-in takes no batch of weights");
    }
    return {weight.type,
            weight.format,
            weight.address,
            by_output ? height : width,
            by_output ? width : height,
            by_output};
}

uint64_t linear_workspace(const infer::LinearParam &p, const Tensors &in, const Weight &weight) {
    bool adds_bias_apart = p.has_bias && is_half(in[2].type);
    int64_t m = in[0].rows();
    int64_t rows = round_up(m, 16), result = rows * round_up(weight.n, 16);
    if (!on_nz_chip()) {
        if (p.result_type == BF16 || p.is_per_token()) return bytes_of_sum_tiles(m, weight);
        // The kernel that accumulates takes very wide rows only after they are transposed.
        if (p.accumulates && weight.k > 65535) return workspace_of({m * weight.k * 2});
        return workspace_of({adds_bias_apart ? m * weight.n * 2 : 0});
    }
    // The rows, the result and an ND weight all pass through NZ form.
    Weight converted = weight;
    converted.format = NZ;
    return workspace_of({rows * round_up(weight.k, strip_width(weight.type)) * size_of(weight.type),
                         result * 2, weight.format == ND ? converted.stored().bytes() : 0,
                         adds_bias_apart ? result * 2 : 0});
}

Floats linear_of_floats(const infer::LinearParam &p, const Tensors &in, const Weight &weight) {
    Floats y(in[0].rows() * weight.n);
    multiply(in[0].floats().data(), in[0].rows(), weight, y.data());
    if (p.accumulates) add_to_rows(y, in[2].floats());
    if (!p.has_bias) return y;
    // A bias of 16 bits is added by a second kernel, to the rounded product.
    if (in[2].type != F32) round_to(weight.type, y);
    add_to_rows(y, in[2].floats());
    return y;
}

Floats linear_of_int8(const infer::LinearParam &p, const Tensors &in, const Weight &weight) {
    Floats y(in[0].rows() * weight.n);
    multiply_int8(reinterpret_cast<const int8_t *>(in[0].data()), in[0].rows(), weight,
                  p.has_bias ? in[2].integers().data() : nullptr,
                  scales_in(in[2 + bool(p.has_bias)]).data(),
                  p.is_per_token() ? in[3].floats().data() : nullptr, y.data());
    return y;
}

// MATMUL_EIN_SUM: `x` is [m, heads, k], and each head has a weight of its own.
void plan_by_head(bool by_output, const Tensors &in, const Operand &y, Kernel &kernel) {
    const Operand &x = in[0], &weights = in[1];
    REQUIRE(x.rank() == 3 && weights.rank() == 3 && weights.format == ND, WRONG_RANK,
            "the stand-in takes x and ND weights of three dimensions");
    int64_t m = x.dims[0], heads = x.dims[1], k = x.width(), n = weights.dims[by_output ? 1 : 2];
    require_shape(weights, "the weights", by_output ? Dims{heads, n, k} : Dims{heads, k, n});
    require_shape(y, "the result", {m, heads, n});
    Weight first{weights.type, ND, weights.address, n, k, by_output};
    kernel.compute = [=] {
        auto rows_of = [&](const Operand &all, int64_t head) {
            Address start = all.address + head * all.width() * size_of(all.type);
            return View{{all.type, ND, {m, all.width()}, start}, {heads * all.width(), 1}};
        };
        Floats sums(m * n);
        for (int64_t head = 0; head < heads; head++) {
            multiply(rows_of(x, head).floats().data(), m, first.expert(head), sums.data());
            rows_of(y, head).store(sums);
        }
    };
}

void check_linear_parameters(const infer::LinearParam &p) {
    require_zero(p.transpose_x, p.reserved);
    REQUIRE(
        !p.accumulates || (on(Chip::Ascend910B) && !p.has_bias && !p.is_int8() && !p.is_by_head()),
        INVALID_PARAMETER, "enAccum is for floats with no bias, on the 910B");
    REQUIRE(p.product_type == 0 ||
                (p.is_by_head() && on(Chip::Ascend910B) && !p.has_bias && !p.is_int8()),
            INVALID_PARAMETER, "matmulType 1 is for floats with no bias, on the 910B");
    REQUIRE(!p.is_int8() || is_half(p.result_type), INVALID_PARAMETER, "outDataType is %d",
            p.result_type);
    REQUIRE(p.quant_mode == 0 || (p.is_int8() && p.quant_mode <= 2 && settings().version >= 802),
            INVALID_PARAMETER, "quantMode is for int8, from CANN 8.2");
    REQUIRE(!p.is_per_token() || !p.has_bias, INVALID_PARAMETER, "a per-token product has no bias");
    if (p.is_int8() && on_nz_chip()) {
        REQUIRE(p.result_type == F16 && p.has_bias && p.transpose_weight, INVALID_PARAMETER,
                "on this chip an int8 product needs a bias, transposeB and an f16 result");
    }
}

Definition define_linear(infer::LinearParam p) {
    check_linear_parameters(p);
    auto plan = [p](const Tensors &in, const Tensors &out, Kernel &kernel) {
        const Operand &x = in[0], &y = out[0];
        require_mix(is_linear_mix(p, in, y), kernel);
        if (p.is_by_head()) return plan_by_head(p.transpose_weight, in, y, kernel);
        REQUIRE(x.rank() == 2 || (x.rank() == 3 && !p.is_per_token()), WRONG_RANK,
                "x has the wrong rank");
        Weight weight = linear_weight(in[1], p.transpose_weight);
        REQUIRE(x.width() == weight.k, WRONG_DIMENSION, "x and the weight differ in width");
        Dims result = x.dims;
        result.back() = weight.n;
        require_shape(y, "the result", result);
        if (p.accumulates) {
            // The kernel adds to what is in the result's memory.
            require_shape(in[2], "the sum", result);
            REQUIRE(in[2].address == y.address, INVALID_PARAMETER, "the result is not the sum");
            kernel.results = Results::InPlace;
        } else if (p.is_per_token()) {
            require_shape(in[2], "the outputs' scale", {weight.n});
            require_shape(in[3], "the rows' scale", {x.rows()});
        } else {
            for (const Operand &vector : std::span(in).subspan(2)) {
                if (vector.dims != Dims{weight.n})
                    require_shape(vector, "a bias or scale", {1, weight.n});
            }
        }
        kernel.workspace = linear_workspace(p, in, weight);
        kernel.compute = [=] {
            y.store(p.is_int8() ? linear_of_int8(p, in, weight) : linear_of_floats(p, in, weight));
        };
    };
    return {2u + bool(p.has_bias) + bool(p.accumulates) + p.is_int8() + p.is_per_token(), 1, plan};
}

}  // namespace

template <>
Status CreateOperation(const infer::LinearParam &p, Operation **operation) {
    const char *name = p.is_per_token() ? "Linear.per_token"
                       : p.is_int8()    ? "Linear.int8"
                       : p.is_by_head() ? "Linear.by_head"
                       : p.accumulates  ? "Linear.accumulating"
                       : p.has_bias     ? "Linear.bias"
                                        : "Linear.float";
    return create(name, p, operation, define_linear);
}

}  // namespace atb
