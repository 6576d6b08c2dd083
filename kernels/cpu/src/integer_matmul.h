// Rows times weights, both as 16-bit integers. A run's products are summed exactly, so in any order. An output is then
// one chain of multiply-adds over its runs, whatever the tile and the instruction set.

constexpr int FEW_ROWS = 3;  // that leave enough registers to widen a panel as they pass through it
constexpr Index GROUP_ROWS = 144;  // that pass through a panel together; their totals share the first-level cache

// Lines to prefetch, in even steps, so that memory is never idle and never flooded.
struct Lookahead {
    const char* at;
    Index pace;  // bytes for each quad

    INLINE void step() {
        constexpr int LINES = ceil_div(4 * sizeof(Vec), 64);  // of the widest quad
        __builtin_prefetch(at, 0, 2);
        if (pace > 64) UNROLLED for (int i = 1; i < LINES; ++i) __builtin_prefetch(at + i * (pace / LINES), 0, 2);
        at += pace;
    }
};

// One block of a panel.
struct PanelBlock {
    const char* start;
    Index quads, run_quads;
    Lookahead ahead;
};

template <Index BYTES> INLINE void prefetch_stream(const char* from) {
    UNROLLED for (Index i = 0; i < BYTES; i += 64) __builtin_prefetch(from + STREAM_AHEAD + i, 0, 2);
}

// Adds one block's products to `totals`. Each row of `x` is a block long, and the next tile's rows follow.
template <class Layout, int ROWS, bool VNNI>
NOINLINE void integer_tile(const int16_t* x, const float* x_scales, const Matrix& m, const PanelBlock& block, Vec (*totals)[2]) {
    constexpr bool SHARED = Layout::QUAD_BYTES == Widened::QUAD_BYTES;  // with other tiles, perhaps
    const char *from = block.start, *next_rows = reinterpret_cast<const char*>(x + ROWS * BLOCK);
    const int16_t* const block_end = x + block.quads * 4;
    const Index run = block.run_quads * 4;
    Lookahead ahead = block.ahead;
    do {
        const int16_t* const run_end = std::min(x + run, block_end);
        Layout layout(m, from);
        if (!SHARED) prefetch_stream<Layout::HEADER_BYTES>(from);
        from += Layout::HEADER_BYTES;
        PairSums sums[ROWS][2];
        UNROLLED for (int row = 0; row < ROWS; ++row) sums[row][0] = sums[row][1] = PairSums{};
        do {
            if (SHARED) ahead.step(), __builtin_prefetch(next_rows);
            else prefetch_stream<Layout::QUAD_BYTES>(from);
            UNROLLED for (int pair = 0; pair < 2; ++pair) {
                Halves weights = layout.widen(from, pair);
                UNROLLED for (int row = 0; row < ROWS; ++row)
                    add_pairs<VNNI>(x + row * BLOCK + pair * 2, weights.first, weights.second, sums[row][0], sums[row][1]);
            }
            x += 4, from += Layout::QUAD_BYTES, next_rows += ROWS * 4 * sizeof(int16_t);
        } while (x != run_end);
        if (ROWS > 1) asm("" : "+r"(totals), "+r"(x_scales));  // or the compiler keeps what they point to in the sums' registers
        const Vec scales[2] = {layout.scales(0), layout.scales(1)};
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            const Vec x_scale = splat(x_scales[row]);
            UNROLLED for (int half = 0; half < 2; ++half) {
                const Vec sum = __builtin_convertvector(Ints(sums[row][half]), Vec);
                totals[row][half] = fma(sum * scales[half], x_scale, totals[row][half]);
            }
        }
    } while (x != block_end);
}

// Writes a block in the layout `Widened`.
template <class Layout> NOINLINE void widen_block(const Matrix& m, const PanelBlock& block, Ints* to) {
    const char* from = block.start;
    Lookahead ahead = block.ahead;
    for (Index left = block.quads, run_quads = block.run_quads; left > 0; left -= run_quads) {
        Layout layout(m, from);
        from += Layout::HEADER_BYTES;
        UNROLLED for (int half = 0; half < 2; ++half) *to++ = Ints(layout.scales(half));
        for (Index quad = std::min(left, run_quads); quad; --quad, from += Layout::QUAD_BYTES, to += 4) {
            ahead.step();
            Halves early = layout.widen(from, 0), late = layout.widen(from, 1);
            to[0] = early.first, to[1] = early.second, to[2] = late.first, to[3] = late.second;
        }
    }
}

