// Weights and inputs as 16-bit integers, in blocks of BLOCK inputs that each have a scale.
// An outlier thus costs precision only within its own block. A processor's bfloat16 instructions go unused, because
// rounding inputs to bfloat16 moves logprobs by up to 0.09.
//
// No sum can overflow. Before rounding, a block of weights has a Euclidean norm of at most WEIGHT_NORM, and a block of
// inputs at most INPUT_NORM. Rounding moves each entry by at most 1/2, and so a norm by at most sqrt(BLOCK) / 2. By
// Cauchy-Schwarz, the products of any part of two blocks sum to at most the product of their norms.
// The integers of 4-bit weights are exact, and well within that norm.

constexpr float WEIGHT_NORM = 32767, INPUT_NORM = 65000;
// Inputs take 15 bits, so that winograd.h can add a weight to one. A block that one input dominates is doubled to take
// all 16, or its other inputs would be too coarse. Its tile is then multiplied plainly.
constexpr float INPUT_PEAK = 16383, OUTLIER_NORM = 1.25f * INPUT_PEAK;
constexpr float NORM_SLACK = 10;  // for the rounding of entries, and for the float32 in which a norm is measured
static_assert(BLOCK <= 256, "rounding adds at most 8 to a norm, and measuring errs by less than 1");
static_assert((double(WEIGHT_NORM) + NORM_SLACK) * (double(INPUT_NORM) + NORM_SLACK) <= INT32_MAX);

constexpr int32_t INFINITE_BITS = 0x7f800000;
constexpr int32_t LEAST_PEAK_BITS = (127 - 100) << 23;  // a smaller block is scaled as if it reached 2 to the -100

INLINE Ints where(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }

// As integers, the magnitudes of floats keep their order, and NaN is the largest. So the order of comparing is free.
INLINE Ints larger_magnitude(Ints peak, Vec v) {
    const Ints magnitude = Ints(v) & INT32_MAX;
    return magnitude > peak ? magnitude : peak;
}

// To the nearest integer, or the even one of two. The sum's last place is 1.
INLINE Ints rounded(Vec v) { return Ints(v + 0x1.8p23f) - Ints(splat(0x1.8p23f)); }

// The factor that takes the largest entry of x to `most`, or 0 if one is not finite.
// Here and below, `count` is a multiple of 16.
INLINE float fitting_factor(const float* x, Index count, float most) {
    Ints peaks = Ints{} + LEAST_PEAK_BITS;
    for (Index i = 0; i < count; i += LANES) peaks = larger_magnitude(peaks, load(x + i));
    return most / largest_lane(Vec(peaks < INFINITE_BITS ? peaks : Ints{} + INFINITE_BITS));
}

INLINE float scaled_norm(const float* x, Index count, float factor) {
    Chains<16> squares{};
    for (Index i = 0; i < count; i += 16)
        UNROLLED for (int v = 0; v < 16 / LANES; ++v) {
            const Vec scaled = load(x + i + v * LANES) * factor;
            squares.sums[v] += scaled * scaled;
        }
    return __builtin_sqrtf(squares.total());
}

// What takes a norm within `most`. It is 1 for NaN.
INLINE float shrink_to(float most, float norm) { return most / std::max(most, norm); }

// The largest factor that also keeps the norm of x within `norm`.
INLINE float fitting_factor(const float* x, Index count, float most, float norm) {
    const float factor = fitting_factor(x, count, most);
    return factor * shrink_to(norm, scaled_norm(x, count, factor));
}

// Rounds x times `factor`, and returns the scale that takes it back. A factor of 0 gives zeros, with NaN for a scale.
INLINE float round_scaled(const float* x, Index count, float factor, int16_t* to) {
    if (factor == 0) return std::fill_n(to, count, 0), NAN;
    for (Index i = 0; i < count; i += 16) round_sixteen(x + i, splat(factor), to + i);
    return 1 / factor;
}

// Rounds a block of any number of inputs, and returns its scale.
INLINE float round_inputs(const float* x, Index inputs, int16_t* to) {
    float padded[BLOCK];
    const Index count = ceil_div(inputs, 16) * 16;
    if (inputs < count) {
        std::fill(std::copy_n(x, inputs, padded), padded + count, 0.f);
        x = padded;
    }
    const float factor = fitting_factor(x, count, INPUT_PEAK), norm = scaled_norm(x, count, factor);
    return round_scaled(x, count, factor * (norm < OUTLIER_NORM ? 2 : shrink_to(INPUT_NORM, norm)), to);
}

// For each lane, the largest power of two that keeps its weights below 2 to the 14 and their norm within WEIGHT_NORM.
// It is 0 if a weight is not finite.
template <class Weight> INLINE Vec weight_factors(Index count, Weight weight) {
    Ints peaks = Ints{} + LEAST_PEAK_BITS;
    for (Index k = 0; k < count; ++k) peaks = larger_magnitude(peaks, weight(k));
    Vec factors = Vec((Bits{} + (2 * 127 + 13) - (Bits(peaks) >> 23)) << 23), squares{};
    for (Index k = 0; k < count; ++k) squares += (weight(k) * factors) * (weight(k) * factors);
    for (int halvings = 0; halvings < 3; ++halvings) {  // enough for a norm of sqrt(128) times 2 to the 14
        const Vec step = Vec(where(squares > WEIGHT_NORM * WEIGHT_NORM, Ints(splat(0.5f)), Ints(splat(1.f))));
        factors *= step;
        squares *= step * step;
    }
    return Vec(Ints(factors) & (peaks < INFINITE_BITS));
}
