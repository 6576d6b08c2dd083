// The layouts of panels that widen to 16-bit integers. This is all that a matmul knows of a format.
//
// A panel is a list of runs (`Matrix::run`). A run opens with a header, which holds its columns' scales, and goes on with
// its quads. A layout is made from a header, and widens either pair of a quad's inputs to a vector for each half of the
// panel. A 32-bit lane is one column's pair, and a weight is its integer times its run's scale.
// The integers of a column's run have a norm of at most WEIGHT_NORM, for integers.h. None exceeds 2 to the 14, for
// winograd.h.

using Pairs = int16_t __attribute__((vector_size(LANES * 4)));

// Bits for each column, as bytes for a panel's columns.
template <int FORMAT> struct Sized {
    static constexpr Index HEADER_BYTES = integer_widths(FORMAT).header * LANES / 4;
    static constexpr Index QUAD_BYTES = integer_widths(FORMAT).weight * LANES;
};

// The low or the high nibble of each byte.
INLINE Ints nibbles_of(Ints bytes, int high) { return Ints(Pairs(bytes) >> high * 4) & 0x0f0f0f0f; }

INLINE Halves wide_pair(const char* quad, int pair) {
    return {load_as<Ints>(quad + pair * 2 * sizeof(Vec)), load_as<Ints>(quad + (pair * 2 + 1) * sizeof(Vec))};
}

// From float16. The scales are powers of two, as interleaved bfloat16, and the quads are wide already.
struct Int16 : Sized<FLOAT16> {
    const char* header;

    INLINE Int16(const Matrix&, const char* header) : header(header) {}
    INLINE Vec scales(int half) const { return Vec(half ? load_as<Bits>(header) & 0xffff0000 : load_as<Bits>(header) << 16); }
    INLINE Halves widen(const char* quad, int pair) const { return wide_pair(quad, pair); }
};

// From bfloat16, with Int16's scales. These integers have at most 8 significant bits, so each is a byte times a signed
// power of two. The first two vectors hold the bytes of one pair each, with the halves interleaved. The third holds a
// nibble for each of those bytes, which names its power.
struct Int12 : Int16 {
    static constexpr Index QUAD_BYTES = Sized<BFLOAT16>::QUAD_BYTES;

    INLINE Int12(const Matrix& m, const char* header) : Int16(m, header) {}
    INLINE Halves widen(const char* quad, int pair) const {
        const Ints bytes = load_as<Ints>(quad + pair * sizeof(Vec)), powers = load_as<Ints>(quad + 2 * sizeof(Vec));
        return times_powers(bytes, nibbles_of(powers, pair));
    }
};

// From FP8, with float32 scales. These integers have at most 4 significant bits. Each is a byte, where Int12 has its
// bytes. The low nibble names 8 to 15, or 16 times that, and the high nibble names a power as in Int12. Under
// SMALL_SHIFT, the low nibble is the magnitude itself, from 0 to 7.
struct Int8Floats : Sized<FLOAT8_E4M3> {
    static constexpr Table SIGNIFICANDS = {0x0f0e0d0c0b0a0908, 0xf0e0d0c0b0a09080};
    static constexpr Table KEPT_BITS = {0x07ffffffffffffff, 0x07ffffffffffffff};  // by power
    const float* header;

    INLINE Int8Floats(const Matrix&, const char* header) : header(reinterpret_cast<const float*>(header)) {}
    INLINE Vec scales(int half) const { return load(header + half * LANES); }
    INLINE Halves widen(const char* quad, int pair) const {
        const Ints bytes = load_as<Ints>(quad + pair * sizeof(Vec)), powers = nibbles_of(bytes, 1);
        return times_powers(look_up(SIGNIFICANDS, nibbles_of(bytes, 0)) & look_up(KEPT_BITS, powers), powers);
    }
};

// Signed bytes, where Int12 has its bytes. The header has the float16 scales of each half.
struct Int8 : Sized<INT8> {
    const Float16* header;

    INLINE Int8(const Matrix&, const char* header) : header(reinterpret_cast<const Float16*>(header)) {}
    INLINE Vec scales(int half) const { return load(header + half * LANES); }
    INLINE Halves widen(const char* quad, int pair) const {
        const Pairs bytes = load_as<Pairs>(quad + pair * sizeof(Vec));
        return {Ints(Pairs(bytes << 8) >> 8), Ints(bytes >> 8)};
    }
};

