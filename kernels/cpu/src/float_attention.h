// Attention in float32. A score is one chain of multiply-adds in order of feature, and an output one chain in order of
// position, over exactly the keys that the query may see.

constexpr int FLOAT_QUERIES = 6;  // in a tile
// A token's group of eight is one narrow tile. As two, the second would leave the memory idle.
constexpr int GROUP_QUERIES = 8;

// A tile of few queries is wider, or its sums would be too few to keep the multipliers busy.
template <int QUERIES> constexpr int TILE_VECTORS = 2 * QUERIES <= FLOAT_QUERIES ? MOST_VECTORS : ATTENTION_VECTORS;
template <> constexpr int TILE_VECTORS<GROUP_QUERIES> = ATTENTION_VECTORS / 2;

// sums[q][v] += scalar(q) * vector(v), with the shorter side held in registers.
template <int QUERIES, int VECTORS, class Scalar, class Vector>
INLINE void add_products(Vec (&sums)[QUERIES][VECTORS], Scalar scalar, Vector vector) {
    if constexpr (QUERIES < VECTORS) {
        Vec held[QUERIES];
        UNROLLED for (int q = 0; q < QUERIES; ++q) held[q] = splat(scalar(q));
        UNROLLED for (int v = 0; v < VECTORS; ++v) {
            const Vec passing = vector(v);
            UNROLLED for (int q = 0; q < QUERIES; ++q) sums[q][v] = fma(held[q], passing, sums[q][v]);
        }
    } else {
        Vec held[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; ++v) held[v] = vector(v);
        UNROLLED for (int q = 0; q < QUERIES; ++q) {
            const Vec passing = splat(scalar(q));
            UNROLLED for (int v = 0; v < VECTORS; ++v) sums[q][v] = fma(passing, held[v], sums[q][v]);
        }
    }
}

template <class T, int QUERIES>
NOINLINE void score_tile(const Row* queries, Index size, const T* const* strips, Row* scores, Index at, Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    constexpr int VECTORS = TILE_VECTORS<QUERIES>;
    Vec sums[QUERIES][VECTORS] = {};
    constexpr Index RUN = 64 / (LANES * sizeof(T));  // the features in a cache line
    for (Index line = 0; line < size; line += RUN) {
        ahead.fetch<VECTORS * 64>();
        UNROLLED for (Index d = line; d < line + RUN; ++d)
            add_products(sums, [&](int q) INLINED { return queries[q][d]; },
                         [&](int v) INLINED { return load(strips[v] + d * LANES); });
    }
    prefetcher = ahead;
    UNROLLED for (int q = 0; q < QUERIES; ++q)
        UNROLLED for (int v = 0; v < VECTORS; ++v) store(scores[q] + at + v * LANES, sums[q][v]);
}

template <class T, int QUERIES, int VECTORS>
NOINLINE void value_tile(const Row* weights, const Span<T>& span, Index first, Index end, Row* outputs, Index size, Index at,
                         Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    Vec sums[QUERIES][VECTORS];
    UNROLLED for (int q = 0; q < QUERIES; ++q)
        UNROLLED for (int v = 0; v < VECTORS; ++v) sums[q][v] = load(outputs[q] + at + v * LANES);
    for (Index t = first; t < end;) {
        const Index strip = t / LANES;
        const T* row = span.values(strip)[0] + t % LANES * size + at;
        ahead.fetch<LANES * VECTORS * LANES * sizeof(T)>();
        for (const Index stop = std::min(end, (strip + 1) * LANES); t < stop; ++t, row += size)
            add_products(sums, [&](int q) INLINED { return weights[q][t]; },
                         [&](int v) INLINED { return load(row + v * LANES); });
    }
    prefetcher = ahead;
    UNROLLED for (int q = 0; q < QUERIES; ++q)
        UNROLLED for (int v = 0; v < VECTORS; ++v) store(outputs[q] + at + v * LANES, sums[q][v]);
}

