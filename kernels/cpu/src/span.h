// What attention's two kinds of tile share: a span of keys and values, and the softmax that runs from span to span.

constexpr Index SPAN = 256;
constexpr Index TASK_QUERIES = 8 * INTEGER_ROWS;
constexpr int MOST_VECTORS = 4;  // of keys, in a tile
// Room for a tile of keys that starts at the end of a span. No power of two, so rows spread over the cache's sets.
constexpr Index PITCH = std::max(SPAN, MAX_HEAD_SIZE) + 48;

using Row = float[PITCH];

// Positions [first, end) of one sequence and KV head, within one span.
struct Reach {
    const int32_t* table;
    Index head, first, end;
};

// A span's strips of LANES positions: its keys, its values, and a few more to fill a tile whose surplus scores are
// never used.
template <class T> struct Span {
    const T* strips[2 * SPAN / LANES + MOST_VECTORS];
    Index count;  // the strips of keys, and of values
    Index unread;  // the first strip that no tile has met yet

    const T* const* keys(Index strip) const { return strips + strip; }
    const T* const* values(Index strip) const { return strips + count + strip; }

    // `room` has SPAN / LANES rows. Strips that were copied are in the cache already.
    Prefetcher locate(const Pool& pool, Index layer, const Reach& reach, T* spare, Prefetcher::Runs* room) {
        unread = reach.first % SPAN / LANES;
        count = ceil_div(reach.end, LANES) - reach.first / LANES;
        const T** const first = strips + unread;
        if (has_strips(pool)) list(pool, layer, reach, first);
        else copy(pool, layer, reach, first, spare);
        std::fill_n(first + 2 * count, MOST_VECTORS, *first);
        return {first, has_strips(pool) ? 2 * count : 0, Index(LANES * pool.head_size * sizeof(T)), room};
    }

    static void list(const Pool& pool, Index layer, const Reach& reach, const T** to) {
        const Index start = reach.first / LANES * LANES, first_page = start / pool.page;
        for (const char* plane : {pool.keys, pool.values}) {
            Index page = first_page, offset = start - page * pool.page;
            for (Index t = start; t < reach.end; t += LANES) {
                *to++ = reinterpret_cast<const T*>(plane) + pool.page_start(layer, reach.table[page], reach.head) +
                        offset * pool.head_size;
                if ((offset += LANES) == pool.page) ++page, offset = 0;
            }
        }
    }

    // Forms strips from pages that are not made of them.
    void copy(const Pool& pool, Index layer, const Reach& reach, const T** to, T* spare) const {
        const Index size = pool.head_size, start = reach.first / LANES * LANES;
        for (Index t = start; t < reach.end; ++t) {
            const Index block = reach.table[t / pool.page], i = t - start;
            const Entry<T> from = entry_at<T>(pool, layer, block, reach.head, t % pool.page);
            const Entry<T> into = entry_in(spare, spare + count * LANES * size, i, size, true);
            into.fill(from.key, from.value, size);
        }
        for (Index i = 0; i < 2 * count; ++i) *to++ = spare + i * LANES * size;
    }
};

struct Softmax {
    Chains<16> total;
    float peak;
};

// The positions of a span that a tile's queries see between them, widened to whole turns of a softmax's chains.
struct Seen {
    Index low, high;
};

// Hides the scores that each query does not see, and raises its peak to the others. `shrinks` takes its sums so far to
// the new peak. What a query does not see then weighs exactly 0, and changes no bit.
template <int QUERIES>
INLINE Seen raise_peaks(Row* scores, const Index* firsts, const Index* ends, Softmax* softmax, Vec* shrinks) {
    const Index low = firsts[0] / 16 * 16, high = ceil_div(ends[QUERIES - 1], 16) * 16;
    if (firsts[QUERIES - 1] > low || ends[0] < high)
        for (int q = 0; q < QUERIES; ++q) {
            std::fill(scores[q] + low, scores[q] + firsts[q], -INFINITY);
            std::fill(scores[q] + std::max(low, ends[q]), scores[q] + high, -INFINITY);
        }
    Vec peaks[QUERIES];
    UNROLLED for (int q = 0; q < QUERIES; ++q) peaks[q] = splat(softmax[q].peak);
    for (Index t = low; t < high; t += LANES)
        UNROLLED for (int q = 0; q < QUERIES; ++q) peaks[q] = larger(peaks[q], load(scores[q] + t));
    UNROLLED for (int q = 0; q < QUERIES; ++q) {
        const float peak = largest_lane(peaks[q]);
        shrinks[q] = power_of_two(splat(softmax[q].peak - peak));
        softmax[q].peak = peak;
        UNROLLED for (Vec& sum : softmax[q].total.sums) sum *= shrinks[q];
    }
    return {low, high};
}
