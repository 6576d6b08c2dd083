// How weights are stored: their formats, and the size and place of everything in a packed matrix.
#pragma once

#include "base.h"

namespace baton {

// A weight in E4M3 has scales, and KV has none. E5M2 is for KV only. AWQ goes by the type of its scales.
// Integer arithmetic packs float16 weights as INT16, and bfloat16 weights as INT12. KV may be INT16 too.
enum Format : int { FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, AWQ_FLOAT16, AWQ_BFLOAT16, INT16, INT12 };
constexpr Index BLOCK = 128;  // the inputs whose integers share a scale
// What INT12's nibbles stand for, as signed bytes: 0 to 6, and 8 to 14.
constexpr int64_t POWERS = 0x0040201008040201, NEGATIVE_POWERS = 0x00c0e0f0f8fcfeff;
enum Gate : int { NO_GATE, SILU, GELU_TANH, CLAMPED_SILU, RELU_SQUARED };  // `Gate` in ../../gate.py
struct Float16 { uint16_t bits; };
struct Bfloat16 { uint16_t bits; };
template <int MANTISSA_BITS> struct Float8 { uint8_t bits; };

// Calls `body` with a value of the type that a dense format stores.
template <class Body> void with_element(int format, Body body) {
    if (format == FLOAT32) body(float{});
    else if (format == FLOAT16) body(Float16{});
    else body(Bfloat16{});
}

template <class Body> void with_kv_element(int format, Body body) {
    if (format == FLOAT8_E4M3) body(Float8<3>{});
    else if (format == FLOAT8_E5M2) body(Float8<2>{});
    else if (format == INT16) body(int16_t{});
    else with_element(format, body);
}

// A packed weight is a row of panels. A panel holds two vectors of outputs for every input, in order of input.
// In a paired weight these are a vector of the gate and the matching vector of up.
struct Matrix {
    char* data;
    const float* bias;  // in panel order, or null
    Index inputs, outputs;
    Index group;  // the inputs that share a scale in AWQ or FP8; otherwise 0
    int format, gate;
    FIELDS(data, bias, inputs, outputs, group, format, gate)

    bool awq() const { return format == AWQ_FLOAT16 || format == AWQ_BFLOAT16; }
    bool integer() const { return format == INT16 || format == INT12; }
    bool fp8() const { return format == FLOAT8_E4M3; }
    Index quads() const { return ceil_div(inputs, 4); }  // inputs are taken in fours, padded with zeros
    Index blocks() const { return ceil_div(inputs, BLOCK); }
    Index quad_vectors() const { return format == INT12 ? 3 : 4; }  // of integers
    bool paired() const { return gate != NO_GATE && gate != RELU_SQUARED; }
    Index results() const { return paired() ? outputs / 2 : outputs; }
    Index panels(Index lanes) const { return ceil_div(results(), paired() ? lanes : 2 * lanes); }
    Index panel_bytes(Index lanes) const {
        if (integer()) return (blocks() + quads() * quad_vectors()) * lanes * 4;
        if (awq()) return (quads() + inputs / group + ceil_div(inputs / group, 4)) * lanes * 4;
        if (fp8()) return (quads() + ceil_div(inputs, group)) * 2 * lanes * 4;
        return quads() * 8 * lanes * (format == FLOAT32 ? 4 : 2);
    }
    // The output that a lane of a panel's first or second vector computes; -1 for padding.
    Index column(Index lanes, Index panel, Index half, Index lane) const {
        Index result = paired() ? panel * lanes + lane : (panel * 2 + half) * lanes + lane;
        return result >= results() ? -1 : paired() ? half * results() + result : result;
    }
};

// A weight as a checkpoint stores it. `scales` are [groups, outputs], and `zeros` are AWQ's.
struct Source {
    const void* weight;
    const uint32_t* zeros;
    const float* scales;
    const float* bias;
    FIELDS(weight, zeros, scales, bias)
};

}  // namespace baton
