// One head of one token's KV as 16-bit integers. The key and the value each have a scale, which is a power of two.
//
// The scales take no room of their own: their float32 exponents are the lowest bits of the key's first 16 features. The
// even features hold the key's, and the odd ones the value's. If either vector is not finite, the key's scale is NaN.
//
// No sum can overflow. A score is bounded as a block of integers.h is, with the key's norm as an input's and the
// query's as a weight's. Those 16 features may be rounded by up to 1, so rounding adds at most 11.9 to the norm of 512
// features. An output sums at most one span of values, within VALUE_PEAK, times shares that sum to SHARES before rounding.

constexpr float KEY_NORM = INPUT_NORM, QUERY_NORM = WEIGHT_NORM, VALUE_PEAK = 16384, SHARES = 130000;
constexpr double HEAD_SLACK = 13;  // for that rounding, and 1 for the float32 in which a norm is measured
static_assert(16 + (MAX_HEAD_SIZE - 16) / 4. <= (HEAD_SLACK - 1) * (HEAD_SLACK - 1));
static_assert((KEY_NORM + HEAD_SLACK) * (QUERY_NORM + HEAD_SLACK) <= INT32_MAX);

constexpr int NAN_EXPONENT = 255;

INLINE float power_of_two_below(float x) {
    const int32_t bits = load_as<int32_t>(&x) & INFINITE_BITS;
    return load_as<float>(&bits);
}

INLINE int exponent_of(float scale) { return load_as<int32_t>(&scale) >> 23 & 0xff; }

// Moves `integer`, which was rounded from `exact`, to the nearest one that ends in the lowest bit of `bits`.
INLINE void end_in_bit(int16_t& integer, float exact, int bits) { integer += ((integer ^ bits) & 1) * (2 * (exact > integer) - 1); }

INLINE void round_kv(const float* key, const float* value, Index size, int16_t* key_to, int16_t* value_to) {
    const float value_factor = power_of_two_below(fitting_factor(value, size, VALUE_PEAK));
    const float key_factor = value_factor ? power_of_two_below(fitting_factor(key, size, INT16_MAX - 1, KEY_NORM)) : 0;
    const int exponents[2] = {exponent_of(round_scaled(key, size, key_factor, key_to)),
                              exponent_of(round_scaled(value, size, value_factor, value_to))};
    UNROLLED for (int d = 0; d < 16; ++d) end_in_bit(key_to[d], key[d] * key_factor, exponents[d % 2] >> d / 2);
}

// The scales of a strip of tokens. A value's is finite whatever its slot holds, so that a share of 0 hides it.
INLINE void read_scales(const int16_t* keys, float* key_scales, float* value_scales) {
    Bits exponents{};
    UNROLLED for (int bit = 0; bit < 8; ++bit) exponents |= (load_as<Bits>(keys + bit * 2 * LANES) & 0x10001) << bit;
    const Bits of_key = exponents & 0xff, of_value = exponents >> 16;
    store(key_scales, Vec(of_key << 23 | Bits(of_key == NAN_EXPONENT)));
    store(value_scales, Vec(of_value << 23 & Bits(of_value != NAN_EXPONENT)));
}
