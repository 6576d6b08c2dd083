// What the kernels of latent and sparse attention are given. Their pools hold one plain row for each token, as keys.
#pragma once

#include "base.h"

namespace baton {

struct RowNorm {
    const float *weight, *bias;  // with a bias, it is a LayerNorm
    Index length;
    float eps;
    FIELDS(weight, bias, length, eps)
};

struct Rotation {
    const float* table;  // [positions, width]: a position's cosines, then its sines
    Index positions, width, start;
    bool interleaved;
    FIELDS(table, positions, width, start, interleaved)
};

// The stored rows that one token meets: those at `count` chosen positions, or if that is null the first `count`.
struct Context {
    const int32_t *table, *chosen;
    Index count, position;

    // A choice may come from another process, so it is held to the positions that exist.
    Index at(Index i) const { return chosen ? std::clamp<Index>(chosen[i], 0, position) : i; }
};

struct LatentQueries {
    float* latents;  // [heads, tokens, rank]; each is replaced by its weighted sum of the stored latents
    const float* rotated;  // [heads, tokens, the rest of a stored row]
    Index heads, rank;
    float scale;
};

// Some of a step's tokens, and where their scores go.
struct IndexQueries {
    const float *queries, *weights;  // [tokens, heads, a stored row] and [tokens, heads]
    Index heads;
    float* scores;  // [tokens, pitch]
    Index pitch;
};

}  // namespace baton
