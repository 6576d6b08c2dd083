#include "ops.h"

#ifdef __x86_64__
#include <immintrin.h>

// The target starts after the shared headers, so no function that another file may link to is built for it.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#endif

namespace baton::avx512 {

constexpr const char* NAME = "avx512";
constexpr int LANES = 16, MATMUL_ROWS = 8, INTEGER_ROWS = 12, ATTENTION_VECTORS = 4;
using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using PairSums = Ints;
struct Halves { Ints first, second; };

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a, b); }
INLINE float largest_lane(Vec v) { return _mm512_reduce_max_ps(v); }
INLINE Vec widen_halves(const void* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
INLINE Vec widen_shorts(const void* from) { return Vec(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from))); }
INLINE __m256i widen_bytes(const void* from) { return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from)); }
INLINE void narrow_halves(void* to, Vec v) { _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

// Adds each lane's two products. VNNI is in assembly, so that the compiler is not free to use it anywhere else.
template <bool VNNI> INLINE Ints add_lane_products(Ints sums, Ints x, Ints weights) {
    if constexpr (VNNI) asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
    else sums = Ints(_mm512_add_epi32(__m512i(sums), _mm512_madd_epi16(__m512i(x), __m512i(weights))));
    return sums;
}

// Adds the pair of integers at `x` times each lane's pair of weights, for two vectors.
template <bool VNNI> INLINE void add_pairs(const int16_t* x, Ints first, Ints second, Ints& first_sums, Ints& second_sums) {
    int32_t both;
    std::memcpy(&both, x, sizeof both);
    first_sums = add_lane_products<VNNI>(first_sums, Ints{} + both, first);
    second_sums = add_lane_products<VNNI>(second_sums, Ints{} + both, second);
}

// Sixteen floats times a factor, which takes them within 16 bits.
INLINE void round_sixteen(const float* from, Vec factor, int16_t* to) {
    Vec floats;
    std::memcpy(&floats, from, sizeof floats);
    _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(floats * factor)));
}

// Each byte holds a nibble.
INLINE Ints look_up(Table table, Ints nibbles) {
    return Ints(_mm512_shuffle_epi8(_mm512_set4_epi64(table.high, table.low, table.high, table.low), __m512i(nibbles)));
}

// Each byte times the power that its nibble names, in 16 bits: a vector of the even bytes, then one of the odd.
INLINE Halves times_powers(Ints bytes, Ints nibbles) {
    const __m512i powers = __m512i(look_up(POWERS, nibbles));
    return {Ints(_mm512_maddubs_epi16(__m512i(bytes & 0x00ff00ff), powers)),
            Ints(_mm512_maddubs_epi16(__m512i(bytes & ~0x00ff00ff), powers))};
}

#include "kernels.h"

const Ops vnni_ops = table<true>("avx512-vnni"), winograd_ops = table<true, true>("avx512-winograd");

}  // namespace baton::avx512

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
