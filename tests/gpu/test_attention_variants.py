"""Sinks, heads of 512, and keys that are also values, in the Triton kernels."""

import pytest
import torch

from tests.gpu.test_kernels import TOLERANCE
from tests.support.attention_kernels import check_sinks, check_value_norm_and_whole_head_rotation

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_chunks")]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("size", "window"), [(32, 0), (512, 20)])
def test_a_sink_takes_its_share_in_chunks_and_for_lone_queries(kernels, deterministic, size, window):
    from baton.kernels.cuda.deterministic import DeterministicKernels

    if kernels.device.type == "cpu" and kernels.dtype != torch.float16:
        pytest.skip("once is enough for the interpreter")
    tested = DeterministicKernels(kernels.device, kernels.dtype) if deterministic else kernels
    check_sinks(tested, kernels.dtype, TOLERANCE[kernels.dtype], size=size, window=window, same_bits=deterministic)


@pytest.mark.parametrize(("size", "keys_as_values"), [(48, False), (512, True)])
def test_rope_write_normalises_values_and_rotates_across_a_head(kernels, size, keys_as_values):
    tolerance = TOLERANCE[kernels.dtype]
    check_value_norm_and_whole_head_rotation(kernels, tolerance, size=size, keys_as_values=keys_as_values)
