import pytest
import torch

from baton.kernels.cpu.kernels import NativeKernels
from baton.kernels.reference.kernels import ReferenceKernels
from tests.support.attention_kernels import check_sinks, check_value_norm_and_whole_head_rotation
from tests.support.native import every_isa, needs_native, quiet_torch

every_input = pytest.mark.parametrize(("size", "keys_as_values"), [(48, False), (512, True)])


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


@pytest.mark.parametrize("window", [0, 3])
def test_the_reference_gives_a_sink_its_share(window):
    check_sinks(ReferenceKernels(), torch.float32, 1e-5, window=window, same_bits=False)


@needs_native
@every_isa
@pytest.mark.parametrize(("size", "window"), [(32, 0), (64, 3), (512, 0)])
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [(torch.float32, 1e-5), (torch.int16, 1e-3)])
def test_native_sinks_have_the_same_bits_in_any_chunks(isa, kv_dtype, tolerance, size, window):
    check_sinks(NativeKernels(2, isa=isa), kv_dtype, tolerance, size=size, window=window)


@every_input
def test_the_reference_normalises_values_and_rotates_across_a_head(size, keys_as_values):
    check_value_norm_and_whole_head_rotation(ReferenceKernels(), 1e-5, size=size, keys_as_values=keys_as_values)


@needs_native
@every_isa
@every_input
def test_the_native_kernels_normalise_values_and_rotate_across_a_head(isa, size, keys_as_values):
    check_value_norm_and_whole_head_rotation(NativeKernels(2, isa=isa), 1e-5, size=size, keys_as_values=keys_as_values)
