#include "ops.h"

#ifdef __x86_64__
#include <immintrin.h>

// The target starts after the shared headers, so no function that another file may link to is built for it.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace baton::avx2 {

constexpr const char* NAME = "avx2";
constexpr int LANES = 8, MATMUL_ROWS = 6, INTEGER_ROWS = 6, ATTENTION_VECTORS = 2;
using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using PairSums = Ints;
struct Halves { Ints first, second; };

// In assembly, so that a sum stays in its register. Left to choose, GCC runs out of the sixteen and spills.
INLINE Vec fma(Vec a, Vec b, Vec c) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}
INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
INLINE float largest_lane(Vec v) {
    v = larger(v, _mm256_permute2f128_ps(v, v, 1));
    v = larger(v, _mm256_permute_ps(v, 0x4e));
    return larger(v, _mm256_permute_ps(v, 0xb1))[0];
}
INLINE Vec widen_halves(const void* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
INLINE Vec widen_shorts(const void* from) { return Vec(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from))); }
INLINE __m128i widen_bytes(const void* from) { return _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)); }
INLINE void narrow_halves(void* to, Vec v) { _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

// In assembly, or the compiler would add a tile's products to each other first, and spill.
INLINE Ints plus(Ints a, Ints b) {
    Ints sum;
    asm("vpaddd %2, %1, %0" : "=x"(sum) : "x"(a), "x"(b));
    return sum;
}

// Adds the pair of integers at `x` times each lane's pair of weights, for two vectors. In assembly, as `fma` is.
template <bool> INLINE void add_pairs(const int16_t* x, Ints first, Ints second, Ints& first_sums, Ints& second_sums) {
    Ints pair, products;
    asm("vbroadcastss %2, %0\n\tvpmaddwd %3, %0, %1\n\tvpmaddwd %4, %0, %0"
        : "=&x"(pair), "=&x"(products)
        : "m"(*reinterpret_cast<const int16_t(*)[2]>(x)), "x"(first), "x"(second));
    first_sums = plus(first_sums, products);
    second_sums = plus(second_sums, pair);
}

// Sixteen floats times a factor, which takes them within 16 bits.
INLINE void round_sixteen(const float* from, Vec factor, int16_t* to) {
    const Vec low = _mm256_loadu_ps(from) * factor, high = _mm256_loadu_ps(from + 8) * factor;
    const __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
    _mm256_storeu_si256((__m256i*)to, _mm256_permute4x64_epi64(shorts, 0xd8));
}

// Each byte holds a nibble.
INLINE Ints look_up(Table table, Ints nibbles) {
    return Ints(_mm256_shuffle_epi8(_mm256_set_epi64x(table.high, table.low, table.high, table.low), __m256i(nibbles)));
}

// Each byte times the power that its nibble names, in 16 bits: a vector of the even bytes, then one of the odd.
INLINE Halves times_powers(Ints bytes, Ints nibbles) {
    const __m256i powers = __m256i(look_up(POWERS, nibbles));
    return {Ints(_mm256_maddubs_epi16(__m256i(bytes & 0x00ff00ff), powers)),
            Ints(_mm256_maddubs_epi16(__m256i(bytes & ~0x00ff00ff), powers))};
}

// The mask stays in memory. In a register, it would push one of a tile's sums out.
#define OWN_HIGH_HALVES
INLINE Vec high_halves(Vec bits) {
    using Words = uint32_t __attribute__((vector_size(32)));
    static const Words MASK = Words{} + 0xffff0000;
    Vec high;
    asm("vpand %2, %1, %0" : "=x"(high) : "x"(bits), "m"(MASK));
    return high;
}

#include "kernels.h"

}  // namespace baton::avx2

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
