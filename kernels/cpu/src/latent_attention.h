// The arithmetic of latent and sparse attention. All of a token's heads meet the same rows, so a vector holds one
// feature of many heads, and the rows can be anywhere. A score is one chain of multiply-adds in order of feature, and a
// span's sum one chain in order of position. Spans are merged in order, so nothing depends on how tasks are cut.

constexpr Index RUN_ROWS = 48;  // that are widened together, and share a step of the softmax
constexpr Index SPAN_ROWS = 10 * RUN_ROWS;  // that have a softmax of their own
constexpr int TILE_ROWS = 6;
constexpr Index PANEL_HEADS = 2 * LANES;
constexpr Index TASK_HEADS = 64;  // whose queries and sums stay in the second-level cache

void store_row(const float* row, const Pool& pool, Index slot) {
    with_kv_element(pool.format, [&](auto element) {
        using T = decltype(element);
        if constexpr (!std::is_same_v<T, int16_t>) {
            T* to = reinterpret_cast<T*>(pool.keys) + pool.page_start(0, slot / pool.page, 0) + slot % pool.page * pool.head_size;
            for (Index d = 0; d < pool.head_size; d += LANES) store(to + d, load(row + d));
        }
    });
}

// Up to RUN_ROWS rows of a context, as floats.
struct RowRun {
    float* rows;
    Index width, pitch, count = 0;
    const char* next[RUN_ROWS] = {};  // where the rows of the run after this one are stored
    Index itemsize = 0;

    RowRun(float* scratch, Index width) : rows(scratch), width(width), pitch(width + 16) {}
    static Index floats(Index width) { return RUN_ROWS * (width + 16); }

    void read(const Pool& pool, const Context& context, Index first, Index end) {
        count = std::min(RUN_ROWS, end - first);
        with_kv_element(pool.format, [&](auto element) {
            using T = decltype(element);
            if constexpr (!std::is_same_v<T, int16_t>) {
                auto stored = [&](Index i) INLINED {
                    const uint32_t position = context.at(std::min(i, end - 1)), page = pool.page;
                    return reinterpret_cast<const T*>(pool.keys) + context.table[position / page] * pool.block_stride + position % page * width;
                };
                // The last tile is filled with copies of the last row, whose scores are never used.
                for (Index i = 0; i < ceil_div(count, TILE_ROWS) * TILE_ROWS; ++i) {
                    const T* from = stored(first + i);
                    float* to = rows + i * pitch;
                    for (Index d = 0, size = width; d < size; d += LANES) store(to + d, load(from + d));
                    next[i] = reinterpret_cast<const char*>(stored(first + RUN_ROWS + i));
                }
                itemsize = sizeof(T);
            }
        });
    }
};

// Queries lie in panels of [feature][PANEL_HEADS]. This is where a head's first feature goes.
INLINE float* place_in_panels(float* panels, Index head, Index width) {
    return panels + head / PANEL_HEADS * PANEL_HEADS * width + head % PANEL_HEADS;
}

// Meanwhile it prefetches the next run's rows from `ahead` to `ahead_end`.
template <int VECTORS>
NOINLINE void row_score_tile(const RowRun& run, Index first, const float* panel, Index ahead, Index ahead_end, float* scores, Index pitch) {
    Vec sums[TILE_ROWS][VECTORS] = {};
    const float* rows = run.rows + first * run.pitch;
    const Index row_pitch = run.pitch, width = run.width;
    for (Index line = 0; line < width; line += 16) {
        for (Index i = ahead; i < ahead_end; ++i) __builtin_prefetch(run.next[i] + line * run.itemsize, 0, 2);
        _Pragma("GCC unroll 4") for (Index d = line; d < line + 16; ++d)
            add_products(sums, [&](int row) INLINED { return rows[row * row_pitch + d]; },
                         [&](int v) INLINED { return load(panel + d * PANEL_HEADS + v * LANES); });
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; ++row)
        UNROLLED for (int v = 0; v < VECTORS; ++v) store(scores + (first + row) * pitch + v * LANES, sums[row][v]);
}

