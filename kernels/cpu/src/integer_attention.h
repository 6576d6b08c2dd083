// Attention over the integers of integer_kv.h. A query is rounded once. In each span its softmax weights, times the
// values' scales, are rounded to integer shares. Scores and each span's outputs are exact sums, so their order is free.
// A position that a query does not see has a share of 0, and no part in any scale.

static_assert((double(SHARES) + SPAN / 2 + 1) * VALUE_PEAK <= INT32_MAX);

using IntegerRow = int16_t[PITCH];
using SumRow = int32_t[PITCH];

// The scores of two strips of keys.
template <int QUERIES, bool VNNI>
NOINLINE void integer_scores(const IntegerRow* queries, const float* query_scales, const int16_t* const* strips,
                             const float* key_scales, Index size, Row* scores, Index at, Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    PairSums sums[QUERIES][2] = {};
    const int16_t *first = strips[0], *second = strips[1], *query = queries[0];
    constexpr Index RUN = 64 / LANES;  // features
    for (Index i = 0; i < size * LANES; i += RUN * LANES, query += RUN) {
        ahead.fetch<2 * RUN * LANES * sizeof(int16_t)>();
        UNROLLED for (Index d = 0; d < RUN; d += 2) {
            const Ints keys[2] = {load_as<Ints>(first + i + d * LANES), load_as<Ints>(second + i + d * LANES)};
            UNROLLED for (int q = 0; q < QUERIES; ++q) add_pairs<VNNI>(query + q * PITCH + d, keys[0], keys[1], sums[q][0], sums[q][1]);
        }
    }
    prefetcher = ahead;
    UNROLLED for (int v = 0; v < 2; ++v) {
        const Vec scales = load(key_scales + at + v * LANES);
        UNROLLED for (int q = 0; q < QUERIES; ++q)
            store(scores[q] + at + v * LANES, __builtin_convertvector(Ints(sums[q][v]), Vec) * scales * query_scales[q]);
    }
}

// Adds strips `first` to `end` of the values to two vectors of features, from `at` on.
template <int QUERIES, bool VNNI>
NOINLINE void integer_values(const IntegerRow* shares, const Span<int16_t>& span, Index first, Index end, Index size, Index at,
                             SumRow* totals, Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    PairSums sums[QUERIES][2] = {};
    const Index second = at + LANES < size ? 2 * LANES : 0;  // a head may end after the first vector
    const int16_t* share = shares[0] + first * LANES;
    for (const int16_t *const *strip = span.values(first), *const *stop = span.values(end); strip < stop; ++strip, share += LANES) {
        const int16_t *pair = strip[0] + 2 * at;
        ahead.fetch<2 * LANES * LANES * sizeof(int16_t)>();
        UNROLLED for (Index t = 0; t < LANES; t += 2, pair += 2 * size) {
            const Ints values[2] = {load_as<Ints>(pair), load_as<Ints>(pair + second)};
            UNROLLED for (int q = 0; q < QUERIES; ++q)
                add_pairs<VNNI>(share + q * PITCH + t, values[0], values[1], sums[q][0], sums[q][1]);
        }
    }
    prefetcher = ahead;
    UNROLLED for (int q = 0; q < QUERIES; ++q)
        UNROLLED for (int v = 0; v < 2; ++v) *reinterpret_cast<Ints*>(totals[q] + at + v * LANES) = Ints(sums[q][v]);
}

// Turns a query's scores into softmax weights times the values' scales. Returns the factor that makes shares of those.
INLINE float weigh_values(float* scores, const float* value_scales, Seen seen, Softmax& softmax) {
    const Vec peak = splat(softmax.peak);
    Chains<16> total = softmax.total, sum{};
    Vec largest = Vec(Ints{} + LEAST_PEAK_BITS);
    for (Index first = seen.low; first < seen.high; first += 16)
        UNROLLED for (int v = 0; v < 16 / LANES; ++v) {
            const Index t = first + v * LANES;
            const Vec weight = power_of_two(load(scores + t) - peak), scaled = weight * load(value_scales + t);
            store(scores + t, scaled);
            total.sums[v] += weight;
            sum.sums[v] += scaled;
            largest = larger(scaled, largest);
        }
    softmax.total = total;
    return INT16_MAX / std::max(largest_lane(largest), sum.total() * (INT16_MAX / SHARES));
}

// A task's queries, with the interface of FloatQueries.
template <bool VNNI> struct IntegerQueries {
    using Element = int16_t;
    static constexpr int TILE = INTEGER_ROWS, LONE_TILE = INTEGER_ROWS;
    alignas(64) IntegerRow rows[TASK_QUERIES];
    alignas(64) Row key_scales, value_scales = {};  // of the span, as far as it has been read
    float scales[TASK_QUERIES];

    void set(Index query, const float* from, Index size, float scale) {
        scales[query] = round_scaled(from, size, fitting_factor(from, size, INT16_MAX, QUERY_NORM), rows[query]) * scale;
    }

    template <int QUERIES>
    void attend(Span<int16_t>& span, Index first, const Index* firsts, const Index* ends, Index size, Softmax* softmax,
                Row* outputs, Prefetcher& ahead) {
        const Index first_strip = firsts[0] / LANES, end_strip = ceil_div(ends[QUERIES - 1], LANES);
        alignas(64) Row scores[QUERIES];
        for (Index strip = first_strip; strip < end_strip; strip += 2) {
            for (Index& next = span.unread; next < strip + 2; ++next)
                read_scales(*span.keys(next), key_scales + next * LANES, value_scales + next * LANES);
            integer_scores<QUERIES, VNNI>(rows + first, scales + first, span.keys(strip), key_scales, size, scores, strip * LANES,
                                          ahead);
        }

        Vec shrinks[QUERIES];
        float factors[QUERIES];
        alignas(64) IntegerRow shares[QUERIES];
        alignas(64) SumRow totals[QUERIES];
        const Seen seen = raise_peaks<QUERIES>(scores, firsts, ends, softmax, shrinks);
        for (int q = 0; q < QUERIES; ++q) factors[q] = weigh_values(scores[q], value_scales, seen, softmax[q]);
        for (Index t = seen.low; t < seen.high; t += 16)
            UNROLLED for (int q = 0; q < QUERIES; ++q) round_sixteen(scores[q] + t, splat(factors[q]), shares[q] + t);

        for (Index at = 0; at < size; at += 2 * LANES)
            integer_values<QUERIES, VNNI>(shares, span, first_strip, end_strip, size, at, totals, ahead);
        for (int q = 0; q < QUERIES; ++q) {
            const Vec scale = splat(1 / factors[q]);
            for (Index d = 0; d < size; d += LANES) {
                const Vec sum = __builtin_convertvector(load_as<Ints>(totals[q] + d), Vec);
                store(outputs[q] + d, load(outputs[q] + d) * shrinks[q] + sum * scale);
            }
        }
    }
};
