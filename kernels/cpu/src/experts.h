// A mixture of experts, made of two matmuls over all the active experts. It needs no instruction set of its own.
#pragma once

#include "engine.h"

namespace baton {

constexpr Index MAX_EXPERTS = 1024;

// `Routing` in ../../routing.py.
struct Routing {
    enum Scores : int { SOFTMAX, SIGMOID };

    Index top_k;
    bool normalize;
    int scores;
    Index groups, top_groups;
    double scale;
    FIELDS(top_k, normalize, scores, groups, top_groups, scale)
};

// Pages that keep the numbers of each token's experts.
struct ChosenRows {
    void* start;  // null: they are not kept
    Index pages, page_stride, page, itemsize;
    FIELDS(start, pages, page_stride, page, itemsize)

    void check(const int32_t* slots, Index rows) const;
};

struct Mixture {
    Matrix router;
    std::vector<Matrix> gate_up, down;  // one of each for each expert that it has
    Index first;  // the router's number for the first of those
    const float *correction, *scales;  // one for each of the router's outputs, or null
    Routing routing;
    ChosenRows chosen;
    FIELDS(router, gate_up, down, first, correction, scales, routing, chosen)

    // Routes every row. Those that are not `wanted` give zeros.
    void run(Engine&, const float* router_input, const float* x, Index rows, const int32_t* slots, Rows wanted, float* out) const;
};

}  // namespace baton
