// The recurrence that ../../recurrence.py defines. A strip's columns lie across the lanes, so a sum is one chain down a column.

INLINE Vec exponential(Vec x) { return power_of_two(smaller(splat(127.f), x * LOG2_E)); }

// log(1 + t) is twice the inverse hyperbolic tangent of t / (2 + t). The C library's would differ from host to host.
INLINE Vec softplus(Vec x) {
    const Vec t = exponential(smaller(x, -x)), ratio = t / (2.f + t);
    Vec series = splat(2.f / 15);
    UNROLLED for (int power = 13; power > 0; power -= 2) series = fma(series, ratio * ratio, splat(2.f / power));
    return fma(series, ratio, larger(Vec{}, x));
}

// One group's query, key, decays and rates for one token.
void prepare_token(const Recurrence& r, Index group, const float* x, const float* controls, float* out) {
    const Index size = r.key_size, all_heads = r.groups * r.heads;
    for (Index first : {Index(0), size}) {
        const float gain = first == 0 ? 1.f / __builtin_sqrtf(float(size)) : 1.f;
        const float scale = r.delta_rule ? gain / __builtin_sqrtf(sum_squares(x + first, size) + KEY_NORM_EPS) : 1.f;
        for (Index i = 0; i < size; i += LANES) store(out + first + i, load(x + first + i, size - i) * scale, size - i);
    }
    for (Index head = 0; head < r.heads; head += LANES) {
        const Index count = r.heads - head;
        const float* slopes = r.weights + group * r.heads + head;
        const Vec step = softplus(load(controls + r.controls() - r.heads + head, count) + load(slopes + all_heads, count));
        const Vec rate = r.delta_rule ? times_sigmoid(splat(1.f), load(controls + head, count)) : step;
        store(out + 2 * size + head, exponential(step * load(slopes, count)), count);
        store(out + 2 * size + r.heads + head, rate, count);
    }
}

// Where the tiles of one strip lie, from the first key feature on.
struct Tiles {
    Index count, height;
    float* starts[MAX_STRIP_TILES];

    template <class Where> Tiles(const Recurrence& r, Where where) : count(r.strip_tiles()), height(r.tile_height) {
        for (Index tile = 0; tile < count; ++tile) starts[tile] = where(tile);
    }
};

// One number for each of a strip's columns.
template <int VECTORS> struct StripRow {
    static constexpr Index WIDTH = VECTORS * LANES;
    Vec columns[VECTORS];

    // key @ state
    static INLINE StripRow recall(const Tiles& state, const float* key) {
        StripRow sums{};
        for (Index tile = 0; tile < state.count; ++tile)
            for (const float *line = state.starts[tile], *end = key + state.height; key < end; ++key, line += WIDTH)
                UNROLLED for (int v = 0; v < VECTORS; ++v) sums.columns[v] = fma(splat(*key), load(line + v * LANES), sums.columns[v]);
        return sums;
    }

    // Takes this update into the state. With ANSWERS, it returns query @ state and prefetches `ahead`. `to` may be `from`.
    template <bool ANSWERS>
    INLINE StripRow fold(const Tiles& from, const Tiles& to, const float* key, float decay, const float* query, const Tiles& ahead) const {
        const StripRow update = *this;  // which no store can then change
        StripRow sums{};
        for (Index tile = 0, i = 0, floats = from.height * WIDTH; tile < from.count; ++tile) {
            const float *source = from.starts[tile], *next = ahead.starts[tile];
            float* target = to.starts[tile];
            for (Index line = 0; line < floats; line += WIDTH, ++i) {
                const Vec factor = splat(key[i]), weight = ANSWERS ? splat(query[i]) : Vec{};
                UNROLLED for (int v = 0; v < VECTORS; ++v) {
                    const Vec state = fma(factor, update.columns[v], load(source + line + v * LANES) * decay);
                    store(target + line + v * LANES, state);
                    if (ANSWERS) sums.columns[v] = fma(weight, state, sums.columns[v]);
                    if (ANSWERS && v * LANES % Scratch::LINE == 0) __builtin_prefetch(next + line + v * LANES, 0, 2);
                }
            }
        }
        return sums;
    }
};