template <class T, int QUERIES>
INLINE void add_values(const Row* weights, const Span<T>& span, Index first, Index end, Row* outputs, Index size,
                       Prefetcher& ahead) {
    if (first >= end) return;
    Index at = 0;
    for (; at + TILE_VECTORS<QUERIES> * LANES <= size; at += TILE_VECTORS<QUERIES> * LANES)
        value_tile<T, QUERIES, TILE_VECTORS<QUERIES>>(weights, span, first, end, outputs, size, at, ahead);
    for (; at + 2 * LANES <= size; at += 2 * LANES) value_tile<T, QUERIES, 2>(weights, span, first, end, outputs, size, at, ahead);
    if (at < size) value_tile<T, QUERIES, 1>(weights, span, first, end, outputs, size, at, ahead);
}

// Turns scores into weights, and rescales the outputs so far. The queries go together to hide each other's latency.
template <int QUERIES>
INLINE void weigh(Row* scores, const Index* firsts, const Index* ends, Softmax* softmax, Row* outputs, Index size) {
    Vec shrinks[QUERIES];
    const Seen seen = raise_peaks<QUERIES>(scores, firsts, ends, softmax, shrinks);
    for (Index d = 0; d < size; d += LANES)
        UNROLLED for (int q = 0; q < QUERIES; ++q) store(outputs[q] + d, load(outputs[q] + d) * shrinks[q]);
    for (int v = 0; v < 16 / LANES; ++v) {
        Vec totals[QUERIES];
        UNROLLED for (int q = 0; q < QUERIES; ++q) totals[q] = softmax[q].total.sums[v];
        for (Index t = seen.low + v * LANES; t < seen.high; t += 16)
            UNROLLED for (int q = 0; q < QUERIES; ++q) {
                const Vec weight = power_of_two(load(scores[q] + t) - softmax[q].peak);
                store(scores[q] + t, weight);
                totals[q] += weight;
            }
        UNROLLED for (int q = 0; q < QUERIES; ++q) softmax[q].total.sums[v] = totals[q];
    }
}

// A task's queries, which meet keys and values of type T.
template <class T> struct FloatQueries {
    using Element = T;
    static constexpr int TILE = FLOAT_QUERIES, LONE_TILE = GROUP_QUERIES;
    alignas(64) Row rows[TASK_QUERIES];

    void set(Index query, const float* from, Index size, float scale) {
        for (Index d = 0; d < size; d += LANES) store(rows[query] + d, load(from + d) * scale);
    }

    // Takes QUERIES queries, from `first` on, through a span. `firsts` and `ends` bound what each sees of it; both rise,
    // and a query may see nothing.
    template <int QUERIES>
    void attend(Span<T>& span, Index first, const Index* firsts, const Index* ends, Index size, Softmax* softmax, Row* outputs,
                Prefetcher& ahead) {
        static_assert(SPAN + (MOST_VECTORS - 1) * LANES <= PITCH);
        alignas(64) Row scores[QUERIES];
        for (Index strip = firsts[0] / LANES; strip * LANES < ends[QUERIES - 1]; strip += TILE_VECTORS<QUERIES>)
            score_tile<T, QUERIES>(rows + first, size, span.keys(strip), scores, strip * LANES, ahead);
        weigh<QUERIES>(scores, firsts, ends, softmax, outputs, size);
        // A weight of zero would not hide a NaN, so each query takes alone what the others may not see.
        const Index shared_first = firsts[QUERIES - 1], shared_end = std::max(shared_first, ends[0]);
        for (int q = 0; q < QUERIES; ++q)
            add_values<T, 1>(scores + q, span, firsts[q], std::min(ends[q], shared_first), outputs + q, size, ahead);
        add_values<T, QUERIES>(scores, span, shared_first, shared_end, outputs, size, ahead);
        for (int q = 0; q < QUERIES; ++q) add_values<T, 1>(scores + q, span, shared_end, ends[q], outputs + q, size, ahead);
    }
};
