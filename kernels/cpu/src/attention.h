// Paged causal attention, one routine for prefill and decode.
//
// A query is one head of one token. It meets the keys in spans that start at multiples of SPAN, with a running
// softmax from span to span. A score is one chain in order of feature and an output one chain in order of position,
// over exactly the keys that the query may see. So nothing depends on which queries share a task or a tile.

constexpr Index SPAN = 256;
constexpr Index TASK_QUERIES = 48;
constexpr int TILE_QUERIES = 6;
constexpr Index VALUES_AHEAD = 32;  // positions between the values in use and those being prefetched
// Room for a tile of keys that starts at the end of a span. No power of two, so rows spread over the cache's sets.
constexpr Index PITCH = std::max(SPAN, MAX_HEAD_SIZE) + 48;

using Row = float[PITCH];

// Consecutive queries of one sequence and KV head, counted token by token and then by head within the group.
struct AttentionTask {
    Index sequence, kv_head;
    Index row, out_row;  // of the token that `first` counts from
    Index first, end;
};

template <class T, int QUERIES>
NOINLINE void score_tile(const Row* queries, Index size, const T* const* strips, Row* scores, Index at) {
    Vec sums[QUERIES][ATTENTION_VECTORS] = {};
    for (Index d = 0; d < size; ++d) {
        Vec keys[ATTENTION_VECTORS];
        UNROLLED for (int v = 0; v < ATTENTION_VECTORS; ++v) {
            keys[v] = load(strips[v] + d * LANES);
            __builtin_prefetch(strips[ATTENTION_VECTORS + v] + d * LANES);
        }
        UNROLLED for (int q = 0; q < QUERIES; ++q) {
            Vec feature = splat(queries[q][d]);
            UNROLLED for (int v = 0; v < ATTENTION_VECTORS; ++v) sums[q][v] = fma(feature, keys[v], sums[q][v]);
        }
    }
    UNROLLED for (int q = 0; q < QUERIES; ++q)
        UNROLLED for (int v = 0; v < ATTENTION_VECTORS; ++v) store(scores[q] + at + v * LANES, sums[q][v]);
}

template <class T, int QUERIES, int VECTORS>
NOINLINE void value_tile(const Row* weights, const T* const* values, Index first, Index end, Row* outputs, Index at) {
    Vec sums[QUERIES][VECTORS];
    UNROLLED for (int q = 0; q < QUERIES; ++q)
        UNROLLED for (int v = 0; v < VECTORS; ++v) sums[q][v] = load(outputs[q] + at + v * LANES);
    for (Index t = first; t < end; ++t) {
        Vec value[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; ++v) {
            value[v] = load(values[t] + at + v * LANES);
            if (v * LANES * sizeof(T) % 64 == 0) __builtin_prefetch(values[t + VALUES_AHEAD] + at + v * LANES);
        }
        UNROLLED for (int q = 0; q < QUERIES; ++q) {
            Vec weight = splat(weights[q][t]);
            UNROLLED for (int v = 0; v < VECTORS; ++v) sums[q][v] = fma(weight, value[v], sums[q][v]);
        }
    }
    UNROLLED for (int q = 0; q < QUERIES; ++q)
        UNROLLED for (int v = 0; v < VECTORS; ++v) store(outputs[q] + at + v * LANES, sums[q][v]);
}

template <class T, int QUERIES>
void add_values(const Row* weights, const T* const* values, Index first, Index end, Row* outputs, Index size) {
    if (first >= end) return;
    Index at = 0;
    for (; at + ATTENTION_VECTORS * LANES <= size; at += ATTENTION_VECTORS * LANES)
        value_tile<T, QUERIES, ATTENTION_VECTORS>(weights, values, first, end, outputs, at);
    for (; at + 2 * LANES <= size; at += 2 * LANES) value_tile<T, QUERIES, 2>(weights, values, first, end, outputs, at);
    if (at < size) value_tile<T, QUERIES, 1>(weights, values, first, end, outputs, at);
}

