// Rows times weights, both as 16-bit integers. A run's products are summed exactly, so in any order. An output is then
// one chain of multiply-adds over its runs, whatever the tile and the instruction set.

// Tiles this short leave enough registers to widen a panel as they pass through it: alone, and for other tiles.
constexpr int FEW_ROWS = LANES == 16 ? 8 : 4, WIDENING_ROWS = LANES == 16 ? 4 : 3;
constexpr Index GROUP_ROWS = 144;  // that pass through a panel together; their totals share the first-level cache

// Lines to prefetch for tiles that share a panel, in even steps, so that memory is never idle and never flooded.
struct Lookahead {
    const char* at;
    Index pace;  // bytes for each quad

    INLINE void step() {
        constexpr int LINES = ceil_div(Widened::QUAD_BYTES, 64);
        __builtin_prefetch(at, 0, 2);
        if (pace > 64) UNROLLED for (int i = 1; i < LINES; ++i) __builtin_prefetch(at + i * (pace / LINES), 0, 2);
        at += pace;
    }
};

// For a tile that has the panel to itself.
template <Index BYTES> INLINE void stream_ahead(const char* from) {
    UNROLLED for (Index i = 0; i < BYTES; i += 64) __builtin_prefetch(from + STREAM_AHEAD + i, 0, 2);
}

// A tile is alone in its panel, or shares it, or shares it and also writes it in the layout `Widened` for the others.
enum class Tile { ALONE, SHARING, WIDENING };

// One block of a panel.
struct PanelBlock {
    const char* start;
    Index quads, run_quads;
    Lookahead ahead;  // unless the tile is alone
    Ints* widened;  // where a widening tile writes
    Halves* excesses;  // of each run's columns, which it also writes for Winograd's sums
};

// Adds one block's products to `totals`, and returns its end. Each row of `x` is a block long, and more rows follow.
template <class Layout, int ROWS, bool VNNI, Tile TILE, bool WINOGRAD = false>
INLINE const char* add_block(const int16_t* x, const float* x_scales, const RowExcesses* x_excesses, const Matrix& m,
                             PanelBlock block, Vec (*totals)[2]) {
    constexpr bool FINDS_EXCESSES = WINOGRAD && TILE == Tile::WIDENING;
    constexpr bool USES_EXCESSES = WINOGRAD && TILE == Tile::SHARING;
    const char *from = block.start, *next_rows = reinterpret_cast<const char*>(x + ROWS * BLOCK);
    const int16_t* const block_end = x + block.quads * 4;
    Index run = 0;
    do {
        const int16_t* const run_end = std::min(x + block.run_quads * 4, block_end);
        Layout layout(m, from);  // GCC would keep a const struct in memory
        if (TILE == Tile::ALONE) stream_ahead<Layout::HEADER_BYTES>(from);
        from += Layout::HEADER_BYTES;
        if (TILE == Tile::WIDENING) *block.widened++ = Ints(layout.scales(0)), *block.widened++ = Ints(layout.scales(1));
        PairSums sums[ROWS][2];
        UNROLLED for (int row = 0; row < ROWS; ++row) sums[row][0] = sums[row][1] = PairSums{};
        if constexpr (USES_EXCESSES) subtract_excesses<ROWS>(x_excesses, run, block.excesses[run], sums);
        [[maybe_unused]] Halves excesses{};
        do {
            if (TILE == Tile::ALONE) stream_ahead<Layout::QUAD_BYTES>(from);
            else block.ahead.step(), __builtin_prefetch(next_rows);
            if constexpr (USES_EXCESSES) {
                add_winograd_quad<ROWS, VNNI>(x, layout.widen(from, 0), layout.widen(from, 1), sums);
            } else {
                [[maybe_unused]] Halves quad[2];
                UNROLLED for (int pair = 0; pair < 2; ++pair) {
                    const Halves wide = quad[pair] = layout.widen(from, pair);
                    if (TILE == Tile::WIDENING) *block.widened++ = wide.first, *block.widened++ = wide.second;
                    UNROLLED for (int row = 0; row < ROWS; ++row)
                        add_pairs<VNNI>(x + row * BLOCK + pair * 2, wide.first, wide.second, sums[row][0], sums[row][1]);
                }
                if constexpr (FINDS_EXCESSES) add_column_excesses<VNNI>(quad[0], quad[1], excesses);
            }
            x += 4, from += Layout::QUAD_BYTES, next_rows += ROWS * 4 * sizeof(int16_t);
        } while (x != run_end);
        if (FINDS_EXCESSES) block.excesses[run] = excesses;
        ++run;
        if (ROWS > 1) asm("" : "+r"(totals), "+r"(x_scales));  // or what they point to takes the sums' registers
        const Vec scales[2] = {layout.scales(0), layout.scales(1)};
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            const Vec x_scale = splat(x_scales[row]);
            UNROLLED for (int half = 0; half < 2; ++half) {
                const Vec sum = __builtin_convertvector(Ints(sums[row][half]), Vec);
                totals[row][half] = fma(sum * scales[half], x_scale, totals[row][half]);
            }
        }
    } while (x != block_end);
    return from;
}

