// What the assertions that declarations.py generates are written with.
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <type_traits>

// Whether a value of our type is passed as one of the vendor's is. A `void *` stands for any
// pointer, an integer for an enum of its size, and a pointer for a reference.
template <class Ours, class Theirs>
constexpr bool alike() {
    using namespace std;
    if constexpr (is_reference_v<Theirs>) {
        return alike<Ours, remove_reference_t<Theirs> *>();
    } else if constexpr (is_pointer_v<Ours> && is_pointer_v<Theirs>) {
        using A = remove_pointer_t<Ours>;
        using B = remove_pointer_t<Theirs>;
        if constexpr (is_void_v<A> || is_void_v<B>) {
            return is_void_v<A>;
        } else {
            return (!is_const_v<A> || is_const_v<B>) && alike<remove_cv_t<A>, remove_cv_t<B>>();
        }
    } else if constexpr (is_enum_v<Theirs>) {
        return is_integral_v<Ours> && sizeof(Ours) == sizeof(Theirs);
    } else if constexpr (is_class_v<Ours> && is_class_v<Theirs>) {
        return sizeof(Ours) == sizeof(Theirs);
    } else {
        return is_same_v<Ours, Theirs>;
    }
}

template <class R, class... A, class S, class... B>
constexpr bool same_call(R (*)(A...), S (*)(B...)) {
    if constexpr (sizeof...(A) != sizeof...(B)) {
        return false;
    } else {
        return alike<R, S>() && (alike<A, B>() && ...);
    }
}

template <class Ours, class S, class Class, class... B>
constexpr bool same_call(Ours *ours, S (Class::*)(B...)) {
    return same_call(ours, static_cast<S (*)(Class *, B...)>(nullptr));
}

template <class Ours, class Theirs>
constexpr bool same_field = sizeof(Ours) == sizeof(Theirs) &&
                            std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;

// Where a virtual function is in its table, in bytes. Only a running program can tell.
template <class Method>
size_t place_in_table(Method method) {
    size_t place;
    memcpy(&place, &method, sizeof place);
    return place & ~size_t(1);  // x86 marks a virtual function with this bit.
}
