// Weights into the panels that panels.h and layouts.h describe, and embeddings back out of them.

template <class T> INLINE Index place(Index half, Index lane) {
    return std::is_same_v<T, Bfloat16> ? lane * 2 + half : half * LANES + lane;
}

template <class T> void pack_dense(const T* weight, const Matrix& m, Index panel, T* to) {
    constexpr Index RUN = 128;  // inputs at a time: what is being written stays in the first-level cache
    std::fill(to + m.inputs * 2 * LANES, to + m.quads() * 8 * LANES, T{});
    for (Index first = 0; first < m.inputs; first += RUN)
        for (Index half = 0; half < 2; ++half)
            for (Index lane = 0; lane < LANES; ++lane) {
                const Index column = m.column(LANES, panel, half, lane), end = std::min(first + RUN, m.inputs);
                for (Index k = first; k < end; ++k)
                    to[k * 2 * LANES + place<T>(half, lane)] = column < 0 ? T{} : weight[column * m.inputs + k];
            }
}

// Calls body(half, lane, column) for each column of a panel, except its padding.
template <class Body> INLINE void each_column(const Matrix& m, Index panel, Body body) {
    for (int half = 0; half < 2; ++half)
        for (int lane = 0; lane < LANES; ++lane)
            if (const Index column = m.column(LANES, panel, half, lane); column >= 0) body(half, lane, column);
}

// The quads of a run of 4-bit weights, from nibble(column, input). Returns their end.
template <class Nibble> INLINE char* pack_nibbles(const Matrix& m, Index panel, Index first, char* to, Nibble nibble) {
    const Index quads = std::min(m.run(), m.inputs - first) / 4;
    uint32_t words[BLOCK / 4][LANES];
    std::memset(words, 0, quads * sizeof(Vec));
    each_column(m, panel, [&](int half, int lane, Index column) INLINED {
        for (Index quad = 0; quad < quads; ++quad)
            UNROLLED for (int input = 0; input < 4; ++input)
                words[quad][lane] |= uint32_t(nibble(column, first + quad * 4 + input)) << nibble_shift(input, half);
    });
    std::memcpy(to, words, quads * sizeof(Vec));
    return to + quads * sizeof(Vec);
}

void pack_awq(const Source& source, const Matrix& m, Index panel, char* to) {
    auto nibble = [words = m.outputs / 8](const void* matrix, size_t row, size_t column) INLINED {
        const int shift = column % 2 * 16 + column % 8 / 2 * 4;  // a word holds outputs 0 2 4 6 1 3 5 7
        return static_cast<const uint32_t*>(matrix)[row * words + column / 8] >> shift & 15;
    };
    for (Index first = 0; first < m.inputs; first += m.run()) {
        const Index group = first / m.group;
        float scales[2][LANES] = {};
        uint8_t zeros[LANES] = {};
        each_column(m, panel, [&](int half, int lane, Index column) INLINED {
            scales[half][lane] = source.scales[group * m.outputs + column];
            zeros[lane] |= nibble(source.zeros, group, column) << half * 4;
        });
        for (int half = 0; half < 2; ++half) {
            if (m.format == AWQ_FLOAT16) store(reinterpret_cast<Float16*>(to) + half * LANES, load(scales[half]));
            else store(reinterpret_cast<Bfloat16*>(to) + half * LANES, load(scales[half]));
        }
        std::memcpy(to + sizeof(Vec), zeros, sizeof zeros);
        to = pack_nibbles(m, panel, first, to + Int4::HEADER_BYTES,
                          [&](Index column, Index k) INLINED { return nibble(source.weight, k, column); });
    }
}

// A header has no room for a scale's sign, which goes to the weights, or for NaN, which goes to the output's scale.
template <int FORMAT> void pack_fp4(const Source& source, const Matrix& m, Index panel, char* to) {
    constexpr uint8_t SIGN = FORMAT == NVFP4 ? 0x80 : 0, NOT_A_NUMBER = FORMAT == NVFP4 ? 0x7f : 0xff;
    const auto *weight = static_cast<const uint8_t*>(source.weight), *scales = static_cast<const uint8_t*>(source.zeros);
    const Index groups = m.inputs / m.group;
    float output_scales[2][LANES] = {};
    each_column(m, panel, [&](int half, int lane, Index column) INLINED {
        output_scales[half][lane] = source.scales[column] / Fp4<FORMAT>::EXCESS;
    });
    for (Index group = 0; group < groups; ++group) {
        std::memset(to, 0, Fp4<FORMAT>::HEADER_BYTES);
        each_column(m, panel, [&](int half, int lane, Index column) INLINED {
            const uint8_t scale = scales[column * groups + group] & ~SIGN;
            to[FORMAT == MXFP4 ? lane * 2 + half : half * LANES + lane] = char(scale);
            if (scale == NOT_A_NUMBER) output_scales[half][lane] = NAN;
        });
        to = pack_nibbles(m, panel, group * m.group, to + Fp4<FORMAT>::HEADER_BYTES, [&](Index column, size_t k) INLINED {
            const int sign = (scales[column * groups + group] & SIGN) >> 4;
            return (weight[column * (m.inputs / 2) + k / 2] >> k % 2 * 4 & 15) ^ sign;
        });
    }
    std::memcpy(m.output_scales(LANES, panel), output_scales, sizeof output_scales);
}

