// Latent attention and the indexer's scores, over runs of rows in either arithmetic. Spans are merged in order, so
// nothing depends on how tasks are cut.

constexpr Index SPAN_ROWS = 10 * RUN_ROWS;  // that have a softmax of their own

// Calls `body` with a null pointer to the kind of run that suits the pool.
template <bool VNNI, class Body> void with_run(const Pool& pool, Body body) {
    with_kv_element(pool.format, [&](auto element) {
        using T = decltype(element);
        body(static_cast<std::conditional_t<std::is_same_v<T, int16_t>, IntegerRun<VNNI>, FloatRun<T>>*>(nullptr));
    });
}

void store_row(const float* row, const Pool& pool, Index slot) {
    with_run<false>(pool, [&](auto* kind) {
        using Run = std::remove_pointer_t<decltype(kind)>;
        auto* page = reinterpret_cast<typename Run::Element*>(pool.keys) + pool.page_start(0, slot / pool.page, 0);
        Run::store_row(row, pool.head_size, page + slot % pool.page * pool.head_size);
    });
}

// One token's queries for some heads, which lie in panels.
template <class Run> struct QueryPanels {
    float* panels;
    Index heads, width;

    // `query` gives a feature from the head's number and its own.
    template <class Query> void set(Query query) const {
        std::fill_n(panels, ceil_div(heads, PANEL_HEADS) * PANEL_HEADS * width, 0.f);
        for (Index head = 0; head < heads; ++head)
            Run::set_query(panels + (head - head % PANEL_HEADS) * width, head % PANEL_HEADS, width,
                           [&](Index d) INLINED { return query(head, d); });
    }

    // For each run of rows from `first` to `end`, fills `scores`, which is [row][pitch], and calls body(its first row).
    template <class Body>
    void score(Run& run, const Pool& pool, const Context& context, Index first, Index end, float* scores, Index pitch, Body body) const {
        if (first >= end) return;
        StoredRun<typename Run::Element> stored[2];  // the one in use, and the next, which is prefetched meanwhile
        Prefetcher::Runs room[RUN_ROWS / Prefetcher::STREAMS];
        Prefetcher ahead = stored[0].locate(pool, context, first, end, room);
        for (int which = 0; first < end; first += RUN_ROWS, which = !which) {
            ahead.finish();
            if (first + RUN_ROWS < end) ahead = stored[!which].locate(pool, context, first + RUN_ROWS, end, room);
            ahead.pace = ceil_div(heads, PANEL_HEADS);
            run.read(stored[which]);
            for (Index row = 0; row < run.count; row += TILE_ROWS)
                for (Index head = 0; head < heads; head += PANEL_HEADS)
                    run.score(row, panels + head * width, heads - head, scores + head, pitch, ahead);
            body(first);
        }
    }
};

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

