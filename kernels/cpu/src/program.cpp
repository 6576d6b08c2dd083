#include "program.h"

namespace baton {

namespace {

// Calls body(first, end) on runs of elements that are long enough to be worth a thread.
template <class Body> void each_run(Team& team, Index count, Body body) {
    constexpr Index RUN = 16384;
    team.run(ceil_div(count, RUN), [&](Index task) { body(task * RUN, std::min(count, (task + 1) * RUN)); });
}

void check_tables(const std::vector<Instruction>& instructions, const std::vector<Batch>& batches) {
    auto batch = [&](Index table) -> const Batch& {
        require(0 <= table && table < Index(batches.size()), "A table has no batch.");
        return batches[table];
    };
    const KvPlace* checked = nullptr;  // to read a whole context's table again for each layer would show in a step's time
    for (const Instruction& each : instructions) {
        if (const auto* write = std::get_if<RopeWrite>(&each.operation))
            check_writes(batch(write->kv.table), write->rope.reach(), write->kv.pool);
        if (const auto* conv = std::get_if<ShortConv>(&each.operation)) check_snapshots(batch(conv->table), conv->convolution.ring);
        if (const auto* recur = std::get_if<Recur>(&each.operation)) check_recurrence(batch(recur->table), recur->recurrence);
        if (const auto* write = std::get_if<WriteRows>(&each.operation)) write->writer.check(batch(write->table));
        if (const auto* choose = std::get_if<ChooseTokens>(&each.operation)) choose->indexer.check(batch(choose->table));
        if (const auto* latent = std::get_if<LatentAttention>(&each.operation)) latent->heads.check(batch(latent->table));
        if (const auto* experts = std::get_if<Experts>(&each.operation))
            experts->mixture.chosen.check(batch(experts->table).slots, batch(experts->table).tokens);
        if (const auto* attention = std::get_if<Attention>(&each.operation)) {
            const KvPlace& kv = attention->kv;
            if (!checked || checked->table != kv.table || checked->pool.keys != kv.pool.keys) check_reads(batch(kv.table), kv.pool);
            checked = &kv;
        }
    }
}

}  // namespace

void RmsNorm::run(Operands& operands, float* x, float* out) const {
    operands.ops.rms_norm(operands.team, x, nullptr, operands.rows, width, weight, eps, out);
}

void Matmul::run(Operands& operands, float* x, float* out) const {
    operands.ops.matmul(operands.team, {{x, operands.rows, &matrix, out}}, accumulate);
}

void RopeWrite::run(Operands& operands, float* qkv, float* queries) const {
    operands.ops.rope_write(operands.team, qkv, heads, rope, kv.pool, kv.layer, operands.batches[kv.table], queries);
}

void Attention::run(Operands& operands, float* queries, float* out) const {
    const Rows wanted = last ? operands.keep : Rows{};
    operands.ops.attention(operands.team, queries, shape, kv.pool, kv.layer, operands.batches[kv.table], wanted, out);
}

void ShortConv::run(Operands& operands, float* x, float* out) const {
    operands.ops.short_conv(operands.team, x, convolution, operands.batches[table], out);
}

void Recur::run(Operands& operands, float* x, float* out) const {
    operands.ops.recur(operands.team, x, operands.buffers[controls], recurrence, operands.batches[table], out);
}

void GatedNorm::run(Operands& operands, float* gates, float* x) const {
    operands.ops.gated_norm(operands.team, x, gates, operands.rows, shape);
}

void WriteRows::run(Operands& operands, float* x, float*) const { writer.run(operands.engine, operands.batches[table], x); }

void ChooseTokens::run(Operands& operands, float* queries, float* head_weights) const {
    indexer.run(operands.engine, operands.batches[table], head_weights, queries);
}

void LatentAttention::run(Operands& operands, float* queries, float* out) const {
    heads.run(operands.engine, operands.batches[table], queries, last ? operands.keep : Rows{}, out);
}

void KeepRows::run(Operands& operands, float* x, float* out) const {
    for (Index i = 0; i < operands.keep.count; ++i)
        std::memmove(out + i * width, x + operands.keep.rows[i] * width, width * sizeof(float));
    if (operands.keep.count >= 0) operands.rows = operands.keep.count;
}

void Add::run(Operands& operands, float* delta, float* total) const {
    each_run(operands.team, operands.rows * width, [&](Index first, Index end) {
        for (Index i = first; i < end; ++i) total[i] += delta[i];
    });
}

void Scale::run(Operands& operands, float* x, float* out) const {
    each_run(operands.team, operands.rows * width, [&, by = factor](Index first, Index end) {
        for (Index i = first; i < end; ++i) out[i] = x[i] * by;
    });
}

void Experts::run(Operands& operands, float* x, float* out) const {
    const int32_t* slots = operands.batches[table].slots;
    mixture.run(operands.engine, operands.buffers[router_input], x, operands.rows, slots, last ? operands.keep : Rows{}, out);
}

void JointSquares::run(Operands& operands, float* qkv, float* squares) const {
    operands.ops.joint_squares(operands.team, qkv, operands.rows, norm, ranks, squares);
}

void NormJointly::run(Operands& operands, float* squares, float* qkv) const {
    operands.ops.joint_norm(operands.team, qkv, operands.rows, norm, squares, eps);
}

void SigmoidGate::run(Operands& operands, float* gates, float* x) const {
    operands.ops.sigmoid_gate(operands.team, x, gates, operands.rows, width, gate_width);
}

void Program::run(Engine& engine, float* hidden, const std::vector<Batch>& batches, Rows keep) const {
    require(!batches.empty(), "A step needs a batch.");
    const Batch& batch = batches[0];
    check_tables(instructions, batches);
    check_indices(keep.rows, keep.count, batch.tokens, "A kept row is outside the batch.");
    for (Index i = 1; i < keep.count; ++i) require(keep.rows[i - 1] < keep.rows[i], "Kept rows must rise.");

    Team::Call call(engine.team, Team::Call::STEP);
    std::vector<Index> starts(widths.size() + 1);
    for (size_t i = 1; i < widths.size(); ++i)
        starts[i + 1] = starts[i] + ceil_div(batch.tokens * widths[i], Scratch::LINE) * Scratch::LINE;
    float* scratch = engine.activations.take(starts.back());
    std::vector<float*> buffers{hidden};
    for (size_t i = 1; i < widths.size(); ++i) buffers.push_back(scratch + starts[i]);

    Operands operands{engine, engine.ops, engine.team, batches, buffers, keep, batch.tokens};
    for (const Instruction& each : instructions)
        std::visit([&](const auto& operation) { operation.run(operands, buffers[each.source], buffers[each.target]); }, each.operation);
}

}  // namespace baton
