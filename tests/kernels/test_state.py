import pytest
import torch

from baton.kernels.cpu.kernels import NativeKernels, isas
from baton.kernels.reference.kernels import ReferenceKernels
from tests.support.native import every_isa, needs_native, quiet_torch
from tests.support.state_kernels import (
    RECURRENCES,
    check_gated_norm,
    check_recurrence,
    check_short_conv,
    check_window_is_all_that_is_read,
    scattered_snapshots,
    step_beside_padding,
)


@pytest.fixture(autouse=True)
def seeded():
    with quiet_torch():
        yield


def test_the_reference_convolves_in_any_chunks_and_reads_only_its_window():
    check_short_conv(ReferenceKernels(), tolerance=1e-5)
    check_short_conv(ReferenceKernels(), tolerance=1e-5, gated=False, exact=False)
    check_window_is_all_that_is_read(ReferenceKernels(), torch.float32, page=4)


@needs_native
@every_isa
def test_the_native_convolution_has_the_same_bits_in_any_chunks_and_after_rejected_tokens(isa):
    check_short_conv(NativeKernels(2, isa=isa), tolerance=1e-5)
    check_short_conv(NativeKernels(2, isa=isa), tolerance=1e-5, gated=False)


@pytest.mark.parametrize("name", RECURRENCES)
def test_the_reference_recurrence_goes_on_from_any_tentative_token(name):
    check_recurrence(ReferenceKernels(), RECURRENCES[name], tolerance=2e-5, exact=False)


@needs_native
@pytest.mark.parametrize("name", RECURRENCES)
def test_the_native_recurrence_has_the_same_bits_in_any_steps_and_on_any_processor(name):
    results = []
    for threads, isa in enumerate(isas(), 1):
        torch.manual_seed(0)
        results.append(check_recurrence(NativeKernels(threads, isa=isa), RECURRENCES[name], tolerance=2e-5))
    assert all(torch.equal(result, results[0]) for result in results)


@needs_native
@pytest.mark.parametrize(("tokens", "tentative", "page"), [(4, 3, 1), (1, 2, 1), (4, -1, 1), (4, 1, 999)])
def test_the_native_recurrence_refuses_what_would_not_fit_its_snapshot(tokens, tentative, page):
    shape, kernels = RECURRENCES["mamba"], NativeKernels(1)
    places, tables = scattered_snapshots("cpu", (1, shape.tiles, shape.tile_floats), (1, 2, shape.pending_floats))
    tables[1][-1] = page
    inputs = torch.ones(2, tokens, shape.inputs), torch.ones(2, tokens, shape.controls)

    def recur(x, controls, batch):
        return kernels.recur(x, controls, torch.zeros(3, shape.heads), shape, *places, batch)

    with pytest.raises(ValueError, match=r"tentative tokens|outside the pool"):
        step_beside_padding(recur, inputs, tokens, tables, "cpu", tentative)
    assert places[0].pages.isnan().all()


def test_a_gated_norm_gates_before_or_after_it_normalises():
    for kernels in ReferenceKernels(), *(NativeKernels(2, isa=isa) for isa in isas()):
        check_gated_norm(kernels, tolerance=1e-5)


@needs_native
@every_isa
@pytest.mark.parametrize("page", [3, 16])
@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.int16])
def test_native_attention_reads_nothing_that_has_left_its_window(isa, kv_dtype, page):
    check_window_is_all_that_is_read(NativeKernels(2, isa=isa), kv_dtype, page)
