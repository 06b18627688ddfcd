// SelfAttention within segments that lie end to end, with a mask or without.
#include <cmath>
#include <numeric>

#include "atb/heads.h"
#include "atb/tiling.h"
#include "core/report.h"

namespace atb {

namespace infer {
struct SelfAttentionParam {
    int32_t quant_type;
    Type result_type;
    int32_t heads, kv_heads;
    float query_scale, scale;
    uint8_t has_run_status;
    int32_t mask_is_causal, calc_type, high_precision, clamp_type;
    float clamp_min, clamp_max;
    int32_t mask_type, cache_config, scale_type, layout, latent_size;
    uint8_t cache_type;
    int32_t window;
    uint8_t reserved[64];
};
static_assert(sizeof(SelfAttentionParam) == 144);
}  // namespace infer

namespace {

// A causal mask of this side is taken to repeat along the diagonal.
constexpr int64_t REPEATING_SIDE = 128;

struct Segments {
    Heads heads;
    Operand q, k, v, y;
    std::vector<int32_t> lengths;
    std::optional<Mask> mask;
    bool mask_repeats;
    // For the 910B's kernel with f32 scores, a 1 hides a key. The others add the mask as it is.
    float mask_factor;

    void read_mask(const uint8_t *data, int64_t query, int64_t length, float *to) const {
        int64_t first = mask_repeats ? query / REPEATING_SIDE * REPEATING_SIDE : 0;
        int64_t end = std::min(length, first + mask->width);
        std::fill(to, to + first, 0);
        mask->read(data, query - first, end - first, to + first);
        for (int64_t key = first; key < end; key++) to[key] *= mask_factor;
        std::fill(to + end, to + length, -INFINITY);
    }

    void operator()() const {
        Floats queries = q.floats(), keys = k.floats(), values = v.floats();
        Floats results(queries.size(), NAN);
        const uint8_t *mask_data = mask ? mask->tensor.data() : nullptr;
        int64_t row = 0;
        for (int64_t length : lengths) {
            int64_t at = row * heads.query * heads.size, kv_at = row * heads.kv * heads.size;
            Sequence sequence{&queries[at],
                              &keys[kv_at],
                              &values[kv_at],
                              &results[at],
                              std::vector<int64_t>(length, length),
                              length};
            if (mask) {
                sequence.mask = [&](int64_t query, float *to) {
                    read_mask(mask_data, query, length, to);
                };
            }
            attend(heads, sequence);
            row += length;
        }
        y.store(results);
    }
};

void add_mask(const infer::SelfAttentionParam &p, const Operand &tensor, Segments &call) {
    const Mask &mask = call.mask.emplace(tensor);
    call.mask_repeats =
        p.mask_is_causal && mask.height == REPEATING_SIDE && mask.width == REPEATING_SIDE;
    REQUIRE(mask.height == mask.width, KERNEL_CHECK_FAILED,
            "the stand-in takes only a square mask");
    REQUIRE(call.mask_repeats || std::ranges::max(call.lengths) <= mask.width, KERNEL_CHECK_FAILED,
            "the mask is smaller than the longest segment");
    bool keeps_scores_in_f32 = tensor.type == BF16 || (p.high_precision && !on_nz_chip());
    call.mask_factor = keeps_scores_in_f32 ? -3e38f : 1;
}

uint64_t segments_workspace(const Segments &call) {
    if (!on_nz_chip()) return cores_of_segments(call.heads, call.lengths) * 9 * MIB;
    // Every tensor passes through NZ form.
    int64_t head = round_up(call.q.dims[0], 16) * call.heads.size * 2;
    int64_t queries = head * call.heads.query, keys = head * call.heads.kv;
    bool converts_mask = call.mask && call.mask->tensor.format == ND;
    int64_t side = converts_mask ? round_up(call.mask->width, 16) : 0;
    return workspace_of({queries, keys, keys, queries, side * side * 2});
}

Definition define_self_attention(infer::SelfAttentionParam p) {
    require_zero(p.quant_type, p.has_run_status, p.clamp_type, p.cache_config, p.scale_type,
                 p.layout, p.latent_size, p.cache_type, p.window, p.reserved);
    Heads heads = heads_of(p.heads, p.kv_heads, p.scale);
    REQUIRE(p.calc_type == 3 && p.query_scale == 1 && uint32_t(p.mask_type) <= 1 &&
                uint32_t(p.high_precision) <= 1,
            INVALID_PARAMETER,
            "the stand-in takes calcType 3, qScale 1, and mask and kernel 0 or 1");
    REQUIRE(p.mask_type || !p.mask_is_causal, INVALID_PARAMETER, "isTriuMask needs a mask");
    auto plan = [=](const Tensors &in, const Tensors &out, Kernel &kernel) {
        const Operand &q = in[0], &k = in[1], &v = in[2], &lengths = in.back(), &y = out[0];
        bool mask_fits =
            !p.mask_type || (in[3].type == q.type && (in[3].format == ND || on_nz_chip()));
        require_mix(is_half(q.type) && all_of_type({k, v, y}, q.type) && lengths.type == I32 &&
                        all_nd({q, k, v, lengths, y}) && mask_fits,
                    kernel);
        REQUIRE(q.rank() == 3 && lengths.rank() == 1, WRONG_SIZE,
                "the stand-in takes [rows, heads, size], and a vector of lengths");
        int64_t rows = q.dims[0], size = q.width();
        require_shape(q, "the queries", {rows, heads.query, size});
        require_shape(k, "the keys", {rows, heads.kv, size});
        require_shape(v, "the values", k.dims);
        require_shape(y, "the result", q.dims);
        REQUIRE(size <= 256 && (!on_nz_chip() || size % 16 == 0), WRONG_DIMENSION,
                "a head has at most 256 numbers, and on an NZ chip a multiple of 16");
        Segments call{{heads.query, heads.kv, size, heads.scale}, q, k, v, y,
                      host_values(lengths, "the lengths")};
        REQUIRE(std::ranges::min(call.lengths) > 0 &&
                    std::reduce(call.lengths.begin(), call.lengths.end(), 0l) <= rows,
                WRONG_DIMENSION,
                "the lengths must be positive, and add up to no more than the rows");
        if (p.mask_type) add_mask(p, in[3], call);
        raise_count("most_segments", call.lengths.size());
        if (on_nz_chip() && call.lengths.size() > 2000) {
            kernel.tiling_failure = "a call takes at most 2,000 segments";
        }
        kernel.inputs.pop_back();
        kernel.workspace = segments_workspace(call);
        kernel.compute = std::move(call);
    };
    return {p.mask_type ? 5u : 4u, 1, plan};
}

}  // namespace

template <>
Status CreateOperation(const infer::SelfAttentionParam &p, Operation **operation) {
    const char *name = p.mask_type ? "SelfAttention.masked" : "SelfAttention.segments";
    return create(name, p, operation, define_self_attention);
}

}  // namespace atb
