// PagedAttention: decodes, which may have a mask and a latent or an int8 cache; and chunks.
#include <cmath>
#include <numeric>

#include "atb/cache.h"
#include "atb/heads.h"
#include "atb/tiling.h"

namespace atb {

namespace infer {
struct PagedAttentionParam {
    int32_t heads;
    float scale;
    int32_t kv_heads;
    enum : int32_t { NO_MASK = 0, MASK_BY_SEQUENCE = 1, MASK_BY_ROW = 3, FIXED_MASK = 5 } mask_type;
    uint8_t has_run_status;
    enum : int32_t { FLOATS, INT8_CACHE } quant_type;
    Type result_type;
    uint8_t has_quant_offset;
    int32_t compress_type, several_queries, scale_type, layout;
    uint32_t latent_size;
    float query_scale;
    uint8_t reserved[64];
};
static_assert(sizeof(PagedAttentionParam) == 120);
}  // namespace infer

namespace {

constexpr int64_t FIXED_MASK_SIDE = 2048;

// An int8 cache is widened as (number + offset) × scale, with both for each channel.
struct Descale {
    Operand scales;
    std::optional<Operand> offsets;

    void apply(Floats &rows, Type type) const {
        Floats factors = scales.floats(), terms(factors.size());
        if (offsets) std::ranges::copy(offsets->integers(), terms.begin());
        for (size_t start = 0; start < rows.size(); start += factors.size()) {
            for (size_t i = 0; i < factors.size(); i++)
                rows[start + i] = (rows[start + i] + terms[i]) * factors[i];
        }
        round_to(type, rows);
    }
};

struct Paged {
    Heads heads;
    Operand q, y;
    BlockTable sequences;
    // With a latent cache these are one, and a value is the start of its key.
    Cache keys, values;
    bool is_latent;
    std::optional<Descale> key_descale, value_descale;
    // That of the first decode. The others follow it.
    std::optional<Mask> decode_mask;
    // The rest is for chunks.
    std::vector<int32_t> query_lengths;
    std::optional<Mask> mask;
    bool mask_is_fixed;

    void check() const {
        // The kernel finds a row of an int8 cache by an offset of 32 bits.
        int64_t reachable = key_descale ? (1l << 32) / (keys.block * keys.channels) : keys.blocks;
        sequences.check(keys.block, std::min(keys.blocks, reachable));
        auto contexts = sequences.context_lengths();
        for (size_t i = 0; i < contexts.size(); i++) {
            int64_t length = contexts[i];
            REQUIRE(!mask || length >= query_lengths[i], RT_KERNEL_FAULT,
                    "sequence %zu has %d queries and %ld keys", i, query_lengths[i], length);
            REQUIRE(!mask || mask_is_fixed || length <= mask->width, RT_KERNEL_FAULT,
                    "the mask is too narrow for %ld keys", length);
            REQUIRE(!decode_mask || length <= decode_mask->width, RT_KERNEL_FAULT,
                    "the mask is too narrow for %ld keys", length);
        }
    }

    // The fixed mask is a causal square that slides along the diagonal. Its first row has the keys
    // after a query, and its last row has those before.
    void read_fixed_mask(const uint8_t *data, int64_t position, int64_t length, float *to) const {
        constexpr int64_t LAST = FIXED_MASK_SIDE - 1;
        float after[FIXED_MASK_SIDE], before[FIXED_MASK_SIDE];
        mask->read(data, 0, FIXED_MASK_SIDE, after);
        mask->read(data, LAST, FIXED_MASK_SIDE, before);
        for (int64_t key = 0; key < length; key++) {
            int64_t ahead = std::clamp(key - position, -LAST, LAST);
            to[key] = ahead > 0 ? after[ahead] : before[LAST + ahead];
        }
    }

    Floats read(const Cache &cache, const std::optional<Descale> &descale, const int64_t *table_row,
                int64_t positions) const {
        Floats rows(positions * cache.channels);
        cache.read(table_row, positions, rows.data(), cache.channels);
        if (descale) descale->apply(rows, q.type);
        return rows;
    }