// Takes one strip through one sequence's tokens. `scratch` holds its state once they are tentative.
template <int VECTORS>
void recur_strip(const Recurrence& r, const Batch& batch, Index sequence, Index number, const float* x, const float* prepared,
                 float* scratch, float* out) {
    using Columns = StripRow<VECTORS>;
    const Index size = r.key_size, group = number / r.strips(), column = number % r.strips() * Columns::WIDTH;
    const Index head = column / r.value_size, first = batch.query_starts[sequence], end = batch.query_starts[sequence + 1];
    const Index start = batch.context_lengths[sequence] - (end - first), settled = end - batch.tentative[sequence];
    const int32_t* table = batch.table(sequence);
    auto tiles_of = [&](Index strip) {
        const Index part = strip / r.strips(), top = strip % r.strips() * r.strip_tiles();
        return Tiles(r, [&](Index tile) { return r.states.row(table, part, top + tile); });
    };
    const Tiles stored = tiles_of(number), spare(r, [&](Index tile) { return scratch + tile * r.states.width; });
    const Tiles ahead = tiles_of(std::min(number + 1, r.groups * r.strips() - 1));  // most likely the thread's next task

    Index accepted = 0;
    if (start == 0) std::for_each_n(stored.starts, stored.count, [&](float* tile) { std::fill_n(tile, r.states.width, 0.f); });
    else accepted = start - load_as<int32_t>(r.pending.row(table, group, 0) + r.pending.width - 1);
    for (Index token = 0; token < std::min(accepted, r.pending.rows); ++token) {
        const float* pending = r.pending.row(table, group, token);
        const Columns update = load_as<Columns>(pending + size + column);
        update.template fold<false>(stored, stored, pending, pending[size + r.values() + head], nullptr, ahead);
    }

    const float skip = r.weights[(2 * r.groups + group) * r.heads + head];
    for (Index row = first; row < end; ++row) {
        const Index at = row * r.groups + group;
        const float *query = prepared + at * r.prepared(), *key = query + size, *value = x + at * r.inputs() + 2 * size + column;
        const float decay = key[size + head], rate = key[size + r.heads + head];
        const Tiles& from = row <= settled ? stored : spare;
        Columns update = r.delta_rule ? Columns::recall(from, key) : Columns{};
        UNROLLED for (int v = 0; v < VECTORS; ++v) update.columns[v] = (load(value + v * LANES) - update.columns[v] * decay) * rate;
        const Columns sums = update.template fold<true>(from, row < settled ? stored : spare, key, decay, query, ahead);
        UNROLLED for (int v = 0; v < VECTORS; ++v) {
            store(out + at * r.values() + column + v * LANES, fma(splat(skip), load(value + v * LANES), sums.columns[v]));
            if (row >= settled) store(r.pending.row(table, group, row - settled) + size + column + v * LANES, update.columns[v]);
        }
    }
}

// What a group's strips share can be replaced only when all have read it.
void keep_pending(const Recurrence& r, const Batch& batch, Index sequence, const float* prepared) {
    const Index tentative = batch.tentative[sequence], settled = batch.query_starts[sequence + 1] - tentative;
    const int32_t reached = int32_t(batch.context_lengths[sequence] - tentative);
    for (Index group = 0; group < r.groups; ++group) {
        std::memcpy(r.pending.row(batch.table(sequence), group, 0) + r.pending.width - 1, &reached, sizeof reached);
        for (Index token = 0; token < tentative; ++token) {
            const float* key = prepared + ((settled + token) * r.groups + group) * r.prepared() + r.key_size;
            float* pending = r.pending.row(batch.table(sequence), group, token);
            std::copy_n(key, r.key_size, pending);
            std::copy_n(key + r.key_size, r.heads, pending + r.key_size + r.values());
        }
    }
}

void recur(Team& team, const float* x, const float* controls, const Recurrence& r, const Batch& batch, float* out) {
    const Index spare_floats = r.key_size * r.strip_width;
    float* spares = team.scratch(team.size() * spare_floats + batch.tokens * r.groups * r.prepared());
    float* prepared = spares + team.size() * spare_floats;
    team.run(batch.tokens, [&](Index row) {
        for (Index group = 0, at = row * r.groups; group < r.groups; ++group, ++at)
            prepare_token(r, group, x + at * r.inputs(), controls + at * r.controls(), prepared + at * r.prepared());
        std::fill_n(out + row * r.groups * r.values(), r.groups * r.values(), 0.f);  // which padding keeps
    });
    const Index strips = r.groups * r.strips();
    const auto run_strip = r.strip_width == 32 ? recur_strip<32 / LANES> : recur_strip<16 / LANES>;
    team.run(batch.sequences * strips, [&](Index task, int thread) {
        const Index sequence = task / strips;
        if (batch.context_lengths[sequence]) run_strip(r, batch, sequence, task % strips, x, prepared, spares + thread * spare_floats, out);
    });
    team.run(batch.sequences, [&](Index sequence) {
        if (batch.context_lengths[sequence]) keep_pending(r, batch, sequence, prepared);
    });
}

void gated_norm(Team& team, float* x, const float* gates, Index rows, const GatedNormShape& norm) {
    team.run(rows, [&](Index row) {
        for (Index first = 0; first < norm.width; first += norm.size) {
            const Index at = row * norm.width + first, size = norm.size;
            auto gate = [&]() INLINED {
                for (Index i = 0; i < size; i += LANES)
                    store(x + at + i, gated(SILU, load(gates + at + i, size - i), load(x + at + i, size - i)), size - i);
            };
            if (norm.gate_first) gate();
            normalise(x + at, size, norm.weight + first, norm.eps, x + at);
            if (!norm.gate_first) gate();
        }
    });
}
