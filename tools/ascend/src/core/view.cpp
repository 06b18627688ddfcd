#include "core/view.h"

#include <cstring>

#include "core/settings.h"

namespace standin {

// Tells `visit` of each run of neighbouring elements: its offset in the view's memory, its offset
// among the elements in order, and its size. All are in bytes.
static void for_each_run(const View &view, auto visit) {
    const Dims &dims = view.tensor.dims;
    int64_t size = size_of(view.tensor.type), run = 1, rank = dims.size();
    for (; rank > 0 && (dims[rank - 1] == 1 || view.strides[rank - 1] == run); rank--) {
        run *= dims[rank - 1];
    }
    Dims index(rank);
    for (int64_t done = 0, offset = 0, all = view.tensor.elements(); done < all; done += run) {
        visit(offset * size, done * size, run * size);
        for (int64_t axis = rank - 1; axis >= 0; axis--) {
            offset += view.strides[axis];
            if (++index[axis] < dims[axis]) break;
            offset -= dims[axis] * view.strides[axis], index[axis] = 0;
        }
    }
}

// A transposed view moves single floats, for which a call would take most of the time.
static inline void move_run(uint8_t *to, const uint8_t *from, int64_t bytes) {
    bytes == sizeof(float) ? memcpy(to, from, sizeof(float)) : memcpy(to, from, bytes);
}

bool is_contiguous(const Dims &dims, const Dims &strides) {
    for (int64_t axis = dims.size() - 1, dense = 1; axis >= 0; dense *= dims[axis--]) {
        if (dims[axis] != 1 && strides[axis] != dense) return false;
    }
    return true;
}

int64_t View::extent() const {
    int64_t last = 0;
    for (int axis = 0; axis < tensor.rank(); axis++)
        last += (tensor.dims[axis] - 1) * strides[axis];
    return last + 1;
}

bool View::is_contiguous() const { return standin::is_contiguous(tensor.dims, strides); }

Tensor View::span() const {
    int64_t before = tensor.address % 32;
    if (before == 0 && is_contiguous()) return tensor;
    return {tensor.type, ND, {before / size_of(tensor.type) + extent()}, tensor.address - before};
}

View View::broadcast_to(const Dims &dims) const {
    View wider{{tensor.type, ND, dims, tensor.address}, Dims(dims.size())};
    for (int own = 0, axis = dims.size() - tensor.rank(); own < tensor.rank(); own++, axis++) {
        if (tensor.dims[own] != 1) wider.strides[axis] = strides[own];
    }
    return wider;
}

// A few rows of a whole pool are reached one by one, so that the gaps cost the host nothing.
static bool is_sparse(const View &view) {
    return (view.extent() - 4 * view.tensor.elements()) * size_of(view.tensor.type) > MIB;
}

Scratch<uint8_t> View::read() const {
    Scratch<uint8_t> elements(tensor.bytes());
    if (is_sparse(*this)) {
        for_each_run(*this, [&](int64_t there, int64_t here, int64_t bytes) {
            copy_to_host(&elements[here], tensor.address + there, bytes);
        });
        return elements;
    }
    const uint8_t *data = access(tensor.address, extent() * size_of(tensor.type));
    for_each_run(*this, [&](int64_t there, int64_t here, int64_t bytes) {
        move_run(&elements[here], data + there, bytes);
    });
    return elements;
}

void View::write(const void *elements) const {
    uint8_t *data =
        is_sparse(*this) ? nullptr : access(tensor.address, extent() * size_of(tensor.type));
    for_each_run(*this, [&](int64_t there, int64_t here, int64_t bytes) {
        uint8_t *to = data ? data + there : access(tensor.address + there, bytes);
        move_run(to, static_cast<const uint8_t *>(elements) + here, bytes);
    });
}

Floats View::floats() const {
    if (is_contiguous()) return tensor.floats();
    Floats values(tensor.elements());
    widen(tensor.type, read().data(), values.size(), values.data());
    return values;
}

void View::store(const Floats &values) const {
    if (is_contiguous()) return tensor.store(values);
    Scratch<uint8_t> elements(tensor.bytes());
    narrow(tensor.type, values.data(), values.size(), elements.data());
    write(elements.data());
}

}  // namespace standin
