"""The types of weights and KV. Baton's names for them are the values, and safetensors' are the keys."""

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
POWERS_OF_TWO = ("F8_E8M0", "U8")
"""A scale of either type is a byte that stands for 2 ** (byte - 127)."""

DTYPES = FLOATS | {"I32": "int32", "F8_E4M3": "fp8"} | dict.fromkeys(POWERS_OF_TWO, "uint8")
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "int16": 2, "fp8": 1, "fp8_e5m2": 1, "uint8": 1}
