// Paged causal attention, one routine for prefill and decode.
//
// A query is one head of one token. It meets the keys in spans that start at multiples of SPAN, with a running
// softmax from span to span. Nothing depends on which queries share a task or a tile.

// Consecutive queries of one sequence and KV head, counted token by token and then by head within the group.
struct AttentionTask {
    Index sequence, kv_head;
    Index row, out_row;  // of the token that `first` counts from
    Index first, end;
    Index position;  // of that token
};

// A sink is a score with no value, which the softmax has met before the first key.
INLINE Softmax initial_softmax(const float* sinks, Index head) {
    Softmax softmax{{}, -3e38f};
    if (sinks) {
        softmax.peak = std::max(sinks[head] * LOG2_E, softmax.peak);
        softmax.total.sums[0][0] = 1;
    }
    return softmax;
}

template <class Queries>
void attend(const AttentionTask& task, const float* all_queries, const AttentionShape& shape, const Pool& pool,
            Index layer, const Batch& batch, void* spare, float* out) {
    using T = typename Queries::Element;
    const Index heads = shape.heads, window = shape.window;
    const Index size = pool.head_size, group = heads / pool.heads, count = task.end - task.first;
    const float scale = LOG2_E / shape.divisor;
    Queries queries;
    alignas(64) Row outputs[TASK_QUERIES];
    Softmax softmax[TASK_QUERIES];
    Index firsts[TASK_QUERIES] = {}, ends[TASK_QUERIES] = {}, places[TASK_QUERIES];
    for (Index q = 0; q < count; ++q) {
        const Index token = (task.first + q) / group, head = task.kv_head * group + (task.first + q) % group;
        places[q] = (token * heads + head) * size;
        ends[q] = task.position + token + 1;
        firsts[q] = window ? std::max<Index>(0, ends[q] - window) : 0;
        softmax[q] = initial_softmax(shape.sinks, head);
        for (Index d = 0; d < size; d += 16) {
            __builtin_prefetch(all_queries + task.row * heads * size + places[q] + d);
            __builtin_prefetch(out + task.out_row * heads * size + places[q] + d, 1, 2);
        }
    }
    for (Index q = 0; q < count; ++q) {
        queries.set(q, all_queries + task.row * heads * size + places[q], size, scale);
        for (Index d = 0; d < size; d += LANES) store(outputs[q] + d, Vec{});
    }
    Span<T> spans[2];  // the one in use, and the next, which is prefetched meanwhile
    Prefetcher::Runs runs[SPAN / LANES];
    auto locate = [&](Index first) {
        const Index which = first / SPAN % 2, end = std::min(first / SPAN * SPAN + SPAN, ends[count - 1]);
        const Reach reach{batch.table(task.sequence), task.kv_head, first, end};
        return spans[which].locate(pool, layer, reach, static_cast<T*>(spare) + which * 2 * SPAN * size, runs);
    };
    Prefetcher ahead = locate(firsts[0]);
    for (Index base = firsts[0] / SPAN * SPAN; base < ends[count - 1]; base += SPAN) {
        Index span_firsts[TASK_QUERIES], span_ends[TASK_QUERIES];
        for (Index q = 0; q < count; ++q) {
            span_firsts[q] = std::clamp<Index>(firsts[q] - base, 0, SPAN);
            span_ends[q] = std::clamp<Index>(ends[q] - base, 0, SPAN);
        }
        Span<T>& span = spans[base / SPAN % 2];
        ahead.finish();
        if (base + SPAN < ends[count - 1]) ahead = locate(base + SPAN);
        if (count == Queries::LONE_TILE) {  // a task that is best taken as one tile
            queries.template attend<Queries::LONE_TILE>(span, 0, span_firsts, span_ends, size, softmax, outputs, ahead);
            continue;
        }
        ahead.pace = ceil_div(count, Queries::TILE);
        for (Index q = 0; q < count; q += Queries::TILE) {
            const Index height = std::min<Index>(Queries::TILE, count - q);
            if (span_firsts[q] >= span_ends[q + height - 1]) continue;
            with_count<Queries::TILE>(height, [&](auto tile) {
                queries.template attend<decltype(tile)::value>(span, q, span_firsts + q, span_ends + q, size, softmax + q,
                                                               outputs + q, ahead);
            });
        }
    }
    for (Index q = 0; q < count; ++q) {
        const float inverse = 1.f / softmax[q].total.total();
        for (Index d = 0; d < size; d += LANES)
            store(out + task.out_row * heads * size + places[q] + d, load(outputs[q] + d) * inverse);
    }
}

// `out` has one row for each wanted row.
template <bool VNNI>
void attention(Team& team, const float* queries, const AttentionShape& shape, const Pool& pool, Index layer,
               const Batch& batch, Rows wanted, float* out) {
    const Index heads = shape.heads, group = heads / pool.heads, features = heads * pool.head_size;
    const Index rows = wanted.count < 0 ? batch.tokens : wanted.count;
    // About three tasks for each thread, if that leaves them whole tiles. To cut a token's group would read its KV twice.
    const Index share = ceil_div(rows * heads, team.size()), whole_tiles = ceil_div(share, 3 * INTEGER_ROWS) * INTEGER_ROWS;
    const Index most = std::clamp<Index>(std::min(share, std::max(whole_tiles, group)), 1, TASK_QUERIES);
    auto row_of = [&](Index i) { return wanted.count < 0 ? i : Index(wanted.rows[i]); };
    std::vector<AttentionTask> tasks;
    for (Index i = 0, sequence = 0, run; i < rows; i += run) {
        const Index row = row_of(i);
        while (sequence < batch.sequences && batch.query_starts[sequence + 1] <= row) ++sequence;
        run = 1;
        if (sequence == batch.sequences || batch.context_lengths[sequence] == 0) {
            std::memset(out + i * features, 0, features * sizeof(float));
            continue;
        }
        while (i + run < rows && row_of(i + run) == row + run && row + run < batch.query_starts[sequence + 1]) ++run;
        const Index position = batch.context_lengths[sequence] - (batch.query_starts[sequence + 1] - row);
        for (Index head = 0; head < pool.heads; ++head)
            for (Index first = 0; first < run * group; first += most)
                tasks.push_back({sequence, head, row, i, first, std::min(first + most, run * group), position});
    }
    const Index spare = has_strips(pool) ? 0 : 4 * SPAN * pool.head_size;
    float* spares = team.scratch(team.size() * spare);
    team.run(tasks.size(), [&](Index task, int thread) {
        with_kv_element(pool.format, [&](auto element) {
            using T = decltype(element);
            using Queries = std::conditional_t<std::is_same_v<T, int16_t>, IntegerQueries<VNNI>, FloatQueries<T>>;
            attend<Queries>(tasks[task], queries, shape, pool, layer, batch, spares + thread * spare, out);
        });
    });
}
