// ReshapeAndCache, which writes rows of keys and values to their slots.
#include "atb/cache.h"

namespace atb {

namespace infer {
struct ReshapeAndCacheParam {
    int32_t compress_type, cache_config;
    uint8_t reserved[16];
};
static_assert(sizeof(ReshapeAndCacheParam) == 24);
}  // namespace infer

namespace {

void plan_write(const Tensors &in, const Tensors &out, Kernel &kernel) {
    const Operand &k = in[0], &v = in[1], &slots = in[4];
    Tensors caches{in[2], in[3], out[0], out[1]};
    bool in_chips_format =
        std::ranges::count(caches, on_nz_chip() ? NZ : ND, &Operand::format) == 4;
    require_mix(is_half(k.type) && v.type == k.type && all_of_type(caches, k.type) &&
                    slots.type == I32 && in_chips_format && all_nd({k, v, slots}),
                kernel);
    REQUIRE(k.rank() == 3, WRONG_RANK, "the keys are [rows, heads, size]");
    require_shape(v, "the values", k.dims);
    require_shape(slots, "the slots", {k.dims[0]});
    Cache keys(in[2], k.dims[1], k.dims[2]), values(in[3], k.dims[1], k.dims[2]);
    for (const Operand &cache : caches) require_shape(cache, "each cache", in[2].dims);
    REQUIRE(!on_nz_chip() || keys.block % 16 == 0, WRONG_DIMENSION, "a block is a multiple of 16");
    kernel.results = Results::Updates;
    kernel.check = [=] {
        for (int64_t slot : slots.integers()) {
            REQUIRE(slot < keys.blocks * keys.block, RT_KERNEL_FAULT,
                    "slot %ld is outside the cache", slot);
        }
    };
    kernel.compute = [=] {
        auto *key = reinterpret_cast<const uint16_t *>(k.data());
        auto *value = reinterpret_cast<const uint16_t *>(v.data());
        for (int64_t slot : slots.integers()) {
            if (slot >= 0) keys.write(slot, key), values.write(slot, value);
            key += keys.channels, value += keys.channels;
        }
    };
}

Definition define_write(infer::ReshapeAndCacheParam p) {
    require_zero(p.compress_type, p.reserved);
    REQUIRE(p.cache_config == 0 || (p.cache_config == 2 && on_nz_chip()), INVALID_PARAMETER,
            "the stand-in takes kvCacheCfg 0, or 2 on an NZ chip");
    return {5, 2, plan_write};
}

}  // namespace

template <>
Status CreateOperation(const infer::ReshapeAndCacheParam &p, Operation **operation) {
    return create("ReshapeAndCache", p, operation, define_write);
}

}  // namespace atb
