// ReshapeAndCache, which writes rows of keys and values to their slots.
#include "atb/cache.h"

namespace atb {

namespace infer {
struct ReshapeAndCacheParam {
    int32_t compress_type;
    enum : int32_t { BOTH, KEYS_ONLY, BOTH_NZ } cache_config;
    uint8_t reserved[16];
};
static_assert(sizeof(ReshapeAndCacheParam) == 24);
}  // namespace infer

namespace {

// In NZ form only the 910B takes int8, and only as keys. Its two caches may then differ in type.
bool are_cache_types(Type keys, Type values, Format format) {
    if (format == ND) return keys == values && (is_half(keys) || keys == I8);
    return is_half(values) && (on_nz_chip() ? keys == values : is_half(keys) || keys == I8);
}

// The inputs are the rows for each cache, then those caches, and then the slots.
void plan_write(Format format, const Tensors &in, const Tensors &out, Kernel &kernel) {
    const Operand &k = in[0], &slots = in.back();
    Tensors rows(in.begin(), in.begin() + out.size()), caches(&in[out.size()], &slots);
    bool fits = are_cache_types(k.type, rows.back().type, format) && slots.type == I32 &&
                all_nd(rows) && slots.format == ND;
    for (size_t i = 0; i < rows.size(); i++) {
        fits &= all_of_type({caches[i], out[i]}, rows[i].type) && caches[i].format == format &&
                out[i].format == format;
    }
    require_mix(fits, kernel);
    REQUIRE(k.rank() == 3, WRONG_RANK, "the keys are [rows, heads, size]");
    require_shape(slots, "the slots", {k.dims[0]});
    std::vector<Cache> targets;
    for (size_t i = 0; i < rows.size(); i++) {
        int64_t size = on_nz_chip() ? k.width() : rows[i].width();
        require_shape(rows[i], "the values", {k.dims[0], k.dims[1], size});
        const Cache &cache = targets.emplace_back(caches[i], k.dims[1], size, format);
        require_shape(out[i], "a result", caches[i].dims);
        REQUIRE(cache.blocks == targets[0].blocks && cache.block == targets[0].block,
                WRONG_DIMENSION, "the caches differ in their blocks");
        if (format == NZ && size % cache.strip != 0)
            kernel.tiling_failure = "a head of an NZ cache must be a multiple of 32 bytes";
    }
    int64_t block = targets[0].block, positions = targets[0].blocks * block;
    REQUIRE(format == ND || block % 16 == 0, WRONG_DIMENSION, "a block is a multiple of 16");
    kernel.results = Results::Updates;
    kernel.check = [=] {
        for (int64_t slot : slots.integers()) {
            REQUIRE(slot < positions, RT_KERNEL_FAULT, "slot %ld is outside the cache", slot);
        }
    };
    kernel.compute = [=] {
        for (size_t i = 0; i < rows.size(); i++) {
            const uint8_t *row = rows[i].data();
            for (int64_t slot : slots.integers()) {
                if (slot >= 0) targets[i].write(slot, row);
                row += targets[i].bytes_of(targets[i].channels);
            }
        }
    };
}

Definition define_write(infer::ReshapeAndCacheParam p) {
    require_zero(p.compress_type, p.reserved);
    bool keys_only = p.cache_config == p.KEYS_ONLY;
    REQUIRE(uint32_t(p.cache_config) <= p.BOTH_NZ && !(keys_only && on_nz_chip()),
            INVALID_PARAMETER, "kvCacheCfg is 0 or 2, or on the 910B 1");
    uint32_t caches = keys_only ? 1 : 2;
    Format format = p.cache_config == p.BOTH_NZ ? NZ : cache_format();
    return {2 * caches + 1, caches, std::bind_front(plan_write, format)};
}

}  // namespace

template <>
Status CreateOperation(const infer::ReshapeAndCacheParam &p, Operation **operation) {
    return create("ReshapeAndCache", p, operation, define_write);
}

}  // namespace atb