// Up to GROUP_ROWS rows of one product. Their integers lie as [block][row][BLOCK], and their scales as [block][row].
struct RowGroup {
    Product product;
    Index rows_before;  // in the earlier groups of the call
    int16_t* integers;
    float* scales;
};

template <bool VNNI, class Layout> void multiply_group(Tag<Layout>, const RowGroup& group, Index panel, bool add) {
    const Matrix& m = *group.product.matrix;
    const Index rows = group.product.rows, tiles = ceil_div(rows, INTEGER_ROWS), height = rows / tiles, taller = rows % tiles;
    const Index results = m.results(), columns = (m.paired() ? 1 : 2) * LANES;
    const Index run_quads = m.run() / 4;
    const Index block_bytes = BLOCK / m.run() * Layout::HEADER_BYTES + BLOCK / 4 * Layout::QUAD_BYTES;
    constexpr bool WIDE = std::is_same_v<Layout, Int16>;
    const bool widens = !WIDE && rows > FEW_ROWS;
    const Index pace = ceil_div(block_bytes, (tiles + widens) * (BLOCK / 4));
    Vec totals[GROUP_ROWS][2];
    Ints widened[BLOCK / 4 * (2 + 4)];  // a run may be as short as a quad
    std::memset(totals, 0, rows * sizeof totals[0]);
    const char* start = m.weights(LANES, panel);
    for (Index number = 0, blocks = m.blocks(); number < blocks; ++number, start += block_bytes) {
        const Index quads = std::min(BLOCK / 4, m.quads() - number * (BLOCK / 4));
        PanelBlock block{start, quads, run_quads, {start + STREAM_AHEAD, pace}};
        if (widens) {
            widen_block<Layout>(m, block, widened);
            block.start = reinterpret_cast<const char*>(widened);
            block.ahead.at += quads * pace;
        }
        const bool last = number == blocks - 1;
        for (Index tile = 0, row = 0; tile < tiles; ++tile, block.ahead.at += quads * pace) {
            const Index count = height + (tile < taller), place = number * rows + row;
            float* out = group.product.out + row * results;
            for (Index r = 0; last && r < count; ++r)
                for (Index i = 0; i < columns; i += 16) __builtin_prefetch(out + r * results + panel * columns + i, 1);
            const int16_t* x = group.integers + place * BLOCK;
            if (widens)
                with_count<INTEGER_ROWS>(count, [&](auto size) {
                    integer_tile<Widened, decltype(size)::value, VNNI>(x, group.scales + place, m, block, totals + row);
                });
            else
                with_count<WIDE ? INTEGER_ROWS : FEW_ROWS>(count, [&](auto size) {
                    integer_tile<Layout, decltype(size)::value, VNNI>(x, group.scales + place, m, block, totals + row);
                });
            if (last) finish_tile(m, panel, totals + row, count, out, add);
            row += count;
        }
    }
}

template <bool VNNI> void integer_matmul(Team& team, const std::vector<Product>& products, bool add) {
    const Matrix& shape = *products[0].matrix;
    const Index inputs = shape.inputs, blocks = shape.blocks(), panels = shape.panels(LANES);
    Index rows = 0;
    for (const Product& product : products) rows += product.rows;
    float* const scratch = team.scratch(rows * blocks * (BLOCK / 2 + 1));
    int16_t* const integers = reinterpret_cast<int16_t*>(scratch);
    float* const scales = scratch + rows * blocks * (BLOCK / 2);

    std::vector<RowGroup> groups;
    Index before = 0;
    for (const Product& product : products)
        for (Index i = 0, count = ceil_div(product.rows, GROUP_ROWS); i < count; ++i) {
            const Index first = product.rows * i / count, size = product.rows * (i + 1) / count - first;
            const Product part{product.x + first * inputs, size, product.matrix, product.out + first * shape.results()};
            groups.push_back({part, before, integers + before * blocks * BLOCK, scales + before * blocks});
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
        }
    });
    team.run(groups.size() * panels, [&](Index task) {
        const RowGroup& group = groups[task / panels];
        with_layout(*group.product.matrix, [&](auto layout) { multiply_group<VNNI>(layout, group, task % panels, add); });
    });
}
