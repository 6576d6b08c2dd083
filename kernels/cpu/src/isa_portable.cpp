// Four lanes in the compiler's own vector types, which become SSE2, NEON or plain scalars.
#include "ops.h"

#ifdef __aarch64__
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace baton::portable {

constexpr const char* NAME = "portable";
constexpr int LANES = 4;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Quad = uint16_t __attribute__((vector_size(8)));
struct Halves { Ints first, second; };

INLINE Vec choose(Ints mask, Vec yes, Vec no) { return Vec((mask & Ints(yes)) | (~mask & Ints(no))); }
INLINE Vec larger(Vec a, Vec b) { return choose(a > b, a, b); }
INLINE Vec smaller(Vec a, Vec b) { return choose(a < b, a, b); }
INLINE float largest_lane(Vec v) { return std::max<float>({v[0], v[1], v[2], v[3]}); }
INLINE Vec widen_shorts(const void* from) {
    Quad shorts;
    std::memcpy(&shorts, from, sizeof shorts);
    return Vec(__builtin_convertvector(shorts, Ints));
}
INLINE Quad widen_bytes(const void* from) {
    int8_t __attribute__((vector_size(4))) bytes;
    std::memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, Quad);
}

// Sixteen floats times a factor, which takes them within 16 bits. The sum's last place is 1.
INLINE void round_sixteen(const float* from, Vec factor, int16_t* to) {
    for (int i = 0; i < 16; i += LANES) {
        Vec floats;
        std::memcpy(&floats, from + i, sizeof floats);
        const Quad shorts = __builtin_convertvector(Ints(floats * factor + 0x1.8p23f), Quad);
        std::memcpy(to + i, &shorts, sizeof shorts);
    }
}

// Each byte holds a nibble.
INLINE Ints look_up(Table table, Ints nibbles) {
#ifdef __aarch64__
    return Ints(vqtbl1q_u8(vcombine_u8(vcreate_u8(table.low), vcreate_u8(table.high)), uint8x16_t(nibbles)));
#else
    uint8_t entries[16];
    std::memcpy(entries, &table, sizeof entries);
    auto lane = [&](int32_t four) INLINED {
        return int32_t(entries[four & 15] | entries[four >> 8 & 15] << 8 | entries[four >> 16 & 15] << 16 | entries[four >> 24] << 24);
    };
    return Ints{lane(nibbles[0]), lane(nibbles[1]), lane(nibbles[2]), lane(nibbles[3])};
#endif
}

// Each byte times the power that its nibble names, in 16 bits: a vector of the even bytes, then one of the odd.
// The powers are made bit by bit, because SSE2 can neither look up nor shift each lane by its own count.
INLINE Halves times_powers(Ints bytes, Ints nibbles) {
    using Octet = int16_t __attribute__((vector_size(16)));
    using Sixteen = int8_t __attribute__((vector_size(16)));
    const Sixteen names = Sixteen(nibbles), one = Sixteen{} + 1;
    Sixteen powers = one + (names & 1);
    powers = (names & 2) == 0 ? powers : Sixteen(Octet(powers) << 2);
    powers = (names & 4) == 0 ? powers : Sixteen(Octet(powers) << 4);
    powers = (names & 7) == SMALL_SHIFT ? one : powers;
    const Octet both = Octet(names > 7 ? -powers : powers);
    return {Ints((Octet(bytes) & 0xff) * (both << 8 >> 8)), Ints((Octet(bytes) >> 8 & 0xff) * (both >> 8))};
}

#ifdef __aarch64__
constexpr int MATMUL_ROWS = 8, INTEGER_ROWS = 6, ATTENTION_VECTORS = 4;

INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

// NEON widens as it multiplies, so the two products of a pair stay apart until the block ends.
struct PairSums {
    int32x4_t low, high;
    explicit operator Ints() const { return vpaddq_s32(low, high); }
};
INLINE void add_pair(PairSums& sums, Ints x, Ints weights) {
    sums.low = vmlal_s16(sums.low, vget_low_s16(int16x8_t(x)), vget_low_s16(int16x8_t(weights)));
    sums.high = vmlal_high_s16(sums.high, int16x8_t(x), int16x8_t(weights));
}

INLINE Vec widen_halves(const void* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vreinterpret_u16_u8(vld1_u8((const uint8_t*)from)))); }
INLINE void narrow_halves(void* to, Vec v) { vst1_u16((uint16_t*)to, vreinterpret_u16_f16(vcvt_f16_f32(v))); }
#else
constexpr int MATMUL_ROWS = 4, INTEGER_ROWS = 4, ATTENTION_VECTORS = 2;

using PairSums = Ints;

#ifdef __SSE2__
INLINE void add_pair(Ints& sums, Ints x, Ints weights) { sums += Ints(_mm_madd_epi16(__m128i(x), __m128i(weights))); }
#else
INLINE void add_pair(Ints& sums, Ints x, Ints weights) {
    sums += (x << 16 >> 16) * (weights << 16 >> 16) + (x >> 16) * (weights >> 16);
}
#endif

NOINLINE Vec fma_by_lane(Vec a, Vec b, Vec c) {
    for (int lane = 0; lane < LANES; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
    return c;
}

#ifdef __SSE2__
// SSE2 cannot fuse. A product is exact in float64, and rounding the sum twice gives the fused result unless the first
// rounding lands halfway between two floats. Only then is the C library asked, which is slow.
INLINE Vec fma(Vec a, Vec b, Vec c) {
    auto upper = [](Vec v) INLINED { return _mm_cvtps_pd(_mm_movehl_ps(v, v)); };
    const __m128d low = _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c), high = upper(a) * upper(b) + upper(c);
    const Ints dropped = Ints(_mm_shuffle_ps(Vec(low), Vec(high), 0x88)) & 0x1fffffff;
    if (__builtin_expect(_mm_movemask_ps(Vec(dropped == 0x10000000)), 0)) return fma_by_lane(a, b, c);
    return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
}
#else
INLINE Vec fma(Vec a, Vec b, Vec c) { return fma_by_lane(a, b, c); }
#endif

INLINE Vec widen_halves(const void* from) {
    const Ints half = Ints(widen_shorts(from)), magnitude = half & 0x7fff;
    const Vec normal = Vec(((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7c00) & 0x7f800000));
    const Vec value = choose(magnitude < 0x400, __builtin_convertvector(magnitude, Vec) * 0x1p-24f, normal);
    return Vec(Ints(value) | ((half > 0x7fff) & INT32_MIN));
}

// `v` is within float16's range, or NaN.
INLINE void narrow_halves(void* to, Vec v) {
    const Ints magnitude = Ints(choose(v == v, v, Vec{})) & INT32_MAX;
    const Ints normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Ints subnormal = Ints(Vec(magnitude) + 0.5f) & 0x7ff;  // the sum's last place is 2 to the -24
    const Ints half = Ints(choose(magnitude < (113 << 23), Vec(subnormal), Vec(normal)));
    const Quad shorts = __builtin_convertvector(half | ((v != v) & 0x7e00) | (Ints(v) >> 16 & 0x8000), Quad);
    std::memcpy(to, &shorts, sizeof shorts);
}
#endif

// Adds the pair of integers at `x` times each lane's pair of weights, for two vectors.
template <bool> INLINE void add_pairs(const int16_t* x, Ints first, Ints second, PairSums& first_sums, PairSums& second_sums) {
    int32_t both;
    std::memcpy(&both, x, sizeof both);
    add_pair(first_sums, Ints{} + both, first);
    add_pair(second_sums, Ints{} + both, second);
}

#include "kernels.h"

}  // namespace baton::portable
