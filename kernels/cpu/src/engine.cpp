#include "engine.h"

#include <stdexcept>

namespace baton {

std::vector<const Ops*> supported_isas() {
    std::vector<const Ops*> isas;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
        if (__builtin_cpu_supports("avx512vnni")) {
            // Winograd's sums gain only where adders would stand idle. Intel's share their ports with the multipliers.
            if (__builtin_cpu_is("amd")) isas.insert(isas.end(), {&avx512::winograd_ops, &avx512::vnni_ops});
            else isas.insert(isas.end(), {&avx512::vnni_ops, &avx512::winograd_ops});
        }
        isas.push_back(&avx512::ops);
    }
    // Every processor with these two has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas.push_back(&avx2::ops);
#endif
    isas.push_back(&portable::ops);
    return isas;
}

void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

void check_indices(const int64_t* indices, Index count, Index end, const char* message) {
    for (Index i = 0; i < count; ++i) require(0 <= indices[i] && indices[i] < end, message);
}

void check_writes(const Batch& batch, Index positions, const Pool& pool) {
    for (Index row = 0; row < batch.tokens; ++row) {
        require(0 <= batch.positions[row] && batch.positions[row] < positions, "A position is outside the RoPE table.");
        require(-1 <= batch.slots[row] && batch.slots[row] < pool.blocks * pool.page, "A slot is outside the pool.");
    }
}

static void check_sequences(const Batch& batch) {
    require(batch.query_starts[0] == 0 && batch.query_starts[batch.sequences] <= batch.tokens,
            "Query starts must run from 0 to at most the number of tokens.");
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
        const Index queries = Index(batch.query_starts[sequence + 1]) - batch.query_starts[sequence];
        const Index context = batch.context_lengths[sequence];
        require(queries >= 0, "Query starts must not fall.");
        require(context == 0 || context >= queries, "A context is shorter than its queries.");
        require(0 <= batch.table_rows[sequence] && batch.table_rows[sequence] < batch.tables,
                "A row is outside the block tables.");
    }
}

static void check_pages(const int32_t* table, Index count, Index pages) {
    for (Index i = 0; i < count; ++i) require(0 <= table[i] && table[i] < pages, "A block is outside the pool.");
}

void check_reads(const Batch& batch, const Pool& pool) {
    check_sequences(batch);
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
        const Index context = batch.context_lengths[sequence];
        require(context <= batch.width * pool.page, "A context is longer than its block table.");
        check_pages(batch.table(sequence), ceil_div(context, pool.page), pool.blocks);
    }
}

void check_snapshots(const Batch& batch, const Snapshot& snapshot) {
    check_sequences(batch);
    for (Index i = 0; i < snapshot.parts * snapshot.rows; ++i) {
        const Index column = snapshot.places[2 * i], offset = snapshot.places[2 * i + 1];
        require(0 <= column && column < batch.width && 0 <= offset && offset + snapshot.width <= snapshot.page_floats,
                "A snapshot's row is outside its pages.");
        if (i && column == snapshot.places[2 * i - 2]) continue;
        for (Index sequence = 0; sequence < batch.sequences; ++sequence) check_pages(batch.table(sequence) + column, 1, snapshot.pages);
    }
}

void check_recurrence(const Batch& batch, const Recurrence& recurrence) {
    check_snapshots(batch, recurrence.states);
    check_snapshots(batch, recurrence.pending);
    require(recurrence.strip_tiles() <= MAX_STRIP_TILES, "A recurrence's keys are too long.");
    require(batch.tentative, "A recurrence needs each sequence's count of tentative tokens.");
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
        const Index queries = batch.query_starts[sequence + 1] - batch.query_starts[sequence], count = batch.tentative[sequence];
        require(0 <= count && count <= std::min(queries, recurrence.pending.rows),
                "A sequence has more tentative tokens than it has tokens, or than its snapshot holds.");
    }
}

}  // namespace baton
