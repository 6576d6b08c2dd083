// Rows times weights, both as the integers of integers.h. A block's products are summed exactly, so in any order. An
// output is then one chain of multiply-adds over its blocks, whatever the tile and the instruction set.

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

// Adds one block's products to `totals`. Each row of `x` is a block long, and the next tile's rows follow.
template <int ROWS, bool VNNI>
NOINLINE void integer_tile(const int16_t* x, const float* x_scales, const char* block, const Ints* weights, Index quads,
                           Lookahead ahead, Vec (*totals)[2]) {
    PairSums sums[ROWS][2] = {};
    const char* next_rows = reinterpret_cast<const char*>(x + ROWS * BLOCK);
    do {
        ahead.step();
        __builtin_prefetch(next_rows);
        UNROLLED for (int pair = 0; pair < 2; ++pair) {
            const Ints first = weights[pair * 2], second = weights[pair * 2 + 1];
            UNROLLED for (int row = 0; row < ROWS; ++row)
                add_pairs<VNNI>(x + row * BLOCK + pair * 2, first, second, sums[row][0], sums[row][1]);
        }
        x += 4, weights += 4, next_rows += ROWS * 4 * sizeof(int16_t);
    } while (--quads);
    UNROLLED for (int half = 0; half < 2; ++half) {
        const Vec scales = block_scales(block, half);
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            const Vec sum = __builtin_convertvector(Ints(sums[row][half]), Vec);
            totals[row][half] = fma(sum * scales, splat(x_scales[row]), totals[row][half]);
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

template <bool VNNI> void multiply_group(const RowGroup& group, Index panel, bool add) {
    const Matrix& m = *group.product.matrix;
    const Index rows = group.product.rows, tiles = ceil_div(rows, INTEGER_ROWS), height = rows / tiles, taller = rows % tiles;
    const Index quad_bytes = m.quad_vectors() * sizeof(Vec), results = m.results(), columns = (m.paired() ? 1 : 2) * LANES;
    const Index passes = tiles + (m.format == INT12), pace = ceil_div(quad_bytes, passes);
    const char* block = m.data + panel * m.panel_bytes(LANES);
    Vec totals[GROUP_ROWS][2];
    Ints widened[BLOCK];
    std::memset(totals, 0, rows * sizeof totals[0]);
    for (Index number = 0, blocks = m.blocks(); number < blocks; ++number) {
        const Index quads = std::min(BLOCK / 4, m.quads() - number * (BLOCK / 4));
        const Ints* weights = reinterpret_cast<const Ints*>(block) + 1;
        Lookahead ahead{block + STREAM_AHEAD, pace};
        if (m.format == INT12) {
            for (Index quad = 0; quad < quads; ++quad, ahead.step()) widen_twelves(weights + quad * 3, widened + quad * 4);
            weights = widened;
        }
        const bool last = number == blocks - 1;
        for (Index tile = 0, row = 0; tile < tiles; ++tile, ahead.at += quads * pace) {
            const Index count = height + (tile < taller), place = number * rows + row;
            float* out = group.product.out + row * results;
            for (Index r = 0; last && r < count; ++r)
                for (Index i = 0; i < columns; i += 16) __builtin_prefetch(out + r * results + panel * columns + i, 1);
            with_count<INTEGER_ROWS>(count, [&](auto size) {
                integer_tile<decltype(size)::value, VNNI>(group.integers + place * BLOCK, group.scales + place, block, weights,
                                                          quads, ahead, totals + row);
            });
            if (last) finish_tile(m, panel, totals + row, count, out, add);
            row += count;
        }
        block += sizeof(Vec) + quads * quad_bytes;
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
    team.run(groups.size() * panels, [&](Index task) { multiply_group<VNNI>(groups[task / panels], task % panels, add); });
}
