// Winograd's inner product trades one of two multiplications for two additions:
//
//   x w + y v = (x + v)(y + w) - x y - w v
//
// Here x and y are a quad's two pairs of inputs, and w and v its two pairs of weights. Over a run, the excess x y depends
// only on the row, and w v only on the column, so each is found once for many sums. A sum may wrap on the way, but ends
// as the same integer as a plain one.

// Shorter runs would lose more to their excesses than they gain. `row_excesses` reads a whole short run at once.
constexpr Index WINOGRAD_RUN = 32, WINOGRAD_RUNS = BLOCK / WINOGRAD_RUN;
INLINE bool suits_winograd(const Matrix& m) { return m.run() >= WINOGRAD_RUN && m.inputs % WINOGRAD_RUN == 0; }

// For one block, with an entry for each of its runs.
struct RowExcesses {
    int32_t runs[WINOGRAD_RUNS];
    bool has_spare_bit;  // a weight is at most 2 to the 14, so without this its sum with an input may overflow
};

// Two of a Zen core's four vector units multiply. Plain rows in between keep those two busy.
constexpr bool is_winograd_row(int row) { return row % 2 == 0; }

INLINE Pairs everywhere(const int16_t* pair) { return Pairs(Ints{} + load_as<int32_t>(pair)); }

// Adds a quad of each row of a tile. The rows of `quads` are a block apart.
template <int ROWS, bool VNNI> INLINE void add_winograd_quad(const int16_t* quads, Halves w, Halves v, PairSums (*sums)[2]) {
    UNROLLED for (int row = 0; row < ROWS; ++row) {
        const int16_t* const quad = quads + row * BLOCK;
        PairSums &first = sums[row][0], &second = sums[row][1];
        if (is_winograd_row(row)) {
            const Pairs x = everywhere(quad), y = everywhere(quad + 2);
            first = add_lane_products<VNNI>(first, Ints(x + Pairs(v.first)), Ints(y + Pairs(w.first)));
            second = add_lane_products<VNNI>(second, Ints(x + Pairs(v.second)), Ints(y + Pairs(w.second)));
        } else {
            add_pairs<VNNI>(quad, w.first, w.second, first, second);
            add_pairs<VNNI>(quad + 2, v.first, v.second, first, second);
        }
    }
}

// Starts a run's sums below zero, by what its quads will add in excess.
template <int ROWS> INLINE void subtract_excesses(const RowExcesses* rows, Index run, Halves columns, PairSums (*sums)[2]) {
    UNROLLED for (int row = 0; row < ROWS; ++row) {
        if (!is_winograd_row(row)) continue;
        sums[row][0] = Ints(-Bits(columns.first) - rows[row].runs[run]);
        sums[row][1] = Ints(-Bits(columns.second) - rows[row].runs[run]);
    }
}

template <bool VNNI> INLINE void add_column_excesses(Halves w, Halves v, Halves& excesses) {
    excesses.first = add_lane_products<VNNI>(excesses.first, w.first, v.first);
    excesses.second = add_lane_products<VNNI>(excesses.second, w.second, v.second);
}

template <bool VNNI> INLINE RowExcesses row_excesses(const int16_t* x, Index count, Index run) {
    using Quads = uint64_t __attribute__((vector_size(LANES * 4)));
    RowExcesses excesses{};
    Pairs too_large{};
    for (Index first = 0, number = 0; first < count; first += run, ++number) {
        Ints sums{};
        for (Index i = first; i < std::min(first + run, count); i += 2 * LANES) {
            const Pairs inputs = load_as<Pairs>(x + i);
            sums = add_lane_products<VNNI>(sums, Ints(inputs), Ints(Quads(inputs) >> 32));
            too_large |= inputs ^ (inputs << 1);  // in the sign bit, if the two highest bits differ
        }
        excesses.runs[number] = int32_t(sum_lanes(Bits(sums)));
    }
    excesses.has_spare_bit = sum_lanes(Bits(too_large) >> 15 & 0x10001) == 0;
    return excesses;
}

template <int ROWS> INLINE bool have_spare_bits(const RowExcesses* rows) {
    bool all = true;
    UNROLLED for (int row = 0; row < ROWS; ++row) all &= !is_winograd_row(row) || rows[row].has_spare_bit;
    return all;
}
