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

struct Mixture {
    Matrix router;
    std::vector<Matrix> gate_up, down;  // one of each for each expert that it has
    Index first;  // the router's number for the first of those
    const float *correction, *scales;  // one for each of the router's outputs, or null
    Routing routing;
    FIELDS(router, gate_up, down, first, correction, scales, routing)

    void run(Engine&, const float* router_input, const float* x, Index rows, float* out) const;
};

}  // namespace baton
