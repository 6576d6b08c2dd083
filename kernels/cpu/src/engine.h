// One kernel set: an instruction set, its threads and its scratch.
#pragma once

#include <memory>

#include "ops.h"

namespace baton {

std::vector<const Ops*> supported_isas();  // the fastest first

// These throw std::invalid_argument, so that no index reaches a kernel unless it is in range.
void require(bool condition, const char* message);
void check_indices(const int64_t* indices, Index count, Index end, const char* message);
void check_writes(const Batch&, Index positions, const Pool&);
void check_reads(const Batch&, const Pool&);
void check_snapshots(const Batch&, const Snapshot&);
void check_recurrence(const Batch&, const Recurrence&);

class Engine {
public:
    Engine(const Ops& ops, int threads, std::unique_ptr<Turns> turns)
        : ops(ops), turns_(std::move(turns)), team(threads, turns_.get()) {}

    const Ops& ops;
    Scratch activations;  // for the step in progress
    Scratch expert_rows;  // for the mixture of experts in progress
    Scratch latent_rows;  // for the latent attention or the indexer in progress

private:
    std::unique_ptr<Turns> turns_;

public:
    Team team;
};

}  // namespace baton