// Up to GROUP_ROWS rows of one product. Their integers lie as [block][row][BLOCK], and the rest as [block][row].
struct RowGroup {
    Product product;
    Index rows_before;  // in the earlier groups of the call
    int16_t* integers;
    float* scales;
    RowExcesses* excesses;
};

INLINE void prefetch_results(const Matrix& m, Index panel, Index rows, const float* out) {
    const Index results = m.results(), columns = (m.paired() ? 1 : 2) * LANES;
    for (Index row = 0; row < rows; ++row)
        for (Index i = 0; i < columns; i += 16) __builtin_prefetch(out + row * results + panel * columns + i, 1);
}

// One tile passes through the whole panel, and widens it in registers.
template <class Layout, int ROWS, bool VNNI> NOINLINE void multiply_few(const RowGroup& group, Index panel, bool add) {
    const Matrix& m = *group.product.matrix;
    const int16_t* x = group.integers;
    const float* x_scales = group.scales;
    const char* from = m.weights(LANES, panel);
    Vec totals[ROWS][2] = {};
    prefetch_results(m, panel, ROWS, group.product.out);
    for (Index left = m.quads(), run_quads = m.run() / 4; left > 0; left -= BLOCK / 4, x += ROWS * BLOCK, x_scales += ROWS) {
        PanelBlock block{from, std::min(left, BLOCK / 4), run_quads, {}, nullptr, nullptr};
        from = add_block<Layout, ROWS, VNNI, Tile::ALONE>(x, x_scales, nullptr, m, block, totals);
    }
    finish_tile(m, panel, totals, ROWS, group.product.out, add);
}

// `place` counts rows through the group's blocks.
template <class Layout, int ROWS, bool VNNI, Tile TILE, bool WINOGRAD>
NOINLINE void integer_tile(const RowGroup& group, Index place, const PanelBlock& block, Vec (*totals)[2]) {
    add_block<Layout, ROWS, VNNI, TILE, WINOGRAD>(group.integers + place * BLOCK, group.scales + place, group.excesses + place,
                                                  *group.product.matrix, block, totals);
}

// All the tiles pass through one block of the panel before the next. The first widens it, unless it is wide
// already and no excesses are needed.
template <class Layout, bool VNNI, bool WINOGRAD> void multiply_many(const RowGroup& group, Index panel, bool add) {
    constexpr bool WIDENS = WINOGRAD || !std::is_same_v<Layout, Int16>;
    using Wide = std::conditional_t<WIDENS, Widened, Int16>;
    const Matrix& m = *group.product.matrix;
    const Index rows = group.product.rows, shared_rows = rows - WIDENS * WIDENING_ROWS;
    const Index sharers = ceil_div(shared_rows, INTEGER_ROWS), height = shared_rows / sharers, taller = shared_rows % sharers;
    const Index block_bytes = BLOCK / m.run() * Layout::HEADER_BYTES + BLOCK / 4 * Layout::QUAD_BYTES;
    const Index pace = ceil_div(block_bytes, (WIDENS + sharers) * (BLOCK / 4)), run_quads = m.run() / 4, results = m.results();
    Vec totals[GROUP_ROWS][2];
    Ints widened[BLOCK / 4 * (2 + 4)];  // a run may be as short as a quad
    Halves excesses[WINOGRAD_RUNS];
    std::memset(totals, 0, rows * sizeof totals[0]);
    const char* start = m.weights(LANES, panel);
    for (Index number = 0, blocks = m.blocks(); number < blocks; ++number, start += block_bytes) {
        const Index quads = std::min(BLOCK / 4, m.quads() - number * (BLOCK / 4));
        const bool last = number == blocks - 1;
        PanelBlock block{start, quads, run_quads, {start + STREAM_AHEAD, pace}, widened, excesses};
        for (Index row = 0, sharer = 0; row < rows; block.ahead.at += quads * pace) {
            const bool widening = WIDENS && row == 0;
            const Index count = widening ? WIDENING_ROWS : height + (sharer++ < taller), place = number * rows + row;
            float* out = group.product.out + row * results;
            if (last) prefetch_results(m, panel, count, out);
            if (widening) {
                if constexpr (WIDENS)
                    integer_tile<Layout, WIDENING_ROWS, VNNI, Tile::WIDENING, WINOGRAD>(group, place, block, totals);
                block.start = reinterpret_cast<const char*>(widened);
            } else {
                with_count<INTEGER_ROWS>(count, [&](auto size) {
                    constexpr int ROWS = decltype(size)::value;
                    if (WINOGRAD && have_spare_bits<ROWS>(group.excesses + place))
                        integer_tile<Wide, ROWS, VNNI, Tile::SHARING, WINOGRAD>(group, place, block, totals + row);
                    else
                        integer_tile<Wide, ROWS, VNNI, Tile::SHARING, false>(group, place, block, totals + row);
                });
            }
            if (last) finish_tile(m, panel, totals + row, count, out, add);
            row += count;
        }
    }
}

