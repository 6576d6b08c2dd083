// Rows times packed weights. Every output is one chain of multiply-adds in order of input, whatever the tile.

constexpr Index BLOCK_ROWS = 64;        // the rows that one task takes through one panel
constexpr Index STREAM_AHEAD = 2048;    // bytes between the weights in use and those being prefetched

// A few rows against one panel. The tile prefetches `ahead`, which moves by `pace` bytes for each vector of weights.
struct Tile {
    const float* x;
    const char* panel;
    const char* ahead;
    Index pace;
};

template <int ROWS> INLINE void accumulate(Vec (&sums)[ROWS][2], const float* x, Index stride, Vec first, Vec second) {
    UNROLLED for (int row = 0; row < ROWS; ++row) {
        Vec value = splat(x[row * stride]);
        sums[row][0] = fma(value, first, sums[row][0]);
        sums[row][1] = fma(value, second, sums[row][1]);
    }
}

template <class T, int ROWS> NOINLINE void dense_tile(Tile tile, Index inputs, Vec (*out)[2]) {
    Vec sums[ROWS][2] = {};
    const T* weights = reinterpret_cast<const T*>(tile.panel);
    for (const float *x = tile.x, *end = x + inputs; x < end; ++x, weights += 2 * LANES) {
        UNROLLED for (size_t i = 0; i < sizeof(T) / 2; ++i, tile.ahead += tile.pace) __builtin_prefetch(tile.ahead, 0, 2);
        if constexpr (std::is_same_v<T, Brain>) {
            Bits both = load_as<Bits>(weights);
            accumulate(sums, x, inputs, Vec(both << 16), Vec(both & 0xffff0000));
        } else {
            accumulate(sums, x, inputs, load(weights), load(weights + LANES));
        }
    }
    UNROLLED for (int row = 0; row < ROWS; ++row) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

// nibble * scale - zero * scale is exact in float32, so this gives the bits of the dequantized weight.
template <int ROWS> NOINLINE void awq_tile(Tile tile, Index inputs, Index group, Vec (*out)[2]) {
    Vec sums[ROWS][2] = {};
    const char* from = tile.panel;
    auto next = [&]() __attribute__((always_inline)) {
        __builtin_prefetch(tile.ahead, 0, 2);
        tile.ahead += tile.pace;
        from += sizeof(Bits);
        return load_as<Bits>(from - sizeof(Bits));
    };
    for (const float *x = tile.x, *end = x + inputs; x < end;) {
        Vec scales[2], offsets[2];
        UNROLLED for (int half = 0; half < 2; ++half) {
            Bits header = next();
            scales[half] = Vec(header & ~15u);
            offsets[half] = -low_nibble(Vec(header)) * scales[half];
        }
        for (const float* group_end = x + group; x < group_end; x += 4) {
            Bits nibbles = next();
            UNROLLED for (int i = 0; i < 4; ++i)
                accumulate(sums, x + i, inputs, fma(low_nibble(Vec(nibbles >> i * 8)), scales[0], offsets[0]),
                           fma(low_nibble(Vec(nibbles >> (i * 8 + 4))), scales[1], offsets[1]));
        }
    }
    UNROLLED for (int row = 0; row < ROWS; ++row) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

INLINE Vec silu(Vec x) { return x / (1.f + power_of_two(smaller(splat(127.f), x * -LOG2_E))); }

void finish_row(const Matrix& m, Index panel, const Vec* sums, float* out, bool add) {
    Vec halves[2] = {sums[0], sums[1]};
    for (int half = 0; m.bias && half < 2; ++half) halves[half] += load(m.bias + (panel * 2 + half) * LANES);
    if (m.gated) halves[0] = silu(halves[0]) * halves[1];
    const int vectors = m.gated ? 1 : 2;
    for (int half = 0; half < vectors; ++half) {
        const Index column = (panel * vectors + half) * LANES, count = m.results() - column;
        if (count > 0) store(out + column, add ? load(out + column, count) + halves[half] : halves[half], count);
    }
}

void matmul(Team& team, const float* x, Index rows, const Matrix& m, float* out, bool add) {
    const Index panels = m.panels(LANES), bytes = m.panel_bytes(LANES), blocks = ceil_div(rows, BLOCK_ROWS);
    const Index all_tiles = ceil_div(rows, MATMUL_ROWS);
    team.run(blocks * panels, [&](Index task) {
        const Index block = task / panels, panel = task % panels;
        const Index first_tile = all_tiles * block / blocks, tiles = all_tiles * (block + 1) / blocks - first_tile;
        const char* weights = m.data + panel * bytes;
        for (Index i = 0; i < tiles; ++i) {
            const Index row = rows * (first_tile + i) / all_tiles, count = rows * (first_tile + i + 1) / all_tiles - row;
            // One tile streams its own panel. Several fetch a share each of the next, so memory never stands idle.
            const Tile tile{x + row * m.inputs, weights, weights + (tiles == 1 ? STREAM_AHEAD : bytes + bytes * i / tiles),
                            ceil_div(sizeof(Vec), tiles)};
            Vec sums[MATMUL_ROWS][2];
            with_count<MATMUL_ROWS>(count, [&](auto size) {
                constexpr int ROWS = decltype(size)::value;
                if (m.format == BFLOAT16) dense_tile<Brain, ROWS>(tile, m.inputs, sums);
                else if (m.format == FLOAT16) dense_tile<Half, ROWS>(tile, m.inputs, sums);
                else if (m.format == FLOAT32) dense_tile<float, ROWS>(tile, m.inputs, sums);
                else awq_tile<ROWS>(tile, m.inputs, m.group, sums);
            });
            for (Index r = 0; r < count; ++r) finish_row(m, panel, sums[r], out + (row + r) * m.results(), add);
        }
    });
}

// Twelve independent chains in registers: the processor's limit, for the benchmark to compare with.
float multiply_adds(Index rounds) {
    Vec sums[12], factor = splat(1.f / float(rounds));
    UNROLLED for (int i = 0; i < 12; ++i) sums[i] = splat(float(i));
    for (Index round = 0; round < rounds; ++round)
        UNROLLED for (int i = 0; i < 12; ++i) sums[i] = fma(sums[i], factor, sums[i]);
    UNROLLED for (int i = 1; i < 12; ++i) sums[0] += sums[i];
    return sum_lanes(sums[0]);
}
