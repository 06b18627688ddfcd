#include "atb/tiling.h"

#include <algorithm>
#include <cmath>

#include "core/settings.h"

namespace atb {
namespace {

// A core's buffer for sums holds so many of 32 bits.
constexpr int64_t SUMS_OF_A_CORE = 32768;

struct SumTile {
    int64_t rows, columns;

    int64_t count(int64_t m, int64_t n) const { return ceil_div(m, rows) * ceil_div(n, columns); }
};

// ATB's measure of a tile. An operand counts only a fifth if what the cores read of it at once is
// more than the L2 cache holds.
float cost_of(SumTile tile, int64_t m, int64_t n, int64_t k) {
    int64_t across = ceil_div(n, tile.columns), cores = std::min(tile.count(m, n), MATRIX_CORES);
    int64_t rows = std::max<int64_t>(cores / across, 1) * tile.rows;
    int64_t columns = cores < across ? MATRIX_CORES * tile.columns : n;
    auto factor = [&](int64_t side) { return side * k * 2 > 192 * MIB ? 5.f : 1.f; };
    return 1 / (factor(rows) * tile.columns) + 1 / (factor(columns) * tile.rows);
}

// Its sides are powers of two. Of equal costs the first wins, with the result's longer side
// outermost.
SumTile cheapest_tile(int64_t m, int64_t n, int64_t k) {
    int64_t longer = std::max(m, n), shorter = std::min(m, n);
    int64_t step = 16 << int(std::ceil(std::log(ceil_div(shorter, 16))));
    SumTile best{16, 16};
    for (int64_t a = 16; a <= std::min<int64_t>(round_up(longer, 16), 512); a *= 2) {
        for (int64_t b = 16; b <= std::min<int64_t>(round_up(shorter, step), 512); b *= 2) {
            SumTile tile = m < n ? SumTile{b, a} : SumTile{a, b};
            bool fits = a * b <= SUMS_OF_A_CORE && tile.columns <= 256;
            if (fits && cost_of(tile, m, n, k) < cost_of(best, m, n, k)) best = tile;
        }
    }
    return best;
}

// One row of tiles is cut anew, if its last round would leave over a quarter of the cores idle.
SumTile balanced(SumTile tile, int64_t m, int64_t n) {
    if (m > tile.rows || tile.count(m, n) % MATRIX_CORES >= MATRIX_CORES * 3 / 4) return tile;
    int64_t rows = round_up(m, 16), share = ceil_div(n, MATRIX_CORES);
    int64_t rounds = ceil_div(share, std::min<int64_t>(SUMS_OF_A_CORE / rows, 256));
    int64_t columns = round_up(ceil_div(share, rounds), 16);
    return {rows, rows * columns < SUMS_OF_A_CORE && rows + columns < 512 ? columns : tile.columns};
}

}  // namespace

int64_t cores_of_decodes(const Decodes &decodes) {
    auto [count, heads, longest, block, most_heads, may_split_keys] = decodes;
    if (count == 0) return MATRIX_CORES;
    // The keys of a few long sequences are split among the cores, as are those of very few heads.
    bool are_long = longest >= MATRIX_CORES * 256 && count <= 16;
    int64_t parts = 1, sharing = ceil_div(MATRIX_CORES, count);
    if (may_split_keys && (are_long || count * heads < 16)) {
        int64_t blocks = ceil_div(std::max<int64_t>(longest, 1), block);
        parts = ceil_div(blocks, ceil_div(blocks, are_long ? MATRIX_CORES : sharing));
        sharing = count * parts < 18 ? ceil_div(MATRIX_CORES, count * parts) : 1;
    }
    int64_t heads_of_a_core = std::min(ceil_div(heads, sharing), most_heads);
    return std::min(MATRIX_CORES, count * parts * ceil_div(heads, heads_of_a_core));
}

int64_t cores_of_segments(const Heads &heads, const std::vector<int32_t> &lengths) {
    int64_t rows = std::min<int64_t>(128, TILE / round_up(heads.size, 16) / 16 * 16), tiles = 0;
    for (int64_t length : lengths) tiles += ceil_div(length, rows);
    return std::min(MATRIX_CORES, heads.query * tiles);
}

int64_t bytes_of_sum_tiles(int64_t m, const Weight &weight) {
    int64_t n = weight.n;
    SumTile tile = cheapest_tile(m, n, weight.k);
    if (m == 1 && n == 2048 && weight.format == NZ) tile.columns = 128;
    if (weight.stored_by_output) tile = balanced(tile, m, n);
    int64_t cores = std::min(tile.count(m, n), MATRIX_CORES);
    return cores * round_up(tile.rows, 32) * round_up(tile.columns, 32) * sizeof(int32_t);
}

}  // namespace atb