// Fills `scores`, which is [row][pitch], for whole vectors of heads.
void score_run(const RowRun& run, const float* panels, Index heads, float* scores, Index pitch) {
    const Index count = ceil_div(heads, PANEL_HEADS);
    for (Index first = 0; first < run.count; first += TILE_ROWS)
        for (Index panel = 0; panel < count; ++panel) {
            const Index head = panel * PANEL_HEADS;
            const Index ahead = first + TILE_ROWS * panel / count, ahead_end = first + TILE_ROWS * (panel + 1) / count;
            const auto tile = heads - head > LANES ? row_score_tile<2> : row_score_tile<1>;
            tile(run, first, panels + head * run.width, ahead, ahead_end, scores + head, pitch);
        }
}

// The softmax of a task's heads, from run to run.
struct HeadSoftmax {
    float peaks[TASK_HEADS], totals[TASK_HEADS], shrinks[TASK_HEADS] = {};

    HeadSoftmax() { std::fill_n(peaks, TASK_HEADS, -3e38f), std::fill_n(totals, TASK_HEADS, 0.f); }

    // Turns scores into weights. `shrinks` then takes the sums so far to the new peaks.
    void weigh(float* scores, Index rows, Index heads) {
        for (Index head = 0; head < heads; head += LANES) {
            Vec peak = load(peaks + head);
            for (Index row = 0; row < rows; ++row) peak = larger(peak, load(scores + row * TASK_HEADS + head));
            const Vec shrink = power_of_two(load(peaks + head) - peak);
            Vec total = load(totals + head) * shrink;
            for (Index row = 0; row < rows; ++row) {
                const Vec weight = power_of_two(load(scores + row * TASK_HEADS + head) - peak);
                store(scores + row * TASK_HEADS + head, weight);
                total += weight;
            }
            store(peaks + head, peak), store(totals + head, total), store(shrinks + head, shrink);
        }
    }
};

// `sums` is [head][VECTORS] vectors, of the features from `feature` on.
template <int HEADS, int VECTORS>
NOINLINE void latent_sum_tile(const RowRun& run, Index feature, const float* weights, const float* shrinks, float* sums) {
    Vec held[HEADS][VECTORS];
    UNROLLED for (int head = 0; head < HEADS; ++head)
        UNROLLED for (int v = 0; v < VECTORS; ++v) held[head][v] = load(sums + (head * VECTORS + v) * LANES) * shrinks[head];
    const float* row = run.rows + feature;
    const Index pitch = run.pitch;
    _Pragma("GCC unroll 2") for (Index left = run.count; left; --left, row += pitch, weights += TASK_HEADS)
        add_products(held, [&](int head) INLINED { return weights[head]; }, [&](int v) INLINED { return load(row + v * LANES); });
    UNROLLED for (int head = 0; head < HEADS; ++head)
        UNROLLED for (int v = 0; v < VECTORS; ++v) store(sums + (head * VECTORS + v) * LANES, held[head][v]);
}

constexpr Index STRIP = 2 * LANES;  // of features. Sums lie as [strip][head][STRIP], so they are walked in order.

void add_latents(const RowRun& run, Index rank, const float* weights, const float* shrinks, Index heads, float* sums) {
    const Index tiles = ceil_div(heads, TILE_ROWS), height = heads / tiles, taller = heads % tiles;
    for (Index feature = 0; feature < rank; feature += STRIP)
        for (Index tile = 0, head = 0; tile < tiles; head += height + (tile++ < taller))
            with_count<TILE_ROWS>(height + (tile < taller), [&](auto count) {
                latent_sum_tile<decltype(count)::value, 2>(run, feature, weights + head, shrinks + head, sums + feature * heads + head * STRIP);
            });
}

// Some heads of one token, and what they have gathered from the spans so far.
struct HeadGroup {
    float *latents, *panels, *sums;  // the first head's latent query is replaced by its result
    Index heads, rank, stride;  // from one head's latent to the next
    HeadSoftmax softmax;

