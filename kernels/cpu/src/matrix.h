// How weights are stored: their formats, and the size and place of everything in a packed matrix.
#pragma once

#include "base.h"

namespace baton {

// A weight in E4M3 has scales, and KV has none. E5M2 and INT16 are for KV only. AWQ goes by the type of its scales.
enum Format : int {
    FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, AWQ_FLOAT16, AWQ_BFLOAT16, INT16, MXFP4 = 9, NVFP4, INT8
};
constexpr Index BLOCK = 128;  // the inputs whose integers share a scale

// What each of the 16 nibbles stands for, as bytes.
struct Table { uint64_t low, high; };
// A nibble names a power of two by a shift of 0 to 6, plus 8 if it is negative. SMALL_SHIFT stands for 1 too.
constexpr Table POWERS = {0x0140201008040201, 0xffc0e0f0f8fcfeff};
constexpr int SMALL_SHIFT = 7;

// The bits that each column has in the layouts of layouts.h: for a weight, and in the header of a run.
struct Widths { Index weight, header; };
constexpr Widths integer_widths(int format) {
    switch (format) {
        case FLOAT16: return {16, 16};
        case BFLOAT16: return {12, 16};
        case FLOAT8_E4M3: return {8, 32};
        case INT8: return {8, 16};
        case AWQ_FLOAT16: case AWQ_BFLOAT16: return {4, 20};
        default: return {4, 8};
    }
}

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
    Index group;  // the inputs that share a scale in a quantized format; otherwise 0
    int format, gate;
    bool integer;  // whether it is multiplied as 16-bit integers. Some formats' panels are the same either way.
    FIELDS(data, bias, inputs, outputs, group, format, gate, integer)

    bool awq() const { return format == AWQ_FLOAT16 || format == AWQ_BFLOAT16; }
    bool fp4() const { return format == MXFP4 || format == NVFP4; }
    bool fp8() const { return format == FLOAT8_E4M3; }
    bool always_integers() const { return awq() || fp4() || format == INT8; }  // in a layout of layouts.h
    Index quads() const { return ceil_div(inputs, 4); }  // inputs are taken in fours, padded with zeros
    Index blocks() const { return ceil_div(inputs, BLOCK); }
    // The inputs that share a header in layouts.h: the most that lie in one group and one block, wherever they start.
    Index run() const { return group && group < inputs ? std::min(group & -group, BLOCK) : BLOCK; }
    bool paired() const { return gate != NO_GATE && gate != RELU_SQUARED; }
    Index results() const { return paired() ? outputs / 2 : outputs; }
    Index panels(Index lanes) const { return ceil_div(results(), paired() ? lanes : 2 * lanes); }
    // An FP4 panel opens with a float32 for each output, which scales its sum.
    Index output_scale_bytes(Index lanes) const { return fp4() ? 2 * lanes * 4 : 0; }
    Index panel_bytes(Index lanes) const {
        if (integer || always_integers()) {
            const Widths bits = integer_widths(format);
            return output_scale_bytes(lanes) + (ceil_div(inputs, run()) * bits.header + quads() * 4 * bits.weight) * lanes / 4;
        }
        if (fp8()) return (quads() + ceil_div(inputs, group)) * 2 * lanes * 4;
        return quads() * 8 * lanes * (format == FLOAT32 ? 4 : 2);
    }
    char* output_scales(Index lanes, Index panel) const { return data + panel * panel_bytes(lanes); }
    char* weights(Index lanes, Index panel) const { return output_scales(lanes, panel) + output_scale_bytes(lanes); }
    // The output that a lane of a panel's first or second vector computes; -1 for padding.
    Index column(Index lanes, Index panel, Index half, Index lane) const {
        Index result = paired() ? panel * lanes + lane : (panel * 2 + half) * lanes + lane;
        return result >= results() ? -1 : paired() ? half * results() + result : result;
    }
};

// A weight as a checkpoint stores it. `scales` are [groups, outputs], or in FP4 [outputs].
struct Source {
    const void* weight;
    const void* zeros;  // AWQ's zero points, or FP4's bytes of scale as [outputs, groups]
    const float* scales;
    const float* bias;
    FIELDS(weight, zeros, scales, bias)
};

}  // namespace baton
