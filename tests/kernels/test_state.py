import pytest
import torch

from baton.kernels.cpu.kernels import NativeKernels
from baton.kernels.reference.kernels import ReferenceKernels
from tests.support.native import every_isa, needs_native, quiet_torch
from tests.support.state_kernels import check_short_conv, check_window_is_all_that_is_read


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


def test_the_reference_convolves_in_any_chunks_and_reads_only_its_window():
    check_short_conv(ReferenceKernels(), tolerance=1e-5)
    check_window_is_all_that_is_read(ReferenceKernels(), torch.float32, page=4)


@needs_native
@every_isa
def test_the_native_convolution_has_the_same_bits_in_any_chunks_and_after_rejected_tokens(isa):
    check_short_conv(NativeKernels(2, isa=isa), tolerance=1e-5)


@needs_native
@every_isa
@pytest.mark.parametrize("page", [3, 16])
@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.int16])
def test_native_attention_reads_nothing_that_has_left_its_window(isa, kv_dtype, page):
    check_window_is_all_that_is_read(NativeKernels(2, isa=isa), kv_dtype, page)