struct Softmax {
    Vec total;
    float peak;

    // Turns scores [first, end) into weights, and rescales the total and the output so far to their peak.
    INLINE void advance(float* scores, Index first, Index end, float* output, Index size) {
        const Index low = first / LANES * LANES, high = ceil_div(end, LANES) * LANES;
        for (Index t = low; t < first; ++t) scores[t] = -INFINITY;
        for (Index t = end; t < high; ++t) scores[t] = -INFINITY;
        Vec peaks = splat(peak);
        for (Index t = low; t < high; t += LANES) peaks = larger(peaks, load(scores + t));
        const float top = largest_lane(peaks);
        Vec sum = total;
        if (top != peak) {
            const Vec shrink = power_of_two(splat(peak - top));
            sum *= shrink;
            for (Index d = 0; d < size; d += LANES) store(output + d, load(output + d) * shrink);
        }
        for (Index t = low; t < high; t += LANES) {
            Vec weight = power_of_two(load(scores + t) - top);
            store(scores + t, weight);
            sum += weight;
        }
        total = sum, peak = top;
    }
};

// Where one head's keys and values are, for positions [first, end) of the span at `base`. Entries past the end are
// there for whole tiles and for prefetching: they point at what is read next, and their scores are never used.
template <class T> struct Span {
    const T* strips[SPAN / LANES + 2 * ATTENTION_VECTORS];
    const T* values[SPAN + VALUES_AHEAD];

    void locate(const Pool& pool, Index layer, const int32_t* table, Index head, Index base, Index first, Index end,
                T* spare) {
        const Index size = pool.head_size;
        const bool in_strips = strip_width(pool) == LANES;
        for (Index t = first / LANES * LANES; t < end;) {
            const Index block = table[(base + t) / pool.page], offset = (base + t) % pool.page;
            const T* key = key_at<T>(pool, layer, block, head, offset);
            const T* value = value_at<T>(pool, layer, block, head, offset);
            for (Index stop = std::min(end, t + pool.page - offset); t < stop; ++t, key += size, value += size) {
                values[t] = value;
                if (t % LANES == 0) strips[t / LANES] = in_strips ? key : spare + t * size;
                if (in_strips) continue;
                for (Index d = 0; d < size; ++d) spare[t / LANES * LANES * size + d * LANES + t % LANES] = key[d];
            }
        }
        for (Index i = 0; i < 2 * ATTENTION_VECTORS; ++i) {
            const Index t = first / LANES * LANES + i % ATTENTION_VECTORS * LANES;
            strips[ceil_div(end, LANES) + i] = in_strips && t < end ? values[t] : strips[first / LANES];
        }
        for (Index i = 0; i < VALUES_AHEAD; ++i) values[end + i] = values[end - 1];
    }
};

// `firsts` and `ends` bound what each query sees of the span; both rise, and a query may see nothing.
template <class T, int QUERIES>
void attend_tile(const Span<T>& span, const Row* queries, const Index* firsts, const Index* ends, Index size,
                 Softmax* softmax, Row* outputs) {
    static_assert(SPAN + (ATTENTION_VECTORS - 1) * LANES <= PITCH);
    alignas(64) Row scores[QUERIES];
    for (Index strip = firsts[0] / LANES; strip * LANES < ends[QUERIES - 1]; strip += ATTENTION_VECTORS)
        score_tile<T, QUERIES>(queries, size, span.strips + strip, scores, strip * LANES);
    for (int q = 0; q < QUERIES; ++q)
        if (firsts[q] < ends[q]) softmax[q].advance(scores[q], firsts[q], ends[q], outputs[q], size);
    // A weight of zero would not hide a NaN, so each query takes alone what the others may not see.
    const Index shared_first = firsts[QUERIES - 1], shared_end = std::max(shared_first, ends[0]);
    for (int q = 0; q < QUERIES; ++q)
        add_values<T, 1>(scores + q, span.values, firsts[q], std::min(ends[q], shared_first), outputs + q, size);
    add_values<T, QUERIES>(scores, span.values, shared_first, shared_end, outputs, size);
    for (int q = 0; q < QUERIES; ++q) add_values<T, 1>(scores + q, span.values, shared_end, ends[q], outputs + q, size);
}

