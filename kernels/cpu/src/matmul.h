// Rows times packed weights. Every output is one chain of multiply-adds in order of input, whatever the tile.
//
// PAIRED is for processors whose adders would stand idle beside the multipliers. Of every four inputs it takes the
// first two in one multiply-add, by Winograd's identity for inner products:
//
//     x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
//
// The two surplus terms belong to the row alone and to the column alone, so each is summed once. The additions would
// round away the smaller side, so a row is first scaled to the weights' magnitude, exactly, by a power of two.

constexpr Index BLOCK_BYTES = 384 << 10;  // of the rows that pass through every panel before the next rows do
constexpr Index STREAM_AHEAD = 4096;     // bytes between the weights in use and those being prefetched
// An AWQ panel that several tiles share is dequantized once, if it then still fits the second-level cache. AVX-512
// has taller tiles and a cheaper way to dequantize, and leaves that to each tile.
constexpr Index WIDEN_SHARERS = 3, WIDEN_BYTES = LANES <= 8 ? 256 << 10 : 0;

// `rows` holds the first vector of each row, then the second, and so on.
template <class T, int ROWS, bool PAIRED>
NOINLINE void multiply_tile(const float* rows, const Matrix& m, Stream weights, Vec (*out)[2]) {
    Vec sums[ROWS][2] = {};
    size_t done = 0;
    each_quad(T{}, m, weights, [&](auto weight) INLINED {
        const float* x = rows + done / LANES * LANES * ROWS + done % LANES;
        if constexpr (PAIRED) {
            const Vec w[2][2] = {{weight(0, 0), weight(0, 1)}, {weight(1, 0), weight(1, 1)}};
            UNROLLED for (int row = 0; row < ROWS; ++row)
                UNROLLED for (int half = 0; half < 2; ++half)
                    sums[row][half] = fma(splat(x[row * LANES]) + w[1][half], splat(x[row * LANES + 1]) + w[0][half],
                                          sums[row][half]);
        }
        UNROLLED for (int input = PAIRED ? 2 : 0; input < 4; ++input) {
            const Vec w[2] = {weight(input, 0), weight(input, 1)};
            UNROLLED for (int row = 0; row < ROWS; ++row)
                UNROLLED for (int half = 0; half < 2; ++half)
                    sums[row][half] = fma(splat(x[row * LANES + input]), w[half], sums[row][half]);
        }
        done += 4;
    });
    UNROLLED for (int row = 0; row < ROWS; ++row) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

void widen_panel(const Matrix& m, const char* weights, float* to) {
    each_quad(Nibbles{}, m, {weights, weights, 0}, [&](auto weight) INLINED {
        UNROLLED for (int i = 0; i < 8; ++i, to += LANES) store(to, weight(i / 2, i % 2));
    });
}

// What takes a paired row's sums back to its true products.
struct Correction {
    float surplus, scale;
};

// The power of two, as an exponent, that takes a row nearest to the weights' magnitude.
int exponent_for(const float* x, const Matrix& m) {
    double total = sum_squares(x, m.inputs);
    if (!(1e-30 < total && total < 1e30)) {  // float32 may have lost it
        total = 0;
        for (Index i = 0; i < m.inputs; ++i) total += double(x[i]) * x[i];
    }
    if (total == 0 || !std::isfinite(total)) return 0;
    return std::clamp((std::ilogb(*m.column_square(LANES) / total) + 1) >> 1, -126, 126);
}

// Copies a row to its place in a tile of `rows`, with zeros up to a whole vector.
template <bool PAIRED> Correction stage_row(const float* x, const Matrix& m, Index rows, float* to) {
    const int exponent = PAIRED ? exponent_for(x, m) : 0;
    const Vec scale = Vec(Bits{} + (uint32_t(127 + exponent) << 23));
    const Index inputs = m.inputs;
    Vec surplus{};
    for (Index i = 0; i < inputs; i += LANES) {
        Vec v = load(x + i, inputs - i);
        __builtin_prefetch(x + inputs + i);
        if constexpr (PAIRED) {
            using Longs = uint64_t __attribute__((vector_size(sizeof(Vec))));
            v *= scale;
            surplus = fma(v, Vec(Longs(v) >> 32), surplus);  // the first lane of each quad meets the second
        }
        store(to + i * rows, v);
    }
    Correction correction{0, Vec(Bits{} + (uint32_t(127 - exponent) << 23))[0]};
    for (int lane = 0; lane < LANES; lane += 4) correction.surplus += surplus[lane];
    return correction;
}

INLINE Vec silu(Vec x) { return x / (1.f + power_of_two(smaller(splat(127.f), x * -LOG2_E))); }

template <bool PAIRED>
void finish_tile(const Matrix m, Index panel, const Vec (*sums)[2], const Correction* corrections, Index rows, float* out,
                 bool add) {
    const Index results = m.results(), column = panel * (m.gated ? 1 : 2) * LANES, count = results - column;
    const float* surplus = m.column_surplus(LANES) + panel * 2 * LANES;
    auto put = [&](float* to, Vec v, Index lanes) INLINED { store(to, add ? load(to, lanes) + v : v, lanes); };
    for (Index row = 0; row < rows; ++row) {
        Vec halves[2];
        UNROLLED for (int half = 0; half < 2; ++half) {
            Vec v = sums[row][half];
            if constexpr (PAIRED) v = (v - load(surplus + half * LANES) - corrections[row].surplus) * corrections[row].scale;
            halves[half] = m.bias ? v + load(m.bias + (panel * 2 + half) * LANES) : v;
        }
        float* to = out + row * results + column;
        put(to, m.gated ? silu(halves[0]) * halves[1] : halves[0], count);
        if (!m.gated && count > LANES) put(to + LANES, halves[1], count - LANES);
    }
}

template <bool PAIRED> void matmul(Team& team, const float* x, Index rows, const Matrix& m, float* out, bool add) {
    const Index panels = m.panels(LANES), bytes = m.panel_bytes(LANES), width = ceil_div(m.inputs, LANES) * LANES;
    const Index results = m.results(), columns = (m.gated ? 1 : 2) * LANES, tiles = ceil_div(rows, MATMUL_ROWS);
    const Index blocks = ceil_div(tiles, std::max<Index>(4, BLOCK_BYTES / (MATMUL_ROWS * width * sizeof(float))));
    // Tiles are as even as can be, the taller ones first.
    const Index height = rows / std::max<Index>(tiles, 1), taller = rows - height * tiles;
    auto first_row = [=](Index tile) { return tile * height + std::min(tile, taller); };

    Matrix read = m;
    if (m.awq() && tiles >= WIDEN_SHARERS * blocks && width * 2 * Index(sizeof(Vec)) <= WIDEN_BYTES) read.format = FLOAT32;
    const Index widened = read.format == m.format ? 0 : width * 2 * LANES;

    float* wide_panels = team.scratch(team.size() * widened + rows * (width + 2));
    float* staged = wide_panels + team.size() * widened;
    Correction* corrections = reinterpret_cast<Correction*>(staged + rows * width);
    team.run(tiles, [&](Index tile) {
        const Index first = first_row(tile), count = first_row(tile + 1) - first;
        for (Index i = 0; i < count; ++i)
            corrections[first + i] =
                stage_row<PAIRED>(x + (first + i) * m.inputs, m, count, staged + first * width + i * LANES);
    });
    team.run(blocks * panels, [&](Index task, int thread) {
        const Index block = task / panels, panel = task % panels;
        const Index first_tile = tiles * block / blocks, sharers = tiles * (block + 1) / blocks - first_tile;
        const char* weights = m.data + panel * bytes;
        // One tile streams its own panel. Several fetch a share each of the next, so memory never stands idle.
        Stream stream{weights, weights + (sharers == 1 ? STREAM_AHEAD : bytes), ceil_div(sizeof(Vec), sharers)};
        if (widened) {
            widen_panel(m, weights, wide_panels + thread * widened);
            stream.from = reinterpret_cast<const char*>(wide_panels + thread * widened);
            stream.pace = ceil_div(bytes, sharers * m.quads() * 8);
        }
        UNROLLED for (int half = 0; PAIRED && half < 2; ++half)
            __builtin_prefetch(m.column_surplus(LANES) + (panel * 2 + half) * LANES);
        for (Index tile = first_tile, share = bytes / sharers; tile < first_tile + sharers; ++tile, stream.ahead += share) {
            const Index row = first_row(tile), count = first_row(tile + 1) - row;
            Vec sums[MATMUL_ROWS][2];
            float* to = out + row * results;
            for (Index r = 0; r < count; ++r)
                for (Index i = 0; i < columns; i += 16) __builtin_prefetch(to + r * results + panel * columns + i, 1);
            with_count<MATMUL_ROWS>(count, [&](auto size) {
                with_weights(read, [&](auto element) {
                    multiply_tile<decltype(element), decltype(size)::value, PAIRED>(staged + row * width, m, stream, sums);
                });
            });
            finish_tile<PAIRED>(m, panel, sums, corrections + row, count, to, add);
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
