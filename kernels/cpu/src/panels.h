// A panel's weights, widened in registers, four inputs at a time. For each input, a panel holds:
//   float32, float16  the first vector, then the second
//   bfloat16          the two interleaved, so that a shift and a mask widen them
//   4 bits, int8      as in layouts.h
//   FP8               the first vector, then the second, four inputs to a 32-bit lane. Each group opens with its
//                     float32 scales, times FP8_SHORTFALL.

struct ScaledBytes {};

// E4M3's bits, moved to their places in a float32, stand for a number this many times too small. Subnormals do too.
constexpr float FP8_SHORTFALL = 0x1p120f;

// On x86 the team reads subnormal numbers as zero. While this lives, a thread that is to read FP8 panels does not.
// They are rare in a trained matrix, which matters because Intel processors multiply them slowly.
struct SubnormalsKept {
#ifdef __x86_64__
    static constexpr unsigned READ_AS_ZERO = 0x40;
    const unsigned before;

    explicit SubnormalsKept(const Matrix& m) : before(m.fp8() ? __builtin_ia32_stmxcsr() : 0) {
        if (before & READ_AS_ZERO) __builtin_ia32_ldmxcsr(before & ~READ_AS_ZERO);
    }
    ~SubnormalsKept() {
        if (before & READ_AS_ZERO) __builtin_ia32_ldmxcsr(before);
    }
#else
    explicit SubnormalsKept(const Matrix&) {}
#endif
};

// Where a panel's weights are. Reading prefetches `ahead`, which moves by `pace` bytes for each vector read.
struct Stream {
    const char* from;
    const char* ahead;
    Index pace;

    INLINE const char* next(Index bytes) {
        UNROLLED for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(ahead + i * pace / sizeof(Vec), 0, 2);
        ahead += bytes * pace / sizeof(Vec);
        from += bytes;
        return from - bytes;
    }
};

// Calls body(weight) for each quad, where weight(input, half) is one of its eight vectors.
template <class T, class Body> INLINE void each_quad(T, const Matrix& m, Stream stream, Body body) {
    for (Index left = m.quads(); left; --left) {
        const T* quad = reinterpret_cast<const T*>(stream.next(2 * sizeof(T) * sizeof(Vec)));
        body([&](int input, int half) INLINED {
            if constexpr (std::is_same_v<T, Bfloat16>) {
                const Bits both = load_as<Bits>(quad + input * 2 * LANES);
                return half ? high_halves(Vec(both)) : Vec(both << 16);
            } else {
                return load(quad + (input * 2 + half) * LANES);
            }
        });
    }
}

// An integer times its scale is exact in float32, so this gives the bits of the dequantized weight.
template <class Layout, class Body> INLINE void each_quad(Tag<Layout>, const Matrix& m, Stream stream, Body body) {
    for (Index first = 0, run = m.run(); first < m.inputs; first += run) {
        Layout layout(m, stream.next(Layout::HEADER_BYTES));
        const Vec scales[2] = {layout.scales(0) * 0x1p-16f, layout.scales(1) * 0x1p-16f};
        for (Index left = std::min(run, m.inputs - first) / 4; left; --left) {
            const char* quad = stream.next(Layout::QUAD_BYTES);
            body([&](int input, int half) INLINED {
                Halves both = layout.widen(quad, input / 2);
                const Ints pair = half ? both.second : both.first;
                const Ints on_top = input % 2 ? Ints(high_halves(Vec(pair))) : Ints(Bits(pair) << 16);
                return __builtin_convertvector(on_top, Vec) * scales[half];
            });
        }
    }
}

// One rounding, of value * scale, so this too gives the bits of the dequantized weight.
template <class Body> INLINE void each_quad(ScaledBytes, const Matrix& m, Stream stream, Body body) {
    for (Index first = 0; first < m.inputs; first += m.group) {
        const float* header = reinterpret_cast<const float*>(stream.next(2 * sizeof(Vec)));
        const Vec scales[2] = {load(header), load(header + LANES)};
        for (Index left = std::min(m.group, m.inputs - first) / 4; left; --left) {
            const char* quad = stream.next(2 * sizeof(Vec));
            body([&](int input, int half) INLINED {
                const Ints on_top = Ints(load_as<Bits>(quad + half * sizeof(Vec)) << (24 - 8 * input));
                return Vec(Bits(on_top >> 4) & 0x87f00000) * scales[half];
            });
        }
    }
}

template <class Body> INLINE void with_weights(const Matrix& m, Body body) {
    if (m.always_integers()) with_stored_integers(m, body);
    else if (m.fp8()) body(ScaledBytes{});
    else with_element(m.format, body);
}