template <class T>
void attend(const AttentionTask& task, const float* all_queries, Index heads, Index window, const Pool& pool, Index layer,
            const Batch& batch, float* out) {
    const Index size = pool.head_size, group = heads / pool.heads, count = task.end - task.first;
    const Index position = batch.context_lengths[task.sequence] - (batch.query_starts[task.sequence + 1] - task.row);
    const float scale = LOG2_E / __builtin_sqrtf(float(size));
    alignas(64) Row queries[TASK_QUERIES], outputs[TASK_QUERIES];
    alignas(64) T spare[SPAN * MAX_HEAD_SIZE];
    Softmax softmax[TASK_QUERIES];
    Index firsts[TASK_QUERIES], ends[TASK_QUERIES], places[TASK_QUERIES];
    for (Index q = 0; q < count; ++q) {
        const Index token = (task.first + q) / group;
        places[q] = (token * heads + task.kv_head * group + (task.first + q) % group) * size;
        ends[q] = position + token + 1;
        firsts[q] = window ? std::max<Index>(0, ends[q] - window) : 0;
        softmax[q] = {Vec{}, -3e38f};
        for (Index d = 0; d < size; d += LANES) {
            store(queries[q] + d, load(all_queries + task.row * heads * size + places[q] + d) * scale);
            store(outputs[q] + d, Vec{});
        }
    }
    for (Index base = firsts[0] / SPAN * SPAN; base < ends[count - 1]; base += SPAN) {
        Index span_firsts[TASK_QUERIES], span_ends[TASK_QUERIES];
        for (Index q = 0; q < count; ++q) {
            span_firsts[q] = std::clamp<Index>(firsts[q] - base, 0, SPAN);
            span_ends[q] = std::clamp<Index>(ends[q] - base, 0, SPAN);
        }
        Span<T> span;
        span.locate(pool, layer, batch.block_tables + task.sequence * batch.width, task.kv_head, base, span_firsts[0],
                    span_ends[count - 1], spare);
        for (Index q = 0; q < count; q += TILE_QUERIES)
            with_count<TILE_QUERIES>(count - q, [&](auto tile) {
                attend_tile<T, decltype(tile)::value>(span, queries + q, span_firsts + q, span_ends + q, size, softmax + q,
                                                      outputs + q);
            });
    }
    for (Index q = 0; q < count; ++q) {
        const float inverse = 1.f / sum_lanes(softmax[q].total);
        for (Index d = 0; d < size; d += LANES)
            store(out + task.out_row * heads * size + places[q] + d, load(outputs[q] + d) * inverse);
    }
}

// `out` has one row for each wanted row.
void attention(Team& team, const float* queries, Index heads, Index window, const Pool& pool, Index layer,
               const Batch& batch, Rows wanted, float* out) {
    const Index group = heads / pool.heads, features = heads * pool.head_size;
    const Index rows = wanted.count < 0 ? batch.tokens : wanted.count;
    const Index most = std::clamp<Index>(ceil_div(rows * heads, team.size()), 1, TASK_QUERIES);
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
        for (Index head = 0; head < pool.heads; ++head)
            for (Index first = 0; first < run * group; first += most)
                tasks.push_back({sequence, head, row, i, first, std::min(first + most, run * group)});
    }
    team.run(tasks.size(), [&](Index task) {
        (pool.format == FLOAT16 ? attend<Half> : pool.format == BFLOAT16 ? attend<Brain> : attend<float>)(
            tasks[task], queries, heads, window, pool, layer, batch, out);
    });
}
