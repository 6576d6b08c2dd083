// Rows times packed weights, in float32. Every output is one chain of multiply-adds in order of input, whatever the tile.

constexpr Index BLOCK_BYTES = 384 << 10;  // of the rows that pass through every panel before the next rows do
constexpr Index STREAM_AHEAD = 128 * sizeof(Vec);  // bytes between the weights in use and those being prefetched
// A quantized panel that several tiles share is dequantized once, if it then still fits the second-level cache. AVX-512
// has taller tiles and a cheaper way to dequantize, and leaves that to each tile.
constexpr Index WIDEN_SHARERS = 3, WIDEN_BYTES = LANES <= 8 ? 256 << 10 : 0;

// `rows` holds the first vector of each row, then the second, and so on.
template <class T, int ROWS>
NOINLINE void multiply_tile(const float* rows, const Matrix& m, Stream weights, Vec (*out)[2]) {
    Vec sums[ROWS][2] = {};
    size_t done = 0;
    each_quad(T{}, m, weights, [&](auto weight) INLINED {
        const float* x = rows + done / LANES * LANES * ROWS + done % LANES;
        UNROLLED for (int input = 0; input < 4; ++input) {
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
    with_weights(m, [&](auto element) {
        each_quad(element, m, {weights, weights, 0}, [&](auto weight) INLINED {
            UNROLLED for (int i = 0; i < 8; ++i, to += LANES) store(to, weight(i / 2, i % 2));
        });
    });
}

// Copies a row to its place in a tile of `rows`, with zeros up to a whole vector.
void stage_row(const float* x, Index inputs, Index rows, float* to) {
    for (Index i = 0; i < inputs; i += LANES) {
        __builtin_prefetch(x + inputs + i);
        store(to + i * rows, load(x + i, inputs - i));
    }
}

void finish_tile(const Matrix m, Index panel, const Vec (*sums)[2], Index rows, float* out, bool add) {
    const Index results = m.results(), column = panel * (m.paired() ? 1 : 2) * LANES, count = results - column;
    auto put = [&](float* to, Vec v, Index lanes) INLINED { store(to, add ? load(to, lanes) + v : v, lanes); };
    const float* scales = m.fp4() ? reinterpret_cast<const float*>(m.output_scales(LANES, panel)) : nullptr;
    for (Index row = 0; row < rows; ++row) {
        Vec halves[2] = {sums[row][0], sums[row][1]};
        UNROLLED for (int half = 0; half < 2; ++half) {
            if (scales) halves[half] *= load(scales + half * LANES);
            if (m.bias) halves[half] += load(m.bias + (panel * 2 + half) * LANES);
        }
        float* to = out + row * results + column;
        if (m.gate == RELU_SQUARED) halves[0] = relu_squared(halves[0]), halves[1] = relu_squared(halves[1]);
        put(to, m.paired() ? gated(m.gate, halves[0], halves[1]) : halves[0], count);
        if (!m.paired() && count > LANES) put(to + LANES, halves[1], count - LANES);
    }
}

// How one product is cut. Its rows form tiles, as even as can be with the taller ones first, and its tiles form blocks.
struct Tiling {
    Index tiles, blocks, height, taller;
    bool widens;  // whether a quantized panel is dequantized once for all the tiles of a block
    Index rows_before, tiles_before, blocks_before;  // in the earlier products of the call

    Index first_row(Index tile) const { return tile * height + std::min(tile, taller); }
};

// `width` is a staged row's. One more tiling, of no rows, follows the products' and holds their totals.
std::vector<Tiling> cut_into_tiles(const std::vector<Product>& products, Index width) {
    const Index block_tiles = std::max<Index>(4, BLOCK_BYTES / (MATMUL_ROWS * width * sizeof(float)));
    const bool widening_fits = width * 2 * Index(sizeof(Vec)) <= WIDEN_BYTES;
    std::vector<Tiling> tilings(products.size() + 1);
    for (size_t i = 0; i < products.size(); ++i) {
        const Index rows = products[i].rows;
        Tiling &own = tilings[i], &next = tilings[i + 1];
        own.tiles = ceil_div(rows, MATMUL_ROWS);
        own.blocks = ceil_div(own.tiles, block_tiles);
        own.height = rows / std::max<Index>(own.tiles, 1);
        own.taller = rows - own.height * own.tiles;
        own.widens = products[i].matrix->group && widening_fits && own.tiles >= WIDEN_SHARERS * own.blocks;
        next.rows_before = own.rows_before + rows;
        next.tiles_before = own.tiles_before + own.tiles;
        next.blocks_before = own.blocks_before + own.blocks;
    }
    return tilings;
}

// The product that a tile or a block belongs to, when they are counted through the whole call.
INLINE Index product_of(const std::vector<Tiling>& tilings, Index Tiling::*before, Index number) {
    auto starts_later = [=](Index wanted, const Tiling& tiling) { return wanted < tiling.*before; };
    return std::upper_bound(tilings.begin(), tilings.end(), number, starts_later) - tilings.begin() - 1;
}

// One block of a product's staged rows, through one panel. `wide_panel` is the thread's own.
INLINE void multiply_block(const Product& product, const Tiling& tiling, Index block, Index panel, const float* staged,
                           float* wide_panel, bool add) {
    const Matrix& m = *product.matrix;
    const Index bytes = m.panel_bytes(LANES), width = ceil_div(m.inputs, LANES) * LANES;
    const Index results = m.results(), columns = (m.paired() ? 1 : 2) * LANES;
    const Index first_tile = tiling.tiles * block / tiling.blocks;
    const Index sharers = tiling.tiles * (block + 1) / tiling.blocks - first_tile;
    const char* weights = m.weights(LANES, panel);
    // One tile streams its own panel. Several fetch a share each of the next, so memory never stands idle.
    Stream stream{weights, weights + (sharers == 1 ? STREAM_AHEAD : bytes), ceil_div(sizeof(Vec), sharers)};
    const SubnormalsKept kept(m);
    Matrix read = m;
    if (tiling.widens) {
        widen_panel(m, weights, wide_panel);
        read.format = FLOAT32;
        stream.from = reinterpret_cast<const char*>(wide_panel);
        stream.pace = ceil_div(bytes, sharers * m.quads() * 8);
    }
    for (Index tile = first_tile, share = bytes / sharers; tile < first_tile + sharers; ++tile, stream.ahead += share) {
        const Index row = tiling.first_row(tile), count = tiling.first_row(tile + 1) - row;
        Vec sums[MATMUL_ROWS][2];
        float* to = product.out + row * results;
        for (Index r = 0; r < count; ++r)
            for (Index i = 0; i < columns; i += 16) __builtin_prefetch(to + r * results + panel * columns + i, 1);
        with_count<MATMUL_ROWS>(count, [&](auto size) {
            with_weights(read, [&](auto element) {
                multiply_tile<decltype(element), decltype(size)::value>(staged + row * width, m, stream, sums);
            });
        });
        finish_tile(m, panel, sums, count, to, add);
    }
}

void float_matmul(Team& team, const std::vector<Product>& products, bool add) {
    const Index inputs = products[0].matrix->inputs, panels = products[0].matrix->panels(LANES);
    const Index width = ceil_div(inputs, LANES) * LANES;
    const std::vector<Tiling> tilings = cut_into_tiles(products, width);
    const Tiling& total = tilings.back();

    const bool widens = std::any_of(tilings.begin(), tilings.end(), [](const Tiling& each) { return each.widens; });
    const Index widened = widens ? width * 2 * LANES : 0;
    float* wide_panels = team.scratch(team.size() * widened + total.rows_before * width);
    float* staged = wide_panels + team.size() * widened;

    team.run(total.tiles_before, [&](Index task) {
        const Index which = product_of(tilings, &Tiling::tiles_before, task);
        const Tiling& tiling = tilings[which];
        const Index tile = task - tiling.tiles_before, first = tiling.first_row(tile);
        const Index count = tiling.first_row(tile + 1) - first, place = tiling.rows_before + first;
        for (Index i = 0; i < count; ++i)
            stage_row(products[which].x + (first + i) * inputs, inputs, count, staged + place * width + i * LANES);
    });
    team.run(total.blocks_before * panels, [&](Index task, int thread) {
        const Index block = task / panels, which = product_of(tilings, &Tiling::blocks_before, block);
        const Tiling& tiling = tilings[which];
        multiply_block(products[which], tiling, block - tiling.blocks_before, task % panels,
                       staged + tiling.rows_before * width, wide_panels + thread * widened, add);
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