    static Index sum_floats(Index heads, Index rank) { return heads * ceil_div(rank, STRIP) * STRIP; }
    static Index floats(Index rank, Index width) { return TASK_HEADS * width + sum_floats(TASK_HEADS, rank); }

    void begin(const LatentQueries& queries, Index tokens, Index token, Index first, Index count, Index width, float* scratch) {
        heads = count, rank = queries.rank, stride = tokens * rank;
        latents = queries.latents + first * stride + token * rank;
        panels = scratch, sums = panels + TASK_HEADS * width;
        std::fill_n(panels, ceil_div(heads, PANEL_HEADS) * PANEL_HEADS * width, 0.f);
        std::fill_n(sums, sum_floats(heads, rank), 0.f);
        const float scale = queries.scale * LOG2_E;
        for (Index head = 0; head < heads; ++head) {
            const float* rotated = queries.rotated + ((first + head) * tokens + token) * (width - rank);
            float* to = place_in_panels(panels, head, width);
            for (Index d = 0; d < rank; ++d) to[d * PANEL_HEADS] = latents[head * stride + d] * scale;
            for (Index d = rank; d < width; ++d) to[d * PANEL_HEADS] = rotated[d - rank] * scale;
        }
    }

    // The span from `start` on, by itself.
    HeadSoftmax attend(const Pool& pool, const Context& context, Index start, RowRun run, float* span_sums) const {
        HeadSoftmax span;
        alignas(64) float scores[RUN_ROWS * TASK_HEADS];
        std::fill_n(span_sums, sum_floats(heads, rank), 0.f);
        for (Index first = start; first < std::min(start + SPAN_ROWS, context.count); first += RUN_ROWS) {
            run.read(pool, context, first, context.count);
            score_run(run, panels, heads, scores, TASK_HEADS);
            span.weigh(scores, run.count, heads);
            add_latents(run, rank, scores, span.shrinks, heads, span_sums);
        }
        return span;
    }

    void merge(const HeadSoftmax& span, const float* span_sums) {
        for (Index head = 0; head < heads; ++head) {
            const float peak = std::max(softmax.peaks[head], span.peaks[head]);
            const Vec shrink = power_of_two(splat(softmax.peaks[head] - peak)), gain = power_of_two(splat(span.peaks[head] - peak));
            softmax.peaks[head] = peak;
            softmax.totals[head] = softmax.totals[head] * shrink[0] + span.totals[head] * gain[0];
            for (Index d = 0; d < rank; d += LANES) {
                const Index at = place(head, d);
                store(sums + at, fma(load(span_sums + at), gain, load(sums + at) * shrink));
            }
        }
    }

    // Heads that met no row give zeros.
    void finish() {
        for (Index head = 0; head < heads; ++head) {
            const float inverse = softmax.totals[head] == 0 ? 0.f : 1.f / softmax.totals[head];
            for (Index d = 0; d < rank; d += LANES) store(latents + head * stride + d, load(sums + place(head, d)) * inverse);
        }
    }

    Index place(Index head, Index feature) const { return feature / STRIP * STRIP * heads + head * STRIP + feature % STRIP; }
};

