// The kernels, compiled once for each instruction set inside that set's namespace. The order matters.

template <bool VNNI> Ints add_lane_products(Ints sums, Ints x, Ints weights);  // for winograd.h, which only AVX-512 uses

namespace {
#include "vec.h"
#include "layouts.h"
#include "panels.h"
#include "integers.h"
#include "pack.h"
#include "gates.h"
#include "joint_norm.h"
#include "matmul.h"
#include "winograd.h"
#include "integer_matmul.h"
#include "integer_kv.h"
#include "kv.h"
#include "prefetcher.h"
#include "span.h"
#include "float_attention.h"
#include "integer_attention.h"
#include "attention.h"
#include "row_runs.h"
#include "integer_rows.h"
#include "latent_attention.h"
#include "convolution.h"
#include "recurrence.h"

template <bool VNNI, bool WINOGRAD> void matmul(Team& team, const std::vector<Product>& products, bool add) {
    if (products.empty()) return;
    (products[0].matrix->integer ? integer_matmul<VNNI, WINOGRAD> : float_matmul)(team, products, add);
}

// VNNI multiplies and adds integers in one instruction.
template <bool VNNI, bool WINOGRAD = false> constexpr Ops table(const char* name) {
    return {name, LANES, pack, embed, matmul<VNNI, WINOGRAD>, sigmoid_gate, joint_squares, joint_norm,
            rms_norm, rope_write, attention<VNNI>, short_conv, recur, gated_norm,
            store_row, score_tokens<VNNI>, attend_to_latents<VNNI>, copy_piece, multiply_adds};
}
}  // namespace

const Ops ops = table<false>(NAME);
