// Weights and inputs as 16-bit integers, in blocks of BLOCK inputs that each have a scale.
// An outlier thus costs precision only within its own block. A processor's bfloat16 instructions go unused, because
// rounding inputs to bfloat16 moves logprobs by up to 0.09.
//
// No sum can overflow. Before rounding, a block of weights has a Euclidean norm of at most WEIGHT_NORM, and a block of
// inputs at most INPUT_NORM. Rounding moves each entry by at most 1/2, and so a norm by at most sqrt(BLOCK) / 2. By
// Cauchy-Schwarz, the products of any part of two blocks sum to at most the product of their norms.
//
// In a panel, each block opens with its columns' scales: powers of two, as interleaved bfloat16. Then each quad holds
//   INT16  four vectors: inputs 0 and 1 of the first half and of the second, then inputs 2 and 3 likewise. A 32-bit
//          lane is one column's pair of inputs.
//   INT12  the same integers in three vectors. Those made from bfloat16 have at most 8 significant bits, so each is a
//          byte times a signed power of two. The first two vectors hold the bytes of one pair each, with the halves
//          interleaved. The third holds a nibble for each of those bytes: a shift of 0 to 6, plus 8 if negative.

constexpr float WEIGHT_NORM = 32767, INPUT_NORM = 65000;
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

// The largest factor that keeps the entries of x within `most` and its norm within `norm`, or 0 if one is not finite.
// Here and below, `count` is a multiple of 16.
INLINE float fitting_factor(const float* x, Index count, float most, float norm = INFINITY) {
    Ints peaks = Ints{} + LEAST_PEAK_BITS;
    for (Index i = 0; i < count; i += LANES) peaks = larger_magnitude(peaks, load(x + i));
    const float peak = largest_lane(Vec(peaks < INFINITE_BITS ? peaks : Ints{} + INFINITE_BITS)), factor = most / peak;
    if (norm == INFINITY || factor == 0) return factor;
    Chains<16> squares{};
    for (Index i = 0; i < count; i += 16)
        UNROLLED for (int v = 0; v < 16 / LANES; ++v) {
            const Vec scaled = load(x + i + v * LANES) * factor;
            squares.sums[v] += scaled * scaled;
        }
    return factor * (norm / std::max(norm, __builtin_sqrtf(squares.total())));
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
    return round_scaled(x, count, fitting_factor(x, count, INT16_MAX, INPUT_NORM), to);
}

// For each lane, the largest power of two that keeps its weights below 2 to the 14 and their norm within WEIGHT_NORM.
// It is 0 if a weight is not finite.
template <class Weight> INLINE Vec weight_factors(Weight weight) {
    Ints peaks = Ints{} + LEAST_PEAK_BITS;
    for (Index k = 0; k < BLOCK; ++k) peaks = larger_magnitude(peaks, weight(k));
    Vec factors = Vec((Bits{} + (2 * 127 + 13) - (Bits(peaks) >> 23)) << 23), squares{};
    for (Index k = 0; k < BLOCK; ++k) squares += (weight(k) * factors) * (weight(k) * factors);
    for (int halvings = 0; halvings < 3; ++halvings) {  // enough for a norm of sqrt(128) times 2 to the 14
        const Vec step = Vec(where(squares > WEIGHT_NORM * WEIGHT_NORM, Ints(splat(0.5f)), Ints(splat(1.f))));
        factors *= step;
        squares *= step * step;
    }
    return Vec(Ints(factors) & (peaks < INFINITE_BITS));
}

// Adds one of a quad's eight vectors of integers to the quad.
INLINE void place_integers(int format, Ints integers, int input, int half, Bits* quad) {
    if (format == INT16) {
        quad[input / 2 * 2 + half] |= (Bits(integers) & 0xffff) << input % 2 * 16;
        return;
    }
    const Ints negative = integers < 0, magnitude = where(negative, -integers, integers);
    const Ints excess = (Ints(__builtin_convertvector(magnitude, Vec)) >> 23) - (127 + 7), shift = excess & (excess > 0);
    const int byte = input % 2 * 2 + half;
    quad[input / 2] |= Bits(magnitude >> shift) << byte * 8;
    quad[2] |= Bits(shift | (negative & 8)) << (byte * 8 + input / 2 * 4);
}

template <class T> void pack_integers(const T* weights, const Matrix& m, Index panel, Bits* to) {
    constexpr int FORMAT = std::is_same_v<T, Bfloat16> ? INT12 : INT16;
    for (Index first = 0; first < m.inputs; first += BLOCK) {
        const Index count = std::min(BLOCK, m.inputs - first), quads = ceil_div(count, 4);
        Bits* const header = to++;
        std::fill_n(header, 1 + quads * m.quad_vectors(), Bits{});
        UNROLLED for (int half = 0; half < 2; ++half) {
            T block[BLOCK][LANES] = {};
            for (Index lane = 0; lane < LANES; ++lane) {
                const Index column = m.column(LANES, panel, half, lane);
                if (column < 0) continue;
                UNROLLED for (Index k = 0; k < count; ++k) block[k][lane] = weights[column * m.inputs + first + k];
            }
            const Vec factors = weight_factors([&](Index k) INLINED { return load(block[k]); });
            const Ints finite = factors > 0;
            *header |= Bits(where(finite, Ints(1.f / factors), Ints(splat(NAN)))) >> (half ? 0 : 16);
            for (Index quad = 0; quad < quads; ++quad)
                UNROLLED for (int input = 0; input < 4; ++input) {
                    const Vec scaled = Vec(Ints(load(block[quad * 4 + input]) * factors) & finite);
                    place_integers(FORMAT, rounded(scaled), input, half, to + quad * m.quad_vectors());
                }
        }
        to += quads * m.quad_vectors();
    }
}

INLINE Vec block_scales(const char* block, int half) {
    const Bits both = load_as<Bits>(block);
    return Vec(half ? both & 0xffff0000 : both << 16);
}

// One column of the matrix, as its integers stand for it.
void read_column(const Matrix& m, Index column, float* out) {
    const Index half = column / LANES % 2, lane = column % LANES;
    const char* from = m.data + column / (2 * LANES) * m.panel_bytes(LANES);
    float scale = 0;
    for (Index k = 0; k < m.inputs; k += 4, from += m.quad_vectors() * sizeof(Vec)) {
        if (k % BLOCK == 0) scale = block_scales(from, half)[lane], from += sizeof(Vec);
        Ints quad[4];
        if (m.format == INT12) widen_twelves(from, quad);
        else std::memcpy(quad, from, sizeof quad);
        for (Index i = 0; i < std::min<Index>(4, m.inputs - k); ++i)
            out[k + i] = int16_t(quad[i / 2 * 2 + half][lane] >> i % 2 * 16) * scale;
    }
}