void attend_to_latents(Team& team, const LatentQueries& queries, const Pool& pool, const std::vector<Context>& contexts) {
    const Index tokens = contexts.size(), width = pool.head_size, threads = team.size();
    // With few tokens, the threads divide the heads, and if that is not enough, the spans.
    const Index wanted = std::max(ceil_div(queries.heads, TASK_HEADS), ceil_div(threads, tokens));
    const Index share = ceil_div(queries.heads, wanted * PANEL_HEADS) * PANEL_HEADS;
    const Index per_token = ceil_div(queries.heads, share), count = tokens * per_token;
    const Index wave = count < threads ? ceil_div(2 * threads, count) : 0;  // the spans of a group that run at once
    const Index group_floats = HeadGroup::floats(queries.rank, width), sum_floats = HeadGroup::sum_floats(share, queries.rank);
    float* runs = team.scratch(threads * (RowRun::floats(width) + group_floats) + std::max(threads, count * wave) * sum_floats);
    float *of_groups = runs + threads * RowRun::floats(width), *of_spans = of_groups + threads * group_floats;
    auto begin = [&](HeadGroup& group, Index number, Index place) {
        const Index first = number % per_token * share, heads = std::min(share, queries.heads - first);
        group.begin(queries, tokens, number / per_token, first, heads, width, of_groups + place * group_floats);
    };
    auto attend = [&](const HeadGroup& group, Index number, Index start, int thread, Index place) {
        const RowRun run(runs + thread * RowRun::floats(width), width);
        return group.attend(pool, contexts[number / per_token], start, run, of_spans + place * sum_floats);
    };
    if (!wave)
        return team.run(count, [&](Index number, int thread) {
            HeadGroup group;
            begin(group, number, thread);
            for (Index start = 0; start < contexts[number / per_token].count; start += SPAN_ROWS)
                group.merge(attend(group, number, start, thread, thread), of_spans + thread * sum_floats);
            group.finish();
        });

    std::vector<HeadGroup> groups(count);
    std::vector<HeadSoftmax> spans(count * wave);
    Index longest = 0;
    for (const Context& context : contexts) longest = std::max(longest, context.count);
    team.run(count, [&](Index number) { begin(groups[number], number, number); });
    for (Index base = 0; base < longest; base += wave * SPAN_ROWS) {
        team.run(count * wave, [&](Index task, int thread) {
            spans[task] = attend(groups[task / wave], task / wave, base + task % wave * SPAN_ROWS, thread, task);
        });
        team.run(count, [&](Index number) {
            for (Index i = 0; i < wave && base + i * SPAN_ROWS < contexts[number / per_token].count; ++i)
                groups[number].merge(spans[number * wave + i], of_spans + (number * wave + i) * sum_floats);
        });
    }
    team.run(count, [&](Index number) { groups[number].finish(); });
}

void score_tokens(Team& team, const IndexQueries& index, const Pool& pool, const std::vector<Context>& contexts) {
    constexpr Index TASK_ROWS = 32 * RUN_ROWS;
    const Index tokens = contexts.size(), width = pool.head_size, padded = ceil_div(index.heads, 32) * 32;
    const Index floats = padded * (width + 1 + RUN_ROWS) + RowRun::floats(width);
    float* scratch = team.scratch(team.size() * floats);
    // Neighbouring tasks read the same rows for different tokens, and so find them in the cache.
    team.run(ceil_div(index.pitch, TASK_ROWS) * tokens, [&](Index task, int thread) {
        const Index token = task % tokens, start = task / tokens * TASK_ROWS;
        const Index end = std::min(start + TASK_ROWS, contexts[token].count);
        if (start >= end) return;
        float *panels = scratch + thread * floats, *weights = panels + padded * width, *products = weights + padded;
        RowRun run(products + padded * RUN_ROWS, width);
        std::fill(panels, run.rows, 0.f);
        std::copy_n(index.weights + token * index.heads, index.heads, weights);
        for (Index head = 0; head < index.heads; ++head) {
            const float* query = index.queries + (token * index.heads + head) * width;
            float* to = place_in_panels(panels, head, width);
            for (Index d = 0; d < width; ++d) to[d * PANEL_HEADS] = query[d];
        }
        for (Index first = start; first < end; first += RUN_ROWS) {
            run.read(pool, contexts[token], first, end);
            score_run(run, panels, index.heads, products, padded);
            for (Index row = 0; row < run.count; ++row) {
                Chains<16> score{};
                for (Index head = 0; head < padded; head += 16)
                    UNROLLED for (int v = 0; v < 16 / LANES; ++v) {
                        const Vec product = load(products + row * padded + head + v * LANES);
                        score.sums[v] = fma(load(weights + head + v * LANES), larger(Vec{}, product), score.sums[v]);
                    }
                index.scores[token * index.pitch + first + row] = score.total();
            }
        }
    });
}