// Some heads of one token, and what they have gathered from the spans so far.
template <class Run> struct HeadGroup {
    QueryPanels<Run> panels;
    float *latents, *sums;  // the first head's latent query is replaced by its result
    Index heads, rank, stride;  // from one head's latent to the next
    HeadSoftmax softmax;

    static Index sum_floats(Index heads, Index rank) { return heads * ceil_div(rank, STRIP) * STRIP; }
    static Index floats(Index rank, Index width) { return TASK_HEADS * width + sum_floats(TASK_HEADS, rank); }

    void begin(const LatentQueries& queries, Index tokens, Index token, Index first, Index count, Index width, float* scratch) {
        heads = count, rank = queries.rank, stride = tokens * rank;
        latents = queries.latents + first * stride + token * rank;
        panels = {scratch, heads, width}, sums = scratch + TASK_HEADS * width;
        std::fill_n(sums, sum_floats(heads, rank), 0.f);
        const float scale = queries.scale * LOG2_E;
        panels.set([&](Index head, Index d) INLINED {
            const float* rotated = queries.rotated + ((first + head) * tokens + token) * (width - rank);
            return (d < rank ? latents[head * stride + d] : rotated[d - rank]) * scale;
        });
    }

    // The span from `start` on, by itself.
    HeadSoftmax attend(const Pool& pool, const Context& context, Index start, Run run, float* span_sums) const {
        HeadSoftmax span;
        alignas(64) float scores[RUN_ROWS * TASK_HEADS];
        std::fill_n(span_sums, sum_floats(heads, rank), 0.f);
        panels.score(run, pool, context, start, std::min(start + SPAN_ROWS, context.count), scores, TASK_HEADS, [&](Index) {
            span.weigh(scores, run.count, heads);
            run.add(rank, scores, span.shrinks, heads, span_sums);
        });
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

template <class Run>
void attend_in_runs(Run*, Team& team, const LatentQueries& queries, const Pool& pool, const std::vector<Context>& contexts) {
    using Group = HeadGroup<Run>;
    const Index tokens = contexts.size(), width = pool.head_size, threads = team.size();
    // With few tokens, the threads divide the heads, and if that is not enough, the spans.
    const Index wanted = std::max(ceil_div(queries.heads, TASK_HEADS), ceil_div(threads, tokens));
    const Index share = ceil_div(queries.heads, wanted * PANEL_HEADS) * PANEL_HEADS;
    const Index per_token = ceil_div(queries.heads, share), count = tokens * per_token;
    const Index wave = count < threads ? ceil_div(2 * threads, count) : 0;  // the spans of a group that run at once
    const Index group_floats = Group::floats(queries.rank, width), sum_floats = Group::sum_floats(share, queries.rank);
    float* runs = team.scratch(threads * (Run::floats(width) + group_floats) + std::max(threads, count * wave) * sum_floats);
    float *of_groups = runs + threads * Run::floats(width), *of_spans = of_groups + threads * group_floats;
    auto begin = [&](Group& group, Index number, Index place) {
        const Index first = number % per_token * share, heads = std::min(share, queries.heads - first);
        group.begin(queries, tokens, number / per_token, first, heads, width, of_groups + place * group_floats);
    };
    auto attend = [&](const Group& group, Index number, Index start, int thread, Index place) {
        const Run run(runs + thread * Run::floats(width), width);
        return group.attend(pool, contexts[number / per_token], start, run, of_spans + place * sum_floats);
    };
    if (!wave)
        return team.run(count, [&](Index number, int thread) {
            Group group;
            begin(group, number, thread);
            for (Index start = 0; start < contexts[number / per_token].count; start += SPAN_ROWS)
                group.merge(attend(group, number, start, thread, thread), of_spans + thread * sum_floats);
            group.finish();
        });

    std::vector<Group> groups(count);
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

template <class Run>
void score_in_runs(Run*, Team& team, const IndexQueries& index, const Pool& pool, const std::vector<Context>& contexts) {
    constexpr Index TASK_ROWS = 64 * RUN_ROWS;
    const Index tokens = contexts.size(), width = pool.head_size, padded = ceil_div(index.heads, 32) * 32;
    const Index floats = padded * (width + 1 + RUN_ROWS) + Run::floats(width);
    float* scratch = team.scratch(team.size() * floats);
    // Neighbouring tasks read the same rows for different tokens, and so find them in the cache.
    team.run(ceil_div(index.pitch, TASK_ROWS) * tokens, [&](Index task, int thread) {
        const Index token = task % tokens, start = task / tokens * TASK_ROWS;
        const Index end = std::min(start + TASK_ROWS, contexts[token].count);
        if (start >= end) return;
        const QueryPanels<Run> panels{scratch + thread * floats, index.heads, width};
        float *weights = panels.panels + padded * width, *products = weights + padded;
        Run run(products + padded * RUN_ROWS, width);
        std::fill_n(weights, padded * (1 + RUN_ROWS), 0.f);
        std::copy_n(index.weights + token * index.heads, index.heads, weights);
        panels.set([&](Index head, Index d) INLINED { return index.queries[(token * index.heads + head) * width + d]; });
        panels.score(run, pool, contexts[token], start, end, products, padded, [&](Index first) {
            for (Index row = 0; row < run.count; ++row) {
                Chains<16> score{};
                for (Index head = 0; head < padded; head += 16)
                    UNROLLED for (int v = 0; v < 16 / LANES; ++v) {
                        const Vec product = load(products + row * padded + head + v * LANES);
                        score.sums[v] = fma(load(weights + head + v * LANES), larger(Vec{}, product), score.sums[v]);
                    }
                index.scores[token * index.pitch + first + row] = score.total();
            }
        });
    });
}

template <bool VNNI> void attend_to_latents(Team& team, const LatentQueries& queries, const Pool& pool, const std::vector<Context>& contexts) {
    with_run<VNNI>(pool, [&](auto* kind) { attend_in_runs(kind, team, queries, pool, contexts); });
}

template <bool VNNI> void score_tokens(Team& team, const IndexQueries& index, const Pool& pool, const std::vector<Context>& contexts) {
    with_run<VNNI>(pool, [&](auto* kind) { score_in_runs(kind, team, index, pool, contexts); });
}
