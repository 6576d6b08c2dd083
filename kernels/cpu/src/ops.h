// What the binding hands to the kernels, and the table of kernels that each instruction set fills in.
#pragma once

#include "matrix.h"
#include "rows.h"
#include "team.h"

namespace baton {

constexpr Index MAX_HEAD_SIZE = 512;
constexpr Index ANY_POSITION = Index(1) << 31;

struct Pool {
    char *keys, *values;
    Index layers, blocks, layer_stride, block_stride, page, heads, head_size;
    int format;
    FIELDS(keys, values, layers, blocks, layer_stride, block_stride, page, heads, head_size, format)

    // Where one head's page starts, in elements.
    Index page_start(Index layer, Index block, Index head) const {
        return layer * layer_stride + block * block_stride + head * page * head_size;
    }
};

struct Batch {
    const int32_t *positions, *slots, *query_starts, *context_lengths, *block_tables, *table_rows;
    const int32_t* tentative;  // null in a model without snapshots
    Index tokens, sequences, tables, width;
    int32_t* chosen;  // [tokens, top_k]
    Index top_k;
    FIELDS(positions, slots, query_starts, context_lengths, block_tables, table_rows, tentative, tokens, sequences,
           tables, width, chosen, top_k)

    const int32_t* table(Index sequence) const { return block_tables + table_rows[sequence] * width; }
};

// One layer's snapshots: for each sequence, `parts` times `rows` rows of `width` floats, in the pages that its table lists.
struct Snapshot {
    float* memory;
    Index pages, page_floats;
    const int32_t* places;  // for each row: its column in the table, and its offset in that page
    Index parts, rows, width;
    FIELDS(memory, pages, page_floats, places, parts, rows, width)

    float* row(const int32_t* table, Index part, Index i) const {
        const int32_t* place = places + 2 * (part * rows + i);
        return memory + table[place[0]] * page_floats + place[1];
    }
};

struct Convolution {
    const float* taps;  // [length + 1, channels]: the weights from the oldest token on, then the bias
    Index length;
    bool gated;
    Snapshot ring;
    FIELDS(taps, length, gated, ring)
};

// ../../recurrence.py says what these are. The widths are one group's.
constexpr float KEY_NORM_EPS = 1e-6f;
constexpr Index MAX_STRIP_TILES = 64;
struct Recurrence {
    const float* weights;  // [3, groups * heads]: slopes, biases and skips
    Index groups, heads, key_size, value_size, strip_width, tile_height;
    bool delta_rule;
    Snapshot states, pending;
    FIELDS(weights, groups, heads, key_size, value_size, strip_width, tile_height, delta_rule, states, pending)

    Index values() const { return heads * value_size; }
    Index inputs() const { return 2 * key_size + values(); }
    Index controls() const { return heads * (1 + delta_rule); }
    Index prepared() const { return 2 * (key_size + heads); }
    Index strips() const { return values() / strip_width; }
    Index strip_tiles() const { return key_size / tile_height; }
};

struct GatedNormShape {
    const float* weight;
    Index width, size;
    float eps;
    bool gate_first;
    FIELDS(weight, width, size, eps, gate_first)
};

// What happens to each head of the queries, keys and values before attention.
struct Rope {
    const float* table;  // [positions, width]: a position's cosines, then its sines. Null: no rotation.
    Index positions, width;
    Index distance;  // each of the first width / 2 features rotates with the one this much further on
    const float *q_norm, *k_norm, *v_norm;
    const float* query_scales;  // [positions], or null
    float eps;
    bool keys_as_values;  // the input has no values of its own
    FIELDS(table, positions, width, distance, q_norm, k_norm, v_norm, query_scales, eps, keys_as_values)

    Index reach() const { return width ? positions : ANY_POSITION; }
};

// Rows of `width` floats, which start with the queries and then the keys.
struct JointNorm {
    const float *q_norm, *k_norm;
    Index queries, keys, width;
    FIELDS(q_norm, k_norm, queries, keys, width)
};

struct AttentionShape {
    Index heads, window;
    float divisor;  // of the scores
    const float* sinks;  // for each head, or null
    FIELDS(heads, window, divisor, sinks)
};

// `rows` rows of x, times a matrix.
struct Product {
    const float* x;
    Index rows;
    const Matrix* matrix;
    float* out;
};

// Rising row numbers, or every row if `count` is negative.
struct Rows {
    const int64_t* rows = nullptr;
    Index count = -1;
    FIELDS(rows, count)
};

// KV outside the pool, as [layers, 2, slots, heads, head_size].
struct Piece {
    char* data;
    const int64_t* slots;
    Index count, first_layer, end_layer, first_head, end_head;
    FIELDS(data, slots, count, first_layer, end_layer, first_head, end_head)
};

struct Ops {
    const char* name;
    Index lanes;
    void (*pack)(Team&, const Source&, const Matrix&);
    void (*embed)(const Matrix&, const int64_t* tokens, Index count, float* out);
    // The matrices have one shape and arithmetic. The team divides all the products at once, however small each is.
    void (*matmul)(Team&, const std::vector<Product>&, bool accumulate);
    void (*sigmoid_gate)(Team&, float* x, const float* gates, Index rows, Index width, Index gate_width);
    void (*joint_squares)(Team&, const float* qkv, Index rows, const JointNorm&, Index ranks, float* squares);
    void (*joint_norm)(Team&, float* qkv, Index rows, const JointNorm&, const float* squares, float eps);
    void (*rms_norm)(Team&, float* hidden, const float* delta, Index rows, Index size, const float* weight, float eps,
                     float* out);
    void (*rope_write)(Team&, const float* qkv, Index heads, const Rope&, const Pool&, Index layer, const Batch&,
                       float* queries);
    void (*attention)(Team&, const float* queries, const AttentionShape&, const Pool&, Index layer, const Batch&,
                      Rows wanted, float* out);
    void (*short_conv)(Team&, const float* x, const Convolution&, const Batch&, float* out);
    void (*recur)(Team&, const float* x, const float* controls, const Recurrence&, const Batch&, float* out);
    void (*gated_norm)(Team&, float* x, const float* gates, Index rows, const GatedNormShape&);
    void (*store_row)(const float* row, const Pool&, Index slot);
    void (*score_tokens)(Team&, const IndexQueries&, const Pool&, const std::vector<Context>&);
    void (*attend_to_latents)(Team&, const LatentQueries&, const Pool&, const std::vector<Context>&);
    void (*copy_piece)(const Pool&, const Piece&, bool into_pool);
    float (*multiply_adds)(Index rounds);
};

namespace avx512 { extern const Ops ops, vnni_ops, winograd_ops; }
namespace avx2 { extern const Ops ops; }
namespace portable { extern const Ops ops; }

}  // namespace baton