void pack_int8(const Source& source, const Matrix& m, Index panel, char* to) {
    const auto* weight = static_cast<const char*>(source.weight);
    std::memset(to, 0, m.panel_bytes(LANES));
    for (Index first = 0; first < m.inputs; first += m.run()) {
        const Index count = std::min(m.run(), m.inputs - first);
        char* const pairs = to + Int8::HEADER_BYTES;
        float scales[2][LANES] = {};
        each_column(m, panel, [&](int half, int lane, Index column) INLINED {
            scales[half][lane] = source.scales[first / m.group * m.outputs + column];
            const char* from = weight + column * m.inputs + first;
            char* own = pairs + lane * 4 + half;
            for (Index k = 0; k < count; k += 2, own += sizeof(Vec)) own[0] = from[k], own[2] = from[k + 1];
        });
        for (int half = 0; half < 2; ++half) store(reinterpret_cast<Float16*>(to) + half * LANES, load(scales[half]));
        to = pairs + count / 4 * Int8::QUAD_BYTES;
    }
}

// The bits by which each magnitude exceeds `bits`.
INLINE Ints excess_bits(Ints magnitude, int bits) {
    const Ints excess = (Ints(__builtin_convertvector(magnitude, Vec)) >> 23) - (126 + bits);
    return excess & (excess > 0);
}

// Adds one of a quad's eight vectors of integers to the quad.
template <class Layout> INLINE void place_integers(Ints integers, int input, int half, Bits* quad) {
    const Ints negative = integers < 0, magnitude = where(negative, -integers, integers);
    const int pair = input / 2, byte = input % 2 * 2 + half;
    if constexpr (std::is_same_v<Layout, Int16>) {
        quad[pair * 2 + half] |= (Bits(integers) & 0xffff) << input % 2 * 16;
    } else if constexpr (std::is_same_v<Layout, Int12>) {
        const Ints shift = excess_bits(magnitude, 8);
        quad[pair] |= Bits(magnitude >> shift) << byte * 8;
        quad[2] |= Bits(shift | (negative & 8)) << (byte * 8 + pair * 4);
    } else {
        const Ints excess = excess_bits(magnitude, 4), large = excess >= SMALL_SHIFT;
        const Ints shift = where(magnitude < 8, Ints{} + SMALL_SHIFT, excess - (large & 4));
        const Ints significand = (magnitude >> excess & 7) | (large & 8);
        quad[pair] |= Bits((shift | (negative & 8)) << 4 | significand) << byte * 8;
    }
}

// Floats of type T, each run scaled by a power of two and rounded.
template <class T, class Layout> void pack_integers(const Source& source, const Matrix& m, Index panel, Bits* to) {
    constexpr Index HEADER = Layout::HEADER_BYTES / sizeof(Vec), QUAD = Layout::QUAD_BYTES / sizeof(Vec);
    const T* weights = static_cast<const T*>(source.weight);
    for (Index first = 0; first < m.inputs; first += m.run()) {
        const Index count = std::min(m.run(), m.inputs - first), quads = ceil_div(count, 4);
        T run[2][BLOCK][LANES] = {};
        float stored_scales[2][LANES] = {};
        each_column(m, panel, [&](int half, int lane, Index column) INLINED {
            UNROLLED for (Index k = 0; k < count; ++k) run[half][k][lane] = weights[column * m.inputs + first + k];
            if (m.group) stored_scales[half][lane] = source.scales[first / m.group * m.outputs + column];
        });
        std::fill_n(to, HEADER + quads * QUAD, Bits{});
        UNROLLED for (int half = 0; half < 2; ++half) {
            const Vec factors = weight_factors(count, [&](Index k) INLINED { return load(run[half][k]); });
            const Ints finite = factors > 0;
            const Vec scales = Vec(where(finite, Ints(1.f / factors), Ints(splat(NAN))));
            if constexpr (std::is_same_v<Layout, Int8Floats>) to[half] = Bits(scales * load(stored_scales[half]));
            else to[0] |= Bits(scales) >> (half ? 0 : 16);
            for (Index quad = 0; quad < quads; ++quad)
                UNROLLED for (int input = 0; input < 4; ++input) {
                    const Vec scaled = Vec(Ints(load(run[half][quad * 4 + input]) * factors) & finite);
                    place_integers<Layout>(rounded(scaled), input, half, to + HEADER + quad * QUAD);
                }
        }
        to += HEADER + quads * QUAD;
    }
}

