// The stored rows of latent and sparse attention, a run at a time, and their arithmetic in float32.
//
// All of a token's heads meet the same rows, so a vector holds one feature of many heads, and the rows can be anywhere.
// A score is one chain of multiply-adds in order of feature, and a sum one chain in order of position.

constexpr Index RUN_ROWS = 48;  // that share a step of the softmax
constexpr int TILE_ROWS = 6;
constexpr Index PANEL_HEADS = 2 * LANES;  // a panel holds that many queries, in PANEL_HEADS floats for each feature
constexpr Index TASK_HEADS = 64;  // whose queries and sums stay in the second-level cache
constexpr Index STRIP = 2 * LANES;  // of features. Sums lie as [strip][head][STRIP], so they are walked in order.

// Where up to RUN_ROWS rows of a context lie. The last is repeated to fill a tile, whose surplus scores are never used.
template <class T> struct StoredRun {
    const T* rows[RUN_ROWS];
    Index count;

    Prefetcher locate(const Pool& pool, const Context& context, Index first, Index end, Prefetcher::Runs* room) {
        count = std::min(RUN_ROWS, end - first);
        for (Index i = 0; i < count; ++i) {
            const uint32_t position = context.at(first + i), page = pool.page;
            rows[i] = reinterpret_cast<const T*>(pool.keys) + context.table[position / page] * pool.block_stride +
                      position % page * pool.head_size;
        }
        std::fill(rows + count, rows + RUN_ROWS, rows[count - 1]);
        return {rows, count, Index(pool.head_size * sizeof(T)), room};
    }
};

// Calls body(first head, count) for tiles of nearly equal height. The count is a compile-time constant.
template <class Body> INLINE void each_head_tile(Index heads, Body body) {
    const Index tiles = ceil_div(heads, TILE_ROWS), height = heads / tiles, taller = heads % tiles;
    for (Index tile = 0, head = 0; tile < tiles; head += height + (tile++ < taller))
        with_count<TILE_ROWS>(height + (tile < taller), [&](auto count) { body(head, count); });
}

// A run of rows of type T, widened to floats.
template <class T> struct FloatRun {
    using Element = T;
    float* rows;
    Index width, pitch, count = 0;

    FloatRun(float* scratch, Index width) : rows(scratch), width(width), pitch(width + 16) {}
    static Index floats(Index width) { return RUN_ROWS * (width + 16); }

    static void store_row(const float* row, Index width, T* to) {
        for (Index d = 0; d < width; d += LANES) store(to + d, load(row + d));
    }

    // `query` gives a feature from its number.
    template <class Query> static void set_query(float* panel, Index lane, Index width, Query query) {
        for (Index d = 0; d < width; ++d) panel[d * PANEL_HEADS + lane] = query(d);
    }

    void read(const StoredRun<T>& stored) {
        count = stored.count;
        for (Index i = 0; i < ceil_div(count, TILE_ROWS) * TILE_ROWS; ++i)
            for (Index d = 0, size = width; d < size; d += LANES) store(rows + i * pitch + d, load(stored.rows[i] + d));
    }

    // One panel's scores for a tile of rows. `scores` is [row][score_pitch].
    void score(Index first, const float* panel, Index heads, float* scores, Index score_pitch, Prefetcher& ahead) const {
        if (heads > LANES) score_tile<2>(first, panel, scores, score_pitch, ahead);
        else score_tile<1>(first, panel, scores, score_pitch, ahead);
    }

    // Shrinks the sums, and adds the latents times `weights`, which is [row][TASK_HEADS].
    void add(Index rank, const float* weights, const float* shrinks, Index heads, float* sums) const {
        for (Index feature = 0; feature < rank; feature += STRIP)
            each_head_tile(heads, [&](Index head, auto height) {
                sum_tile<decltype(height)::value>(feature, weights + head, shrinks + head, sums + feature * heads + head * STRIP);
            });
    }

    template <int VECTORS>
    NOINLINE void score_tile(Index first, const float* panel, float* scores, Index score_pitch, Prefetcher& prefetcher) const {
        Prefetcher ahead = prefetcher;
        Vec sums[TILE_ROWS][VECTORS] = {};
        const float* tile = rows + first * pitch;
        for (Index line = 0, row_pitch = pitch, size = width; line < size; line += 16) {
            ahead.fetch<8 * 16 * sizeof(T)>();
            _Pragma("GCC unroll 4") for (Index d = line; d < line + 16; ++d)
                add_products(sums, [&](int row) INLINED { return tile[row * row_pitch + d]; },
                             [&](int v) INLINED { return load(panel + d * PANEL_HEADS + v * LANES); });
        }
        prefetcher = ahead;
        UNROLLED for (int row = 0; row < TILE_ROWS; ++row)
            UNROLLED for (int v = 0; v < VECTORS; ++v) store(scores + (first + row) * score_pitch + v * LANES, sums[row][v]);
    }

    template <int HEADS> NOINLINE void sum_tile(Index feature, const float* weights, const float* shrinks, float* sums) const {
        Vec held[HEADS][2];
        UNROLLED for (int head = 0; head < HEADS; ++head)
            UNROLLED for (int v = 0; v < 2; ++v) held[head][v] = load(sums + head * STRIP + v * LANES) * shrinks[head];
        const float* row = rows + feature;
        _Pragma("GCC unroll 2") for (Index left = count, step = pitch; left; --left, row += step, weights += TASK_HEADS)
            add_products(held, [&](int head) INLINED { return weights[head]; }, [&](int v) INLINED { return load(row + v * LANES); });
        UNROLLED for (int head = 0; head < HEADS; ++head)
            UNROLLED for (int v = 0; v < 2; ++v) store(sums + head * STRIP + v * LANES, held[head][v]);
    }
};
