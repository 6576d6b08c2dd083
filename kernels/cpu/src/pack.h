// Weights into panels, and embeddings back out of them.
//
// For each input, a panel holds:
//   float32, float16  the first vector, then the second
//   bfloat16          the two interleaved, so that a shift and a mask widen them
//   AWQ               a nibble of each lane for each vector, four inputs to a 32-bit lane. Each group opens with two
//                     vectors of scales, widened to float32, with the zero point in the low bits that this leaves free.

template <class T> INLINE Index place(Index half, Index lane) {
    return std::is_same_v<T, Brain> ? lane * 2 + half : half * LANES + lane;
}

template <class T> void pack_dense(const T* weight, const Matrix& m, Index panel, T* to) {
    constexpr Index RUN = 128;  // inputs at a time: what is being written stays in the first-level cache
    for (Index first = 0; first < m.inputs; first += RUN)
        for (Index half = 0; half < 2; ++half)
            for (Index lane = 0; lane < LANES; ++lane) {
                const Index column = m.column(LANES, panel, half, lane), end = std::min(first + RUN, m.inputs);
                for (Index k = first; k < end; ++k)
                    to[k * 2 * LANES + place<T>(half, lane)] = column < 0 ? T{} : weight[column * m.inputs + k];
            }
}

void pack_awq(const Source& source, const Matrix& m, Index panel, uint32_t* to) {
    const auto* weight = static_cast<const uint32_t*>(source.weight);
    const Index words = m.outputs / 8;
    for (Index group = 0; group < m.inputs / m.group; ++group, to += (2 + m.group / 4) * LANES) {
        std::fill_n(to, (2 + m.group / 4) * LANES, 0);
        for (Index half = 0; half < 2; ++half)
            for (Index lane = 0; lane < LANES; ++lane) {
                const Index column = m.column(LANES, panel, half, lane);
                if (column < 0) continue;
                const int shift = column % 2 * 16 + column % 8 / 2 * 4;  // a word holds outputs 0 2 4 6 1 3 5 7
                to[half * LANES + lane] = load_as<uint32_t>(source.scales + group * m.outputs + column) |
                                          (source.zeros[group * words + column / 8] >> shift & 15);
                const uint32_t* from = weight + group * m.group * words + column / 8;
                for (Index k = 0; k < m.group; k += 4) {
                    uint32_t nibbles = 0;
                    UNROLLED for (int i = 0; i < 4; ++i) nibbles |= (from[(k + i) * words] >> shift & 15) << i * 8;
                    to[(2 + k / 4) * LANES + lane] |= nibbles << half * 4;
                }
            }
    }
}

void pack(Team& team, const Source& source, const Matrix& m) {
    team.run(m.panels(LANES), [&](Index panel) {
        void* to = m.data + panel * m.panel_bytes(LANES);
        if (m.format == AWQ) pack_awq(source, m, panel, static_cast<uint32_t*>(to));
        else with_element(m.format, [&](auto element) {
            using T = decltype(element);
            pack_dense(static_cast<const T*>(source.weight), m, panel, static_cast<T*>(to));
        });
        for (Index i = 0; m.bias && i < 2 * LANES; ++i) {
            Index column = m.column(LANES, panel, i / LANES, i % LANES);
            const_cast<float*>(m.bias)[panel * 2 * LANES + i] = column < 0 ? 0 : source.bias[column];
        }
    });
}

void embed(const Matrix& m, const int64_t* tokens, Index count, float* out) {
    with_element(m.format, [&](auto element) {
        using T = decltype(element);
        for (Index row = 0; row < count; ++row) {
            const Index token = tokens[row];
            const T* from = reinterpret_cast<const T*>(m.data + token / (2 * LANES) * m.panel_bytes(LANES)) +
                            place<T>(token / LANES % 2, token % LANES);
            for (Index k = 0; k < m.inputs; k += LANES) {
                T run[LANES] = {};
                for (Index i = 0; i < std::min<Index>(LANES, m.inputs - k); ++i) run[i] = from[(k + i) * 2 * LANES];
                store(out + row * m.inputs + k, load(run), m.inputs - k);
            }
        }
    });
}
