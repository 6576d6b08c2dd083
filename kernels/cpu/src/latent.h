// Latent and sparse attention, as the binding and a program run them. ../../latent.py says what each operation means.
#pragma once

#include "engine.h"

namespace baton {

// Each `check` throws unless every index of the batch is in range for the operation.
struct RowWriter {
    RowNorm norm;
    Rotation rotation;
    Pool pool;
    FIELDS(norm, rotation, pool)

    void check(const Batch&) const;
    void run(Engine&, const Batch&, const float* x) const;
};

struct Indexer {
    Index heads;
    Rotation rotation;
    Pool pool;
    FIELDS(heads, rotation, pool)

    void check(const Batch&) const;
    void run(Engine&, const Batch&, const float* head_weights, const float* queries) const;
};

struct LatentHeads {
    std::vector<Matrix> into_latent, out_of_latent;  // one for each head
    Rotation rotation;
    float scale;
    Index top_k;
    Pool pool;
    FIELDS(into_latent, out_of_latent, rotation, scale, top_k, pool)

    void check(const Batch&) const;
    void run(Engine&, const Batch&, const float* queries, Rows wanted, float* out) const;  // the other rows are garbage
};

}  // namespace baton
