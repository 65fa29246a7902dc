// Has the compiler write down the types of a source's kernels, as JSON in a constant. See reflection.py.
//
// This comes before the user's code, whose macros must not reach it. nvcc and g++ both compile it.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1215, 1444  // CUDA 13 deprecates double4 and longlong4.
#pragma nv_diag_suppress 2912, 2918  // nvcc takes these features of C++17 under C++14 too, with a warning.
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;

namespace pycudaops_reflection {

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// It counts what does not fit, so a first pass finds the size for a second.
template <int Capacity>
struct Text {
    char at[Capacity] = {};
    int length = 0;

    constexpr Text& operator<<(const char* word) {
        for (; *word; word++, length++)
            if (length < Capacity) at[length] = *word;
        return *this;
    }
    constexpr Text& operator<<(unsigned long long number) {
        if (number >= 10) *this << number / 10;
        const char digit[] = {char('0' + number % 10), 0};
        return *this << digit;
    }
};

// Writes each field of a struct. It is generated, as it must try every name that a field could have.
template <class Struct>
struct Fields;

template <class T, class = void> constexpr bool is_complete = false;
template <class T> constexpr bool is_complete<T, decltype(void(sizeof(T)))> = true;

template <class T>
constexpr const char* kind_of() {
    if constexpr (same<T, __nv_bfloat16>) return "bfloat";
    else if constexpr (same<T, __half> || same<T, float> || same<T, double>) return "float";
    else if constexpr (__is_class(T) || __is_union(T)) return "struct";
    else if constexpr (__is_enum(T)) return kind_of<__underlying_type(T)>();
    else return T(-1) < T(0) ? "int" : "uint";
}

// A type is [kind, size, alignment, what it points to or is an array of, fields].
template <class T>
struct Type {
    template <class Out>
    static constexpr void write(Out& out, bool with_fields) {
        if constexpr (!is_complete<T>) {
            out << "null";
        } else {
            out << "[\"" << kind_of<T>() << "\"," << sizeof(T) << "," << alignof(T) << ",null,{";
            if constexpr (__is_class(T) && !same<T, __half> && !same<T, __nv_bfloat16>)
                if (with_fields) Fields<T>::write(out);
            out << "}]";
        }
    }
};
template <> struct Type<void> {
    template <class Out>
    static constexpr void write(Out& out, bool) { out << "null"; }
};
template <class R, class... A> struct Type<R(A...)> : Type<void> {};
template <class T> struct Type<const T> : Type<T> {};
template <class T> struct Type<volatile T> : Type<T> {};
template <class T> struct Type<const volatile T> : Type<T> {};
template <class T> struct Type<T* __restrict__> : Type<T*> {};
template <class T> struct Type<T* const __restrict__> : Type<T*> {};
template <class T, decltype(sizeof 0) N> struct Type<const T[N]> : Type<T[N]> {};

// A pointer to one of CUDA's vectors counts as a pointer to its element. Unsigned vectors are left out, because they
// are how kernels move bits of any type.
template <class T> struct Pointee : Type<T> {};
template <class T> struct Pointee<const T> : Pointee<T> {};
template <class T> struct Pointee<volatile T> : Pointee<T> {};
template <class T> struct Pointee<const volatile T> : Pointee<T> {};
template <> struct Pointee<__half2> : Type<__half> {};
template <> struct Pointee<__nv_bfloat162> : Type<__nv_bfloat16> {};
template <> struct Pointee<float2> : Type<float> {};
template <> struct Pointee<float3> : Type<float> {};
template <> struct Pointee<float4> : Type<float> {};
template <> struct Pointee<double2> : Type<double> {};
template <> struct Pointee<double3> : Type<double> {};
template <> struct Pointee<double4> : Type<double> {};
template <> struct Pointee<short2> : Type<short> {};
template <> struct Pointee<short3> : Type<short> {};
template <> struct Pointee<short4> : Type<short> {};
template <> struct Pointee<int2> : Type<int> {};
template <> struct Pointee<int3> : Type<int> {};
template <> struct Pointee<int4> : Type<int> {};
template <> struct Pointee<longlong2> : Type<long long> {};
template <> struct Pointee<longlong3> : Type<long long> {};
template <> struct Pointee<longlong4> : Type<long long> {};

template <class T>
struct Type<T*> {
    template <class Out>
    static constexpr void write(Out& out, bool) {
        out << "[\"pointer\",8,8,";
        Pointee<T>::write(out, false);  // A struct may point to its own type.
        out << ",{}]";
    }
};

template <class T, decltype(sizeof 0) N>
struct Type<T[N]> {
    template <class Out>
    static constexpr void write(Out& out, bool with_fields) {
        out << "[\"array\"," << sizeof(T[N]) << "," << alignof(T) << ",";
        Type<T>::write(out, with_fields);
        out << ",{}]";
    }
};

// Only a pointer to a data member matches this, since there is no array of functions.
template <class Member, class Struct>
constexpr auto data_member(Member Struct::* member) -> decltype(void((Member(*)[1]) nullptr));

template <class Member, class Out>
constexpr void write_field(Out& out, const char* name, unsigned long long offset) {
    out << "\"" << name << "\":[" << offset << ",";
    Type<Member>::write(out, true);
    out << "],";
}

template <class Out, class... Parameters>
constexpr void write_kernel(Out& out, void (*)(Parameters...), unsigned long long max_threads) {
    out << "[" << max_threads << ",[";
    ((Type<Parameters>::write(out, true), out << ","), ...);
    out << "]],";
}

}  // namespace pycudaops_reflection
#pragma nv_diagnostic pop
