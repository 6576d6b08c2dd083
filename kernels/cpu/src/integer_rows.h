// The rows of latent and sparse attention as 16-bit integers, with the interface of FloatRun.
//
// Each BLOCK features of a row, and of a query, have a scale of their own, since a rotated key may be far larger than
// the latent before it. A row's scale is a power of two, whose exponent is the lowest bits of the block's first 8
// features. The bounds of integer_kv.h keep every sum from overflowing.

static_assert((double(SHARES) + RUN_ROWS / 2 + 1) * (VALUE_PEAK + 1) <= INT32_MAX && BLOCK % STRIP == 0 && RUN_ROWS % 2 == 0);

INLINE float scale_of_block(const int16_t* block) {
    constexpr uint64_t LOWEST = 0x0001000100010001, GATHER = 0x0001000200040008;  // the product moves them to its top 16 bits
    const uint64_t spread = (load_as<uint64_t>(block) & LOWEST) | (load_as<uint64_t>(block + 4) & LOWEST) << 4;
    const uint32_t exponent = spread * GATHER >> 48, bits = exponent << 23 | (exponent == NAN_EXPONENT);
    return load_as<float>(&bits);
}

template <bool VNNI> struct IntegerRun {
    using Element = int16_t;
    const int16_t* const* rows = nullptr;
    float* scales;  // [block][RUN_ROWS]
    Index width, count = 0;

    IntegerRun(float* scratch, Index width) : scales(scratch), width(width) {}
    static Index floats(Index width) { return ceil_div(width, BLOCK) * RUN_ROWS; }

    static void store_row(const float* row, Index width, int16_t* to) {
        for (Index first = 0; first < width; first += BLOCK, row += BLOCK, to += BLOCK) {
            const Index size = std::min(BLOCK, width - first);
            const float factor = power_of_two_below(fitting_factor(row, size, VALUE_PEAK, KEY_NORM));
            const int exponent = exponent_of(round_scaled(row, size, factor, to));
            UNROLLED for (int d = 0; d < 8; ++d) end_in_bit(to[d], row[d] * factor, exponent >> d);
        }
    }

    // A panel holds a pair of features in each lane, and after all of those each block's scales.
    template <class Query> static void set_query(float* panel, Index lane, Index width, Query query) {
        for (Index first = 0; first < width; first += BLOCK) {
            const Index size = std::min(BLOCK, width - first);
            float block[BLOCK];
            int16_t integers[BLOCK];
            for (Index d = 0; d < size; ++d) block[d] = query(first + d);
            const float factor = fitting_factor(block, size, INT16_MAX, QUERY_NORM);
            panel[(width / 2 + first / BLOCK) * PANEL_HEADS + lane] = round_scaled(block, size, factor, integers);
            for (Index d = 0; d < size; d += 2) std::memcpy(panel + (first + d) / 2 * PANEL_HEADS + lane, integers + d, sizeof(float));
        }
    }

    void read(const StoredRun<int16_t>& stored) {
        rows = stored.rows, count = stored.count;
        for (Index block = 0; block * BLOCK < width; ++block)
            for (Index i = 0; i < RUN_ROWS; ++i) scales[block * RUN_ROWS + i] = scale_of_block(rows[i] + block * BLOCK);
    }

    NOINLINE void score(Index first, const float* panel, Index, float* scores, Index score_pitch, Prefetcher& ahead) const {
        const int16_t* tile[TILE_ROWS];
        std::copy_n(rows + first, TILE_ROWS, tile);
        for (Index block = 0; block * BLOCK < width; ++block) {
            PairSums sums[TILE_ROWS][2] = {};
            const float* pairs = panel + block * BLOCK / 2 * PANEL_HEADS;
            for (Index line = block * BLOCK, end = std::min(line + BLOCK, width); line < end; line += 16) {
                ahead.fetch<8 * 16 * sizeof(int16_t)>();
                UNROLLED for (Index d = 0; d < 16; d += 2, pairs += PANEL_HEADS) {
                    const Ints queries[2] = {load_as<Ints>(pairs), load_as<Ints>(pairs + LANES)};
                    UNROLLED for (int row = 0; row < TILE_ROWS; ++row)
                        add_pairs<VNNI>(tile[row] + line + d, queries[0], queries[1], sums[row][0], sums[row][1]);
                }
            }
            UNROLLED for (int row = 0; row < TILE_ROWS; ++row)
                UNROLLED for (int v = 0; v < 2; ++v) {
                    float* score = scores + (first + row) * score_pitch + v * LANES;
                    const Vec scale = load(panel + (width / 2 + block) * PANEL_HEADS + v * LANES) * scales[block * RUN_ROWS + first + row];
                    store(score, fma(__builtin_convertvector(Ints(sums[row][v]), Vec), scale, block ? load(score) : Vec{}));
                }
        }
    }

    // One block of the run's latents and their weights, with two neighbouring rows in each lane.
    struct Pairs {
        alignas(64) int16_t latents[RUN_ROWS / 2][2 * BLOCK], shares[RUN_ROWS / 2][2 * TASK_HEADS];
        float units[TASK_HEADS];  // what a share of 1 stands for
    };

    void add(Index rank, const float* weights, const float* shrinks, Index heads, float* sums) const {
        Pairs pairs;
        for (Index first = 0; first < rank; first += BLOCK) {
            const Index size = std::min(BLOCK, rank - first);
            round_shares(weights, scales + first / BLOCK * RUN_ROWS, heads, pairs);
            for (Index row = 0; row < count; row += 2) {
                const int16_t *low = rows[row] + first, *high = rows[row + 1] + first;
                int16_t* __restrict to = pairs.latents[row / 2];
                for (Index d = 0; d < size; ++d) to[2 * d] = low[d], to[2 * d + 1] = high[d];
                std::fill(to + 2 * size, to + 2 * BLOCK, 0);
            }
            for (Index feature = 0; feature < size; feature += STRIP)
                each_head_tile(heads, [&](Index head, auto height) {
                    sum_tile<decltype(height)::value>(pairs, feature, head, shrinks, sums + (first + feature) * heads);
                });
        }
    }

    void round_shares(const float* weights, const float* row_scales, Index heads, Pairs& pairs) const {
        for (Index head = 0; head < heads; head += LANES) {
            auto scaled = [&](Index row) INLINED { return load(weights + row * TASK_HEADS + head) * row_scales[row]; };
            Vec largest = Vec(Ints{} + LEAST_PEAK_BITS), sum{};
            for (Index row = 0; row < count; ++row) largest = larger(scaled(row), largest), sum += scaled(row);
            const Vec factor = float(INT16_MAX) / larger(sum * (INT16_MAX / SHARES), largest);
            store(pairs.units + head, 1.f / factor);
            for (Index row = 0; row < count; row += 2) {
                const Ints second = row + 1 < count ? rounded(scaled(row + 1) * factor) : Ints{};
                const Bits both = Bits(rounded(scaled(row) * factor)) | Bits(second) << 16;
                std::memcpy(pairs.shares[row / 2] + 2 * head, &both, sizeof both);
            }
        }
    }

    template <int HEADS> NOINLINE void sum_tile(const Pairs& pairs, Index feature, Index first, const float* shrinks, float* sums) const {
        PairSums held[HEADS][2] = {};
        const int16_t *latent = pairs.latents[0] + 2 * feature, *share = pairs.shares[0] + 2 * first;
        _Pragma("GCC unroll 2") for (Index left = (count + 1) / 2; left; --left, latent += 2 * BLOCK, share += 2 * TASK_HEADS) {
            const Ints latents[2] = {load_as<Ints>(latent), load_as<Ints>(latent + 2 * LANES)};
            UNROLLED for (int head = 0; head < HEADS; ++head)
                add_pairs<VNNI>(share + 2 * head, latents[0], latents[1], held[head][0], held[head][1]);
        }
        UNROLLED for (int head = 0; head < HEADS; ++head)
            UNROLLED for (int v = 0; v < 2; ++v) {
                float* sum = sums + (first + head) * STRIP + v * LANES;
                const Vec added = __builtin_convertvector(Ints(held[head][v]), Vec);
                store(sum, fma(added, splat(pairs.units[first + head]), load(sum) * shrinks[first + head]));
            }
    }
};
