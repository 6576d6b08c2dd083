// The kernels, compiled once for each instruction set inside that set's namespace. The order matters.

namespace {
#include "vec.h"
#include "pack.h"
#include "matmul.h"
#include "kv.h"
#include "attention.h"
}  // namespace

const Ops ops = {NAME, LANES, pack, embed, matmul, rms_norm, rope_write, attention, copy_piece, multiply_adds};