    void compute() const {
        Floats queries = q.floats(), results(queries.size(), NAN);
        const uint8_t *mask_data = mask ? mask->tensor.data() : nullptr;
        int64_t row = 0, chunk = 0, row_size = heads.query * heads.size;
        sequences.for_each(!mask, [&](const int64_t *table_row, std::vector<int64_t> lengths) {
            Sequence sequence{.queries = &queries[row * row_size],
                              .results = &results[row * row_size],
                              .lengths = lengths};
            if (mask) {
                int64_t count = query_lengths[chunk++], length = lengths[0];
                sequence.lengths.assign(count, length);
                sequence.mask = [=, this](int64_t query, float *to) {
                    if (!mask_is_fixed) return mask->read(mask_data, row + query, length, to);
                    read_fixed_mask(mask_data, length - count + query, length, to);
                };
            } else if (decode_mask) {
                sequence.mask = [&](int64_t query, float *to) {
                    Operand own = decode_mask->tensor;
                    own.address += (row + query) * own.bytes();
                    decode_mask->read(own.data(), 0, lengths[query], to);
                };
            }
            // A card reads whole tiles of 16 positions, so a cache that was never cleared gives
            // NaN.
            int64_t positions = sequence.positions = round_up(std::ranges::max(lengths), 16);
            Floats seen_keys = read(keys, key_descale, table_row, positions), seen_values;
            if (!is_latent) seen_values = read(values, value_descale, table_row, positions);
            sequence.keys = seen_keys.data();
            sequence.values = is_latent ? sequence.keys : seen_values.data();
            attend(heads, sequence);
            row += sequence.lengths.size();
        });
        for (int64_t head = 1; y.width() < heads.size && head < y.rows(); head++) {
            std::copy_n(&results[head * heads.size], y.width(), &results[head * y.width()]);
        }
        y.store(results);
    }
};

void check_paged_sizes(const Paged &call, bool is_chunk) {
    int64_t size = call.heads.size, block = call.keys.block;
    REQUIRE(!on_nz_chip() || size % 16 == 0, WRONG_DIMENSION, "a head must be a multiple of 16");
    if (on_nz_chip() || is_chunk || call.keys.tensor.type == I8) {
        REQUIRE(size <= 256 && size * block <= TILE, WRONG_DIMENSION,
                "a head has at most 256 numbers, and a block of one head at most 16,384");
    } else {
        REQUIRE(size <= 256 || (size <= 576 && block <= 128), WRONG_DIMENSION,
                "a head has at most 576 numbers, and above 256 a block has at most 128 positions");
    }
}

const char *paged_tiling_failure(const Paged &call) {
    int64_t size = call.heads.size, block = call.keys.block;
    if (block % 16 != 0) return "a block must be a multiple of 16";
    if (size * block > TILE && size <= 256 && size == call.y.width() &&
        !(size == 256 && block % 128 == 0)) {
        return "a block of one head has at most 16,384 numbers";
    }
    if (!call.mask) return "";
    if (call.query_lengths.size() > 2000) return "a call takes at most 2,000 chunks";
    if (block > 128) return "chunks need blocks of at most 128";
    if (call.heads.query > 256 || call.heads.query * size > TILE) {
        return "chunks have at most 256 heads, and 16,384 numbers in a row";
    }
    return "";
}

uint64_t paged_workspace(const Paged &call) {
    int64_t rows = call.q.dims[0], heads = call.heads.query, row = heads * call.heads.size;
    // The queries and the result pass through NZ form.
    if (on_nz_chip())
        return workspace_of({round_up(rows, 16) * row * 2, round_up(rows, 16) * row * 2});
    // A chunk of one query counts as a decode.
    int64_t size = call.heads.size;
    int64_t cores = cores_of_decodes({
        .count = call.mask ? std::ranges::count(call.query_lengths, 1) : rows,
        .heads = heads,
        .longest = std::ranges::max(*call.sequences.lengths.host),
        .block = call.keys.block,
        .most_heads_of_a_core = call.key_descale ? std::min<int64_t>(2048 / size, 128) : 32,
        .may_split_keys = size <= 256 && size == call.y.width(),
    });
    int64_t scores = cores * 65536 * 18, widened_cache = cores * 2048 * row;
    if (call.is_latent) return workspace_of({scores});
    auto partial_results = [&](int64_t numbers) { return cores * cores * numbers * 16 / 5; };
    return workspace_of({scores + partial_results(row) + partial_results(heads) + widened_cache});
}

void add_chunks(Paged &call, const Operand &mask, const Operand &query_lengths) {
    const Operand &lengths = call.sequences.lengths;
    require_shape(query_lengths, "the query lengths", lengths.dims);
    auto &counts = call.query_lengths = host_values(query_lengths, "the query lengths");
    int64_t rows = call.q.dims[0];
    REQUIRE(std::ranges::min(counts) > 0 && std::reduce(counts.begin(), counts.end(), 0l) == rows,
            WRONG_DIMENSION, "the query lengths must be positive, and add up to the rows");
    call.mask.emplace(mask);
    if (call.mask_is_fixed) {
        host_values(lengths, "the lengths");
        return require_shape(mask, "the fixed mask", {FIXED_MASK_SIDE, FIXED_MASK_SIDE});
    }
    REQUIRE(!on_nz_chip() || mask.format == NZ, KERNEL_CHECK_FAILED, "this chip needs an NZ mask");
    // An NZ kernel steps from strip to strip by the call's rows, whatever the mask's shape says.
    REQUIRE(on_nz_chip() ? call.mask->height == round_up(rows, 16) : call.mask->height >= rows,
            KERNEL_CHECK_FAILED, "the mask's rows do not fit the %ld queries", rows);
    REQUIRE(!lengths.host || std::ranges::max(*lengths.host) <= call.mask->width,
            KERNEL_CHECK_FAILED, "the mask is narrower than the longest sequence");
}

// An NZ kernel reads the first row of each sequence's tiles.
void add_decode_mask(Paged &call, Operand mask) {
    const Operand &lengths = call.sequences.lengths;
    int64_t rows = call.q.dims[0], keys = mask.dims[mask.rank() == 4 ? 1 : mask.rank() - 1];
    Dims dims = on_nz_chip() ? Dims{rows, keys, 16, 16} : Dims{rows, 1, keys};
    REQUIRE(mask.dims == dims && mask.format == (on_nz_chip() ? NZ : ND), KERNEL_CHECK_FAILED,
            "a decode's mask is ND [rows, 1, keys] on the 910B, else NZ [rows, keys / 16, 16, 16]");
    mask.dims = on_nz_chip() ? Dims{1, keys, 16, 16} : Dims{1, keys};
    call.decode_mask.emplace(mask);
    REQUIRE(!lengths.host || std::ranges::max(*lengths.host) <= call.decode_mask->width,
            KERNEL_CHECK_FAILED, "the mask is narrower than the longest sequence");
}

// They are the keys' scales, any offsets, and then the same for the values.
void add_descales(Paged &call, const Tensors &factors, const Kernel &kernel) {
    size_t each = factors.size() / 2;
    auto descale = [&](size_t first) {
        Descale found{factors[first]};
        if (each == 2) found.offsets = factors[first + 1];
        require_mix(found.scales.type == F32 && (!found.offsets || found.offsets->type == I32) &&
                        all_nd(factors),
                    kernel);
        return found;
    };
    call.key_descale = descale(0), call.value_descale = descale(each);
    for (const Operand &vector : factors) {
        REQUIRE(vector.dims == Dims{call.keys.channels}, KERNEL_CHECK_FAILED,
                "a scale or an offset must be [%ld], one for each channel", call.keys.channels);
    }
}

bool is_paged_mix(const Tensors &in, const Operand &y, bool is_int8) {
    Type type = y.type;
    bool fits = is_half(type) && in[0].type == type &&
                all_of_type({in[1], in[2]}, is_int8 ? I8 : type) && in[3].type == I32 &&
                in[4].type == I32 && all_nd({in[0], in[3], in[4], y}) &&
                in[1].format == in[2].format && (!is_int8 || in[1].format == ND);
    if (!fits || in.size() == 5) return fits;
    return in[5].type == type && (in.size() == 6 || in[6].type == I32) &&
           (on_nz_chip() ? type == F16 : all_nd(in));
}

Definition define_paged_attention(infer::PagedAttentionParam p) {
    require_zero(p.has_run_status, p.compress_type, p.scale_type, p.layout, p.query_scale,
                 p.reserved);
    Heads heads = heads_of(p.heads, p.kv_heads, p.scale);
    bool is_chunk = p.several_queries != 0, mask_is_fixed = p.mask_type == p.FIXED_MASK;
    REQUIRE(!is_chunk || !on(Chip::Ascend910), INVALID_PARAMETER, "the first 910 takes no chunks");
    REQUIRE(is_chunk ? p.several_queries == 1 && (p.mask_type == p.MASK_BY_ROW || mask_is_fixed)
                     : p.mask_type == p.NO_MASK || p.mask_type == p.MASK_BY_SEQUENCE,
            INVALID_PARAMETER,
            "the stand-in takes decodes with mask 0 or 1, and chunks with mask 3 or 5");
    bool is_latent = p.latent_size != 0, has_mask = p.mask_type != p.NO_MASK;
    REQUIRE(!is_latent || (on(Chip::Ascend910B) && p.kv_heads == 1 && p.latent_size <= 576),
            INVALID_PARAMETER, "mlaVHeadSize is at most 576, with one KV head, on the 910B");
    REQUIRE(!is_latent || !is_chunk, INVALID_PARAMETER, "the stand-in has no latent chunks");
    REQUIRE(!mask_is_fixed || (on(Chip::Ascend310P) && settings().version >= 901),
            INVALID_PARAMETER, "only the 310P has maskType 5, from CANN 9.1");
    bool is_int8 = p.quant_type == p.INT8_CACHE;
    REQUIRE(is_int8 || (p.quant_type == p.FLOATS && !p.has_quant_offset), INVALID_PARAMETER,
            "the stand-in takes quantType 0, or 1 with or without offsets");
    REQUIRE(!is_int8 || (on(Chip::Ascend910B) && !is_chunk && !is_latent), INVALID_PARAMETER,
            "quantType 1 is for decodes with two caches, on the 910B");
    uint32_t factor_count = !is_int8 ? 0 : p.has_quant_offset ? 4 : 2;
    auto plan = [=](Tensors in, const Tensors &out, Kernel &kernel) {
        Tensors factors(in.end() - factor_count, in.end());
        in.resize(in.size() - factor_count);
        if (is_latent) in.insert(in.begin() + 2, Operand(in[1]));
        const Operand &q = in[0], &table = in[3], &lengths = in[4];
        require_mix(is_paged_mix(in, out[0], is_int8), kernel);
        REQUIRE(q.rank() == 3 && table.rank() == 2 && lengths.rank() == 1, WRONG_RANK,
                "the queries, the table and the lengths have 3, 2 and 1 dimensions");
        int64_t size = q.width();
        auto call = std::make_shared<Paged>(
            Heads{heads.query, heads.kv, size, heads.scale}, q, out[0], BlockTable{table, lengths},
            Cache(in[1], heads.kv, size), Cache(in[2], heads.kv, size), is_latent);
        call->mask_is_fixed = mask_is_fixed;
        check_paged_sizes(*call, is_chunk);
        require_shape(q, "the queries", {q.dims[0], heads.query, size});
        require_shape(in[2], "the values", in[1].dims);
        REQUIRE(p.latent_size <= size, WRONG_DIMENSION, "mlaVHeadSize is more than a key");
        REQUIRE(!is_latent || table.rows() <= 8192, WRONG_DIMENSION,
                "a latent call takes at most 8,192 decodes");
        require_shape(out[0], "the result",
                      {q.dims[0], heads.query, is_latent ? p.latent_size : size});
        if (!is_chunk) require_shape(lengths, "the lengths", {q.dims[0]});
        REQUIRE(table.rows() >= lengths.width(), WRONG_DIMENSION, "the table has too few rows");
        if (!on_nz_chip()) host_values(lengths, "the lengths");
        if (is_int8) add_descales(*call, factors, kernel);
        if (is_chunk) {
            add_chunks(*call, in[5], in[6]);
            kernel.inputs.pop_back();
        } else if (has_mask) {
            add_decode_mask(*call, in[5]);
        }
        if (!on_nz_chip()) kernel.inputs.erase(kernel.inputs.begin() + 4 - is_latent);
        kernel.tiling_failure = paged_tiling_failure(*call);
        kernel.workspace = paged_workspace(*call);
        kernel.check = [call] { call->check(); };
        kernel.compute = [call] { call->compute(); };
    };
    return {5u + has_mask + is_chunk - is_latent + factor_count, 1, plan};
}

}  // namespace

template <>
Status CreateOperation(const infer::PagedAttentionParam &p, Operation **operation) {
    const char *name = p.several_queries ? "PagedAttention.chunk"
                       : p.latent_size   ? "PagedAttention.latent"
                       : p.quant_type    ? "PagedAttention.int8"
                       : p.mask_type     ? "PagedAttention.masked"
                                         : "PagedAttention.decode";
    return create(name, p, operation, define_paged_attention);
}

}  // namespace atb
