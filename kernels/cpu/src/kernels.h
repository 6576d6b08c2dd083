// The kernels, compiled once for each instruction set inside that set's namespace. The order matters.

namespace {
#include "vec.h"
#include "panels.h"
#include "pack.h"
#include "matmul.h"
#include "kv.h"
#include "attention.h"

template <bool PAIRED> constexpr Ops table(const char* name) {
    return {name, LANES, PAIRED, pack<PAIRED>, embed, matmul<PAIRED>, rms_norm, rope_write, attention, copy_piece, multiply_adds};
}
}  // namespace

const Ops ops = table<false>(NAME);