template <bool VNNI, bool WINOGRAD, class Layout>
void multiply_group(Tag<Layout>, const RowGroup& group, Index panel, bool add) {
    if (group.product.rows > FEW_ROWS) return multiply_many<Layout, VNNI, WINOGRAD>(group, panel, add);
    with_count<FEW_ROWS>(group.product.rows, [&](auto size) {
        multiply_few<Layout, decltype(size)::value, VNNI>(group, panel, add);
    });
}

// This follows the rounding of the whole row, because a wide load of integers that were just stored would stall.
template <bool VNNI> INLINE void find_row_excesses(const RowGroup& group, Index row) {
    const Matrix& m = *group.product.matrix;
    if (group.product.rows <= FEW_ROWS) return;
    for (Index first = 0, place = row; first < m.inputs; first += BLOCK, place += group.product.rows)
        group.excesses[place] = row_excesses<VNNI>(group.integers + place * BLOCK, std::min(BLOCK, m.inputs - first), m.run());
}

template <bool VNNI, bool WINOGRAD> void integer_matmul(Team& team, const std::vector<Product>& products, bool add) {
    const Matrix& shape = *products[0].matrix;
    auto suits = [](const Product& product) { return suits_winograd(*product.matrix); };
    if (WINOGRAD && !std::all_of(products.begin(), products.end(), suits)) return integer_matmul<VNNI, false>(team, products, add);
    const Index inputs = shape.inputs, blocks = shape.blocks(), panels = shape.panels(LANES);
    Index rows = 0;
    for (const Product& product : products) rows += product.rows;
    float* const scratch = team.scratch(rows * blocks * (BLOCK / 2 + 1 + sizeof(RowExcesses) / sizeof(float)));
    int16_t* const integers = reinterpret_cast<int16_t*>(scratch);
    float* const scales = scratch + rows * blocks * (BLOCK / 2);
    RowExcesses* const excesses = reinterpret_cast<RowExcesses*>(scales + rows * blocks);

    std::vector<RowGroup> groups;
    Index before = 0;
    for (const Product& product : products)
        for (Index i = 0, count = ceil_div(product.rows, GROUP_ROWS); i < count; ++i) {
            const Index first = product.rows * i / count, size = product.rows * (i + 1) / count - first;
            const Product part{product.x + first * inputs, size, product.matrix, product.out + first * shape.results()};
            const Index place = before * blocks;
            groups.push_back({part, before, integers + place * BLOCK, scales + place, excesses + place});
            before += size;
        }

    const Index run = ceil_div(4096, inputs);
    team.run(ceil_div(rows, run), [&](Index task) {
        auto starts_later = [](Index row, const RowGroup& group) { return row < group.rows_before; };
        for (Index i = task * run; i < std::min(rows, (task + 1) * run); ++i) {
            const RowGroup& group = std::upper_bound(groups.begin(), groups.end(), i, starts_later)[-1];
            const Index row = i - group.rows_before;
            for (Index block = 0; block < blocks; ++block) {
                const Index first = block * BLOCK, place = block * group.product.rows + row;
                group.scales[place] = round_inputs(group.product.x + row * inputs + first, std::min(BLOCK, inputs - first),
                                                   group.integers + place * BLOCK);
            }
            if constexpr (WINOGRAD) find_row_excesses<VNNI>(group, row);
        }
    });
    team.run(groups.size() * panels, [&](Index task) {
        const RowGroup& group = groups[task / panels];
        with_layout(*group.product.matrix, [&](auto layout) {
            multiply_group<VNNI, WINOGRAD>(layout, group, task % panels, add);
        });
    });
}
