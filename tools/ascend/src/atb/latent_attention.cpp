// MultiLatentAttention: decodes over an int8 latent, beside a rotary part of 16 bits.
#include <cmath>

#include "atb/cache.h"
#include "atb/tiling.h"

namespace atb {

namespace infer {
struct MultiLatentAttentionParam {
    int32_t heads;
    float scale;
    int32_t kv_heads, mask_type, calc_type;
    enum : uint8_t { INT8_NZ = 2 } cache_mode;
    // Versions before 8.3 reserve these bytes too.
    uint8_t padding[3];
    uint32_t window;
    int32_t mask_status_type;
    uint8_t reserved[32];
};
static_assert(sizeof(MultiLatentAttentionParam) == 64);
}  // namespace infer

namespace {

constexpr int64_t LATENT = 512, ROTARY = 64, LATENT_KEY = LATENT + ROTARY, LATENT_BLOCK = 128;

struct LatentDecodes {
    Heads heads;
    Operand q, q_rotary, score_scales, result_scales, y;
    Cache latents, rotary;
    BlockTable sequences;

    // Only the int8 part of a score is scaled for its head.
    Floats whole_queries() const {
        Floats whole = q.floats(), turned = q_rotary.floats(), scales = score_scales.floats();
        Floats queries(q.rows() * LATENT_KEY);
        for (int64_t head = 0; head < q.rows(); head++) {
            float *query = &queries[head * LATENT_KEY], scale = scales[head % heads.query];
            for (int64_t i = 0; i < LATENT; i++) query[i] = whole[head * LATENT + i] * scale;
            std::copy_n(&turned[head * ROTARY], ROTARY, query + LATENT);
        }
        return queries;
    }

    void operator()() const {
        Floats queries = whole_queries(), results(queries.size(), NAN);
        // The kernel for 128 heads takes four blocks at a time.
        int64_t done = 0, run = (heads.query == 128 ? 4 : 1) * LATENT_BLOCK;
        sequences.for_each(true, [&](const int64_t *table_row, std::vector<int64_t> lengths) {
            int64_t positions = std::ranges::max(lengths);
            Floats keys(positions * LATENT_KEY);
            latents.read(table_row, positions, keys.data(), LATENT_KEY);
            rotary.read(table_row, positions, keys.data() + LATENT, LATENT_KEY);
            attend(heads, {&queries[done], keys.data(), keys.data(), &results[done], lengths,
                           positions, nullptr, run});
            done += lengths.size() * heads.query * LATENT_KEY;
        });
        Floats scales = result_scales.floats();
        for (int64_t head = 0; head < y.rows(); head++) {
            const float *mixed = &results[head * LATENT_KEY], scale = scales[head % heads.query];
            for (int64_t i = 0; i < LATENT; i++) results[head * LATENT + i] = mixed[i] * scale;
        }
        y.store(results);
    }
};

uint64_t latent_workspace(int64_t heads, const std::vector<int32_t> &lengths) {
    int64_t buffer = MATRIX_CORES * 65536 * sizeof(float);
    if (heads < 128) return 6 * buffer;
    // With 128 heads, the long decodes of a last round are split among the cores that it leaves.
    int64_t last = lengths.size() % MATRIX_CORES;
    bool splits = last > 0 && MATRIX_CORES / last > 1 && std::ranges::min(lengths) >= 2048;
    int64_t parts = splits ? MATRIX_CORES / last * last : 0;
    return 8 * buffer + parts * (65536 * 8 + heads * 64);
}

Definition define_latent_attention(infer::MultiLatentAttentionParam p) {
    REQUIRE(on(Chip::Ascend910B), INVALID_PARAMETER, "only the 910B has MultiLatentAttention");
    require_zero(p.mask_type, p.calc_type, p.padding, p.window, p.mask_status_type, p.reserved);
    REQUIRE(p.cache_mode == p.INT8_NZ, INVALID_PARAMETER, "the stand-in has only cacheMode 2");
    REQUIRE(p.scale > 0 && p.scale <= 1, INVALID_PARAMETER, "qkScale is not above 0 and up to 1");
    auto allowed = {8, 16, 32, 64, 128};
    REQUIRE(std::ranges::count(allowed, p.heads) && p.kv_heads == 1, INVALID_PARAMETER,
            "it takes 8, 16, 32, 64 or 128 heads and one KV head, not %d and %d", p.heads,
            p.kv_heads);
    REQUIRE(p.heads < 128 || settings().version >= 802, INVALID_PARAMETER,
            "an int8 cache takes 128 heads from CANN 8.2");
    auto plan = [p](const Tensors &in, const Tensors &out, Kernel &kernel) {
        const Operand &q = in[0], &q_rotary = in[1], &latents = in[2], &rotary = in[3];
        const Operand &table = in[4], &lengths = in[5], &y = out[0];
        require_mix(all_of_type({q, latents}, I8) && is_half(y.type) &&
                        all_of_type({q_rotary, rotary}, y.type) &&
                        all_of_type({table, lengths}, I32) && all_of_type({in[6], in[7]}, F32) &&
                        latents.format == NZ && rotary.format == NZ &&
                        all_nd({q, q_rotary, table, lengths, in[6], in[7], y}),
                    kernel);
        REQUIRE(q.rank() == 3 && table.rank() == 2 && lengths.rank() == 1, WRONG_RANK,
                "the queries, the table and the lengths have 3, 2 and 1 dimensions");
        int64_t rows = q.dims[0], heads = p.heads;
        REQUIRE(rows <= 8192, WRONG_DIMENSION, "a call takes at most 8,192 decodes");
        require_shape(q, "the queries", {rows, heads, LATENT});
        require_shape(q_rotary, "the queries' rotary part", {rows, heads, ROTARY});
        require_shape(table, "the table", {rows, table.width()});
        require_shape(lengths, "the lengths", {rows});
        // ATB checks none of these three.
        require_shape(in[6], "qkDescale", {heads});
        require_shape(in[7], "pvDescale", {heads});
        require_shape(y, "the result", q.dims);
        LatentDecodes call{{heads, 1, LATENT_KEY, p.scale},
                           q,
                           q_rotary,
                           in[6],
                           in[7],
                           y,
                           Cache(latents, 1, LATENT, NZ),
                           Cache(rotary, 1, ROTARY, NZ),
                           {table, lengths}};
        int64_t blocks = call.latents.blocks;
        REQUIRE(call.latents.block == LATENT_BLOCK && call.rotary.block == LATENT_BLOCK &&
                    call.rotary.blocks == blocks,
                WRONG_DIMENSION, "both caches must have equally many blocks, of 128 positions");
        kernel.workspace = latent_workspace(heads, host_values(lengths, "the lengths"));
        kernel.inputs.erase(kernel.inputs.begin() + 5);
        kernel.check = [blocks, sequences = call.sequences] {
            sequences.check(LATENT_BLOCK, blocks);
        };
        kernel.compute = std::move(call);
    };
    return {8, 1, plan};
}

}  // namespace

template <>
Status CreateOperation(const infer::MultiLatentAttentionParam &p, Operation **operation) {
    return create("MultiLatentAttention", p, operation, define_latent_attention);
}

}  // namespace atb
