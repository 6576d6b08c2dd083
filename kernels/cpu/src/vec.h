// The vector that the kernels are written in. Each isa_*.cpp defines LANES and the few operations that need
// intrinsics, then includes this through kernels.h. The build forbids contraction, so only `fma` fuses.
// Every operation rounds alike on every instruction set, and no order of summation depends on LANES.

using Bits = uint32_t __attribute__((vector_size(LANES * 4)));
using Shorts = uint16_t __attribute__((vector_size(LANES * 2)));
using Bytes = uint8_t __attribute__((vector_size(LANES)));
// A typedef, because in a `using` Clang drops the alignment without a word and then emits aligned moves.
typedef float LooseVec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
static_assert(alignof(LooseVec) == alignof(float));

#define UNROLLED _Pragma("GCC unroll 16")

INLINE Vec splat(float x) { return x - Vec{}; }

template <class V> INLINE V load_as(const void* from) {
    V v;
    std::memcpy(&v, from, sizeof v);
    return v;
}

INLINE Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
INLINE Vec load(const Float16* from) { return widen_halves(from); }
INLINE Vec load(const Bfloat16* from) { return Vec(Bits(widen_shorts(from)) << 16); }
INLINE void store(float* to, Vec v) { *reinterpret_cast<LooseVec*>(to) = v; }

// Up to `count` floats, for the ragged end of a row.
INLINE Vec load(const float* from, Index count) {
    if (count >= LANES) return load(from);
    Vec v{};
    std::memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void store(float* to, Vec v, Index count) {
    if (count >= LANES) store(to, v);
    else std::memcpy(to, &v, count * sizeof(float));
}

// `larger` and `smaller` return their second argument if either is NaN, so a NaN survives this.
INLINE Vec clamp(Vec v, float low, float high) { return smaller(splat(high), larger(splat(low), v)); }

// The narrow stores round to nearest even, and saturate.
INLINE void store(Float16* to, Vec v) { narrow_halves(to, clamp(v, -65504.f, 65504.f)); }

INLINE void store(Bfloat16* to, Vec v) {
    Bits bits = Bits(clamp(v, -0x1.fep127f, 0x1.fep127f)), nan = Bits(v != v);
    bits = ((bits + 0x7fff + (bits >> 16 & 1)) >> 16 & ~nan) | (nan & 0x7fc0);
    Shorts shorts = __builtin_convertvector(bits, Shorts);
    std::memcpy(to, &shorts, sizeof shorts);
}

// FP8 is widened through float16, whose upper byte is E5M2.
INLINE Vec load(const Float8<2>* from) {
    const Shorts halves = Shorts(widen_bytes(from)) << 8;
    return widen_halves(&halves);
}

// The sign spreads into float16's top exponent bit. The carry out of NaN's seven ones leaves that bit set.
INLINE Vec load(const Float8<3>* from) {
    Shorts halves = Shorts(widen_bytes(from)) << 7;
    halves ^= (halves + 0x80) & 0x4000;
    return widen_halves(&halves) * 256.f;
}

template <int MANTISSA> INLINE void store(Float8<MANTISSA>* to, Vec v) {
    constexpr int BIAS = MANTISSA == 3 ? 7 : 15, DROPPED = 23 - MANTISSA;
    const Vec size = smaller(splat(MANTISSA == 3 ? 448.f : 57344.f), Vec(Bits(v) & INT32_MAX));
    const Bits bits = Bits(size), small = Bits(Ints(bits) < (128 - BIAS) << 23), nan = Bits(v != v);
    const Bits normal = (bits - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    const Bits subnormal = Bits(size + float(1 << (DROPPED + 1 - BIAS)));  // counts in the sum's last place
    const Bits magnitude = ((small & subnormal) | (~small & normal) | nan) & 0x7f;
    const Bytes bytes = __builtin_convertvector(magnitude | (Bits(v) >> 24 & 0x80), Bytes);
    std::memcpy(to, &bytes, sizeof bytes);
}

// Adds the upper half of the lanes to the lower half, until one lane is left.
template <class V> INLINE auto sum_lanes(V v) {
    using Lane = std::decay_t<decltype(v[0])>;
    if constexpr (sizeof v == 2 * sizeof(Lane)) {
        return v[0] + v[1];
    } else {
        typedef Lane Half __attribute__((vector_size(sizeof(V) / 2)));
        const char* const bytes = reinterpret_cast<const char*>(&v);
        return sum_lanes(load_as<Half>(bytes) + load_as<Half>(bytes + sizeof(Half)));
    }
}

// A sum in COUNT chains, however many vectors they fill. Term i belongs to chain i % COUNT.
template <int COUNT> struct Chains {
    Vec sums[COUNT / LANES];

    INLINE float total() const {
        Chains folded = *this;
        UNROLLED for (int half = COUNT / LANES / 2; half; half /= 2)
            UNROLLED for (int v = 0; v < half; ++v) folded.sums[v] += folded.sums[v + half];
        return sum_lanes(folded.sums[0]);
    }
};

INLINE float sum_squares(const float* x, Index size) {
    Chains<32> squares{};
    for (Index first = 0; first < size; first += 32)
        UNROLLED for (int v = 0; v < 32 / LANES; ++v) {
            const Index i = first + v * LANES;
            const Vec term = i < size ? load(x + i, size - i) : Vec{};
            squares.sums[v] = fma(term, term, squares.sums[v]);
        }
    return squares.total();
}

#ifndef OWN_HIGH_HALVES
INLINE Vec high_halves(Vec bits) { return Vec(Bits(bits) & 0xffff0000); }
#endif

// 2 to the power of x <= 127, within 2e-7; exactly 0 from -127 down.
INLINE Vec power_of_two(Vec x) {
    x = larger(splat(-127.f), x);
    const Vec shift = splat(0x1.8p23f + 127);  // leaves the biased exponent in the sum's low bits
    Vec whole = x + shift, part = x - (whole - shift);
    Vec series = splat(1.5403530e-4f);
    series = fma(series, part, splat(1.3333558e-3f));
    series = fma(series, part, splat(9.6181291e-3f));
    series = fma(series, part, splat(5.5504109e-2f));
    series = fma(series, part, splat(2.4022651e-1f));
    series = fma(series, part, splat(6.9314718e-1f));
    series = fma(series, part, splat(1.f));
    return series * Vec(Bits(whole) << 23);
}

constexpr float LOG2_E = 1.44269504f;

// Calls `body` with `count`, from 1 to MOST, as a compile-time constant.
template <int MOST, class Body> INLINE void with_count(Index count, Body body) {
    if constexpr (MOST > 1) {
        if (count < MOST) return with_count<MOST - 1>(count, body);
    }
    body(std::integral_constant<int, MOST>{});
}