// The kernel reads NaN's bits as a number, so a group that holds one gets NaN for its scale.
void pack_fp8(const Source& source, const Matrix& m, Index panel, uint32_t* to) {
    const auto* weight = static_cast<const char*>(source.weight);
    std::memset(to, 0, m.panel_bytes(LANES));
    for (Index first = 0; first < m.inputs; first += m.group, to += (1 + m.group / 4) * 2 * LANES)
        for (Index i = 0; i < 2 * LANES; ++i) {
            const Index column = m.column(LANES, panel, i / LANES, i % LANES);
            if (column < 0) continue;
            uint32_t nans = 0;
            for (Index k = 0; k < std::min(m.group, m.inputs - first); k += 4) {
                const uint32_t quad = load_as<uint32_t>(weight + column * m.inputs + first + k);
                to[(1 + k / 4) * 2 * LANES + i] = quad;
                nans |= ((quad & 0x7f7f7f7f) + 0x01010101) & 0x80808080;
            }
            const float scale = nans ? NAN : source.scales[first / m.group * m.outputs + column] * FP8_SHORTFALL;
            to[i] = load_as<uint32_t>(&scale);
        }
}

void pack(Team& team, const Source& source, const Matrix& m) {
    team.run(m.panels(LANES), [&](Index panel) {
        char* to = m.weights(LANES, panel);
        Bits* vectors = reinterpret_cast<Bits*>(to);
        if (m.awq()) pack_awq(source, m, panel, to);
        else if (m.format == INT8) pack_int8(source, m, panel, to);
        else if (m.format == MXFP4) pack_fp4<MXFP4>(source, m, panel, to);
        else if (m.format == NVFP4) pack_fp4<NVFP4>(source, m, panel, to);
        else if (m.integer && m.fp8()) pack_integers<Float8<3>, Int8Floats>(source, m, panel, vectors);
        else if (m.integer && m.format == FLOAT16) pack_integers<Float16, Int16>(source, m, panel, vectors);
        else if (m.integer) pack_integers<Bfloat16, Int12>(source, m, panel, vectors);
        else if (m.fp8()) pack_fp8(source, m, panel, reinterpret_cast<uint32_t*>(to));
        else with_element(m.format, [&](auto element) {
            using T = decltype(element);
            pack_dense(static_cast<const T*>(source.weight), m, panel, reinterpret_cast<T*>(to));
        });
        for (Index i = 0; m.bias && i < 2 * LANES; ++i) {
            Index column = m.column(LANES, panel, i / LANES, i % LANES);
            const_cast<float*>(m.bias)[panel * 2 * LANES + i] = column < 0 ? 0 : source.bias[column];
        }
    });
}

// One column of the matrix, as its integers stand for it.
template <class Layout> void read_column(Tag<Layout>, const Matrix& m, Index column, float* out) {
    const Index half = column / LANES % 2, lane = column % LANES;
    const char* from = m.weights(LANES, column / (2 * LANES));
    for (Index k = 0; k < m.inputs;) {
        Layout layout(m, from);
        const float scale = layout.scales(half)[lane];
        from += Layout::HEADER_BYTES;
        for (const Index end = std::min(k + m.run(), m.inputs); k < end; from += Layout::QUAD_BYTES)
            for (int input = 0; input < 4 && k < end; ++input, ++k) {
                Halves both = layout.widen(from, input / 2);
                out[k] = int16_t((half ? both.second : both.first)[lane] >> input % 2 * 16) * scale;
            }
    }
}

void embed(const Matrix& m, const int64_t* tokens, Index count, float* out) {
    if (m.integer || m.always_integers()) {
        with_layout(m, [&](auto layout) {
            for (Index row = 0; row < count; ++row) read_column(layout, m, tokens[row], out + row * m.inputs);
        });
        return;
    }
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
