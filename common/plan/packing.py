"""The type that unquantized matrices have in memory, which decides what they weigh."""

from baton.common.options import ResolvedOptions
from baton.kernels.arithmetic import INTEGER_TYPES


def packed_dtype(options: ResolvedOptions) -> str:
    if options.arithmetic == "int16":
        return INTEGER_TYPES[options.dtype]
    return options.dtype
