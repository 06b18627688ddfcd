// How the rows of a grouped product are dealt to its experts.
#pragma once

#include "opapi/arguments.h"

namespace standin {

struct Groups {
    Tensor list;
    bool holds_counts;  // Otherwise it holds running totals.
    int64_t rows;

    // Calls `visit(expert, first_row, rows)` for each expert that has rows.
    void for_each(auto visit) const {
        int64_t expert = 0, first = 0;
        for (int64_t entry : list.integers()) {
            int64_t count = holds_counts ? entry : entry - first;
            ACCEPT(count >= 0 && count <= rows - first,
                   "group %ld has %ld rows from row %ld, and there are %ld", expert, count, first,
                   rows);
            if (count > 0) visit(expert, first, count);
            expert++, first += count;
        }
    }

    void check() const {
        for_each([](int64_t, int64_t, int64_t) {});
    }
};

// The memory of all the experts.
inline Tensor stored_experts(const Weight &weight, int64_t experts) {
    Tensor all = weight.stored();
    all.dims.insert(all.dims.begin(), experts);
    return all;
}

}  // namespace standin