// Where a 4-bit weight lies in its column's 32 bits of a quad.
constexpr int nibble_shift(int input, int half) { return input % 2 * 16 + input / 2 * 8 + half * 4; }

// Levels less a zero point. The header has the 16-bit scales of each half, then a byte for each lane with its two zero
// points. The second half's nibbles are used where they lie, so its integers are 16 times too large.
struct Int4 : Sized<AWQ_FLOAT16> {
    const char* header;
    bool bfloat16;
    Pairs zeros[2];

    static INLINE Pairs of_half(Pairs nibbles, int half) { return nibbles & int16_t(15 << half * 4); }

    INLINE Int4(const Matrix& m, const char* header) : header(header), bfloat16(m.format == AWQ_BFLOAT16) {
        const Shorts bytes = Shorts(widen_bytes(header + sizeof(Vec)));
        const Bits both = Bits(widen_shorts(&bytes));
        const Pairs twice = Pairs(both | both << 16);
        zeros[0] = of_half(twice, 0), zeros[1] = of_half(twice, 1);
    }
    INLINE Vec scales(int half) const {
        const Vec stored = bfloat16 ? load(reinterpret_cast<const Bfloat16*>(header) + half * LANES)
                                    : load(reinterpret_cast<const Float16*>(header) + half * LANES);
        return half ? stored * (1.f / 16) : stored;
    }
    INLINE Halves widen(const char* quad, int pair) const {
        const Pairs levels = load_as<Pairs>(quad) >> pair * 8;
        return {Ints(of_half(levels, 0) - zeros[0]), Ints(of_half(levels, 1) - zeros[1])};
    }
};

// E2M1 numbers, as integers 512 times as large. The header has a byte for each column: MXFP4's exponents with the halves
// interleaved, or NVFP4's positive E4M3 numbers. What is left to scale by is in `Matrix::output_scales`.
template <int FORMAT> struct Fp4 : Sized<FORMAT> {
    static constexpr Table DOUBLED = {0x0c08060403020100, 0xf4f8fafcfdfeff00};
    static constexpr float EXCESS = FORMAT == MXFP4 ? 512 : 2;  // of an integer times its scale, over what was stored
    const char* header;

    INLINE Fp4(const Matrix&, const char* header) : header(header) {}
    INLINE Vec scales(int half) const {
        if constexpr (FORMAT == MXFP4) {
            return Vec(Bits(widen_shorts(header)) << (23 - half * 8) & 0x7f800000);
        } else {
            const Shorts halves = Shorts(widen_bytes(header + half * LANES)) << 7;  // as float16, 256 times too small
            return widen_halves(&halves);
        }
    }
    INLINE Halves widen(const char* quad, int pair) const {
        auto of_half = [&](int half) INLINED {
            const Pairs doubled = Pairs(look_up(DOUBLED, nibbles_of(load_as<Ints>(quad), half)));
            return Ints(pair ? doubled & int16_t(0xff00) : doubled << 8);
        };
        return {of_half(0), of_half(1)};
    }
};

// Any of the others, once it has been widened for many rows.
struct Widened : Int8Floats {
    static constexpr Index QUAD_BYTES = Int16::QUAD_BYTES;

    INLINE Widened(const Matrix& m, const char* header) : Int8Floats(m, header) {}
    INLINE Halves widen(const char* quad, int pair) const { return wide_pair(quad, pair); }
};

template <class Layout> struct Tag { using Type = Layout; };

template <class Body> INLINE void with_stored_integers(const Matrix& m, Body body) {
    if (m.format == INT8) body(Tag<Int8>{});
    else if (m.format == MXFP4) body(Tag<Fp4<MXFP4>>{});
    else if (m.format == NVFP4) body(Tag<Fp4<NVFP4>>{});
    else body(Tag<Int4>{});
}

template <class Body> INLINE void with_layout(const Matrix& m, Body body) {
    if (m.format == FLOAT16) body(Tag<Int16>{});
    else if (m.format == BFLOAT16) body(Tag<Int12>{});
    else if (m.format == FLOAT8_E4M3) body(Tag<Int8Floats>{});
    else with_stored_integers(m, body);
}
