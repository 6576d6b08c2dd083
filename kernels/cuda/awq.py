# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Tiles of a 4-bit matrix, laid out so that a thread unpacks just the weights that it hands to the tensor core.

A tensor core takes an output's inputs from four threads, in pairs and in turn. So each span of 64 inputs of one output
lies in eight words, and word t has the pairs t, t + 8, t + 16 and t + 24. In AWQ's own layout a word serves eight
threads, and every unpacked weight would pass through shared memory.

Zero points and scales do stay in that layout. The former follow a table of the eight shifts that find one in its word,
since Triton unpacks in the tensor core's registers only what is made of loads and constants.
"""

import triton
import triton.language as tl

SPAN = tl.constexpr(64)
"""Or a half or a quarter of it, where the groups are not whole spans."""

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# A level goes into the mantissa of a base, which takes it without a conversion. 0xEA stands for a & b | c.
_UNPACK = """{{
    .reg .b32 levels, minus_ones;
    mov.b32 minus_ones, {minus_ones};
    lop3.b32 levels, $1, 0x000F000F, {bases}, 0xEA;
    fma.rn.{kind}x2 $0, $2, minus_ones, levels;
}}"""
BFLOAT16_BASES, FLOAT16_BASES = tl.constexpr(0x43004300), tl.constexpr(0x64006400)  # twice 128, and twice 1024
UNPACK_BFLOAT16 = tl.constexpr(_UNPACK.format(kind="bf16", bases=BFLOAT16_BASES.value, minus_ones="0xBF80BF80"))
UNPACK_FLOAT16 = tl.constexpr(_UNPACK.format(kind="f16", bases=FLOAT16_BASES.value, minus_ones="0xBC00BC00"))


@triton.jit
def _pairs(words, zeros, HALF: tl.constexpr):
    """The levels at bits 0 and 16 of each word, less their zero point, as two floats in an int32."""
    if INTERPRETED:  # which takes no assembly
        low = ((words & 15) - zeros).to(HALF).to(tl.uint16, bitcast=True)
        high = ((words >> 16 & 15) - zeros).to(HALF).to(tl.uint16, bitcast=True)
        pairs = high.to(tl.int32) << 16 | low.to(tl.int32)
    else:  # the compiler takes five instructions for those two
        BASES: tl.constexpr = BFLOAT16_BASES if HALF.is_bf16() else FLOAT16_BASES
        UNPACK: tl.constexpr = UNPACK_BFLOAT16 if HALF.is_bf16() else UNPACK_FLOAT16
        pairs = tl.inline_asm_elementwise(UNPACK, "=r,r,r", [words, zeros * 0x10001 | BASES], tl.int32, True, 1)
    return pairs


@triton.jit
def load_tile(
    words, qzeros, scales, k, tile, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """As `Tiles` describes it. DEPTH divides the group, and is at least half a span."""
    WORDS: tl.constexpr = min(GROUP & -GROUP, SPAN) // 8  # of a span, which is a power of two that divides the group
    SPANS: tl.constexpr = (DEPTH + 8 * WORDS - 1) // (8 * WORDS)
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < OUTPUTS
    places = tl.arange(0, SPANS * WORDS)[None, :]
    starts = ((k // (8 * WORDS) + places // WORDS) * OUTPUTS + columns[:, None]) * WORDS
    packed = tl.load(words + starts + places % WORDS, mask=real[:, None], other=0)
    eight = tl.load(qzeros + 8 + k // GROUP * (OUTPUTS // 8) + (columns >> 3), mask=real, other=0)
    zeros = eight >> tl.load(qzeros + (columns & 7)) & 15

    if DEPTH < 8 * WORDS:  # as with float32 activations
        packed >>= k // DEPTH % 2 * 8
        shifted = tl.join(packed, packed >> 4)[:, :, :, None]
    else:
        shifted = tl.join(tl.join(packed, packed >> 4), tl.join(packed >> 8, packed >> 12))
    pairs = _pairs(shifted, zeros[:, None, None, None], HALF)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    halves = tl.reshape(halves, (COLUMNS, SPANS, WORDS, 2, shifted.shape[3], 2))
    levels = tl.reshape(tl.permute(halves, (0, 1, 4, 3, 2, 5)), (COLUMNS, DEPTH)).to(HALF, bitcast=True)

    # Scales are read in pairs, since a load of fewer than 4 bytes cannot run ahead.
    two = tl.load(scales + k // GROUP * (OUTPUTS // 2) + (columns >> 1), mask=real, other=0)
    scale = (two >> (columns & 1) * 16).to(tl.int16).to(tl.float16, bitcast=True)
    return tl.trans(levels.to(DTYPE)), scale.to(tl.float32)
