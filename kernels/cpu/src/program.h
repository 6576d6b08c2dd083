// A stage's layers as a list of operations, which ../program.py records once and a step replays.
#pragma once

#include <variant>

#include "experts.h"
#include "latent.h"

namespace baton {

// One replay. Every buffer holds `rows` rows: all the batch's, and after the last stateful operation only the kept ones.
struct Operands {
    Engine& engine;
    const Ops& ops;
    Team& team;
    const std::vector<Batch>& batches;  // one for each table of pages
    const std::vector<float*>& buffers;
    Rows keep;
    Index rows;
};

struct KvPlace {
    Pool pool;
    Index layer, table;
    FIELDS(pool, layer, table)
};

// Each operation reads one buffer and writes another, which may be the same. Its fields name any others that it reads.
struct RmsNorm {
    const float* weight;
    Index width;
    float eps;
    FIELDS(weight, width, eps)
    void run(Operands&, float* x, float* out) const;
};

struct Matmul {
    Matrix matrix;
    bool accumulate;
    FIELDS(matrix, accumulate)
    void run(Operands&, float* x, float* out) const;
};

struct RopeWrite {
    Rope rope;
    Index heads;
    KvPlace kv;
    FIELDS(rope, heads, kv)
    void run(Operands&, float* qkv, float* queries) const;
};

struct Attention {
    AttentionShape shape;
    KvPlace kv;
    bool last;
    FIELDS(shape, kv, last)
    void run(Operands&, float* queries, float* out) const;
};

// Moves the kept rows to the front of their buffer.
struct KeepRows {
    Index width;
    FIELDS(width)
    void run(Operands&, float* x, float* out) const;
};

struct Add {
    Index width;
    FIELDS(width)
    void run(Operands&, float* delta, float* total) const;
};

struct Scale {
    Index width;
    float factor;
    FIELDS(width, factor)
    void run(Operands&, float* x, float* out) const;
};

struct Experts {
    Mixture mixture;
    Index router_input, table;
    bool last;
    FIELDS(mixture, router_input, table, last)
    void run(Operands&, float* x, float* out) const;
};

struct SigmoidGate {
    Index width, gate_width;
    FIELDS(width, gate_width)
    void run(Operands&, float* gates, float* x) const;
};

struct JointSquares {
    JointNorm norm;
    Index ranks;
    FIELDS(norm, ranks)
    void run(Operands&, float* qkv, float* squares) const;
};

struct NormJointly {
    JointNorm norm;
    float eps;
    FIELDS(norm, eps)
    void run(Operands&, float* squares, float* qkv) const;
};

struct ShortConv {
    Convolution convolution;
    Index table;
    FIELDS(convolution, table)
    void run(Operands&, float* x, float* out) const;
};

struct WriteRows {
    RowWriter writer;
    Index table;
    FIELDS(writer, table)
    void run(Operands&, float* x, float* out) const;
};

struct ChooseTokens {
    Indexer indexer;
    Index table;
    FIELDS(indexer, table)
    void run(Operands&, float* queries, float* head_weights) const;
};

struct LatentAttention {
    LatentHeads heads;
    Index table;
    bool last;
    FIELDS(heads, table, last)
    void run(Operands&, float* queries, float* out) const;
};

struct Recur {
    Recurrence recurrence;
    Index table, controls;
    FIELDS(recurrence, table, controls)
    void run(Operands&, float* x, float* out) const;
};

struct GatedNorm {
    GatedNormShape shape;
    FIELDS(shape)
    void run(Operands&, float* gates, float* x) const;
};

using Operation = std::variant<RmsNorm, Matmul, RopeWrite, Attention, KeepRows, Add, Scale, Experts, ShortConv, SigmoidGate,
                               JointSquares, NormJointly, WriteRows, ChooseTokens, LatentAttention, Recur, GatedNorm>;

struct Instruction {
    Index source, target;  // buffers
    Operation operation;
    FIELDS(source, target, operation)
};

struct Program {
    std::vector<Instruction> instructions;
    std::vector<Index> widths;  // of the buffers, in floats; buffer 0 is the caller's residual stream
    FIELDS(instructions, widths)

    // Checks every index before it writes, and leaves the kept rows at the front of `hidden`.
    void run(Engine&, float* hidden, const std::vector<Batch>&, Rows keep) const;
};

}  // namespace baton
