// Each AVX-512 intrinsic that the kernels use, made of AVX2 instructions on the two halves of its vectors.

template <class Whole, class Half> Whole join(Half low, Half high) {
    const Half halves[2] = {low, high};
    Whole whole;
    static_assert(sizeof whole == sizeof halves);
    std::memcpy(&whole, halves, sizeof whole);
    return whole;
}

template <class Half, class Whole> Half part(Whole whole, int number) {
    Half halves[2];
    static_assert(sizeof whole == sizeof halves);
    std::memcpy(halves, &whole, sizeof whole);
    return halves[number];
}

// `result` is one half of the answer, in terms of H(Type, argument): the same half of an argument.
#define BY_HALVES(Whole, result) \
    [&] { auto half = [&](int number) { return result; }; return join<Whole>(half(0), half(1)); }()
#define H(Half, whole) part<Half>(whole, number)
#define FLOATS(operation, a, b) BY_HALVES(__m512, operation(H(__m256, a), H(__m256, b)))
#define INTEGERS(operation, a, b) BY_HALVES(__m512i, operation(H(__m256i, a), H(__m256i, b)))

#undef _mm512_cvtps_ph
#undef _mm512_set4_epi64
#define _mm512_fmadd_ps(a, b, c) BY_HALVES(__m512, _mm256_fmadd_ps(H(__m256, a), H(__m256, b), H(__m256, c)))
#define _mm512_max_ps(a, b) FLOATS(_mm256_max_ps, a, b)
#define _mm512_min_ps(a, b) FLOATS(_mm256_min_ps, a, b)
#define _mm512_add_epi32(a, b) INTEGERS(_mm256_add_epi32, a, b)
#define _mm512_madd_epi16(a, b) INTEGERS(_mm256_madd_epi16, a, b)
#define _mm512_maddubs_epi16(a, b) INTEGERS(_mm256_maddubs_epi16, a, b)
#define _mm512_shuffle_epi8(a, b) INTEGERS(_mm256_shuffle_epi8, a, b)
#define _mm512_set4_epi64(d, c, b, a) BY_HALVES(__m512i, _mm256_set_epi64x(d, c, b, a))
#define _mm512_cvtph_ps(a) BY_HALVES(__m512, _mm256_cvtph_ps(H(__m128i, a)))
#define _mm512_cvtps_ph(a, mode) BY_HALVES(__m256i, _mm256_cvtps_ph(H(__m256, a), mode))
#define _mm512_cvtps_epi32(a) BY_HALVES(__m512i, _mm256_cvtps_epi32(H(__m256, a)))
#define _mm512_cvtepu16_epi32(a) BY_HALVES(__m512i, _mm256_cvtepu16_epi32(H(__m128i, a)))

// These cross the halves.
using SixteenInts = int32_t __attribute__((vector_size(64)));
using SixteenShorts = int16_t __attribute__((vector_size(32)));

inline float largest_of_sixteen(__m512 v) {
    for (int lane = 1; lane < 16; ++lane) v[0] = std::max<float>(v[0], v[lane]);
    return v[0];
}

#define _mm512_reduce_max_ps largest_of_sixteen
#define _mm512_cvtepi32_epi16(a) __m256i(__builtin_convertvector(SixteenInts(a), SixteenShorts))
