import os

import pytest
import torch
from safetensors.torch import load_file

from baton.common.checkpoints.files import EMBEDDING, HEAD, WEIGHTS
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.checkpoints.received import Arrival, pin_received, within_store
from baton.common.errors import UserError
from benchmarks.harness.checkpoints import write_checkpoint
from tests.support.pipelines import new_store

NORM = "model.norm.weight"


def send(arrival, store, tensors):
    offsets = arrival.add([(name, "BF16", tuple(each.shape)) for name, each in tensors.items()])
    with store.open("r+b") as file:
        for offset, tensor in zip(offsets, tensors.values(), strict=True):
            if offset is not None:
                os.pwrite(file.fileno(), tensor.contiguous().view(torch.uint8).numpy().tobytes(), offset)


def test_tensors_in_any_order_make_the_checkpoint_that_their_file_does(tiny_model):
    serving, tensors = pin_checkpoint(str(tiny_model)), load_file(tiny_model / WEIGHTS)
    arrival = Arrival(serving)
    with new_store() as store:
        for name in sorted(tensors, reverse=True):
            assert name in arrival.missing
            send(arrival, store, {name: tensors[name]})
        assert not arrival.missing
        received = within_store(pin_received(serving, arrival, store), store)
        for name, stored in serving.tensors.items():
            assert (received.tensors[name].digests, received.tensors[name].content()) == (
                stored.digests,
                stored.content(),
            )


def test_a_head_that_is_tied_is_passed_over(tmp_path):
    serving = pin_checkpoint(str(write_checkpoint(tmp_path, tie_word_embeddings=True)))
    arrival = Arrival(serving)
    assert arrival.add([(HEAD, "BF16", serving.tensors[EMBEDDING].shape)]) == [None]
    assert EMBEDDING in arrival.missing


@pytest.mark.parametrize(
    ("bucket", "words"),
    [
        ([("model.nothing.weight", "BF16", (4,))], "has no tensor 'model.nothing.weight'"),
        ([(NORM, "BF16", (3,))], r"has the shape \[3\]"),
        ([(NORM, "I64", None)], "is 'I64'"),
        ([(NORM, "BF16", None)] * 2, "twice"),
    ],
)
def test_a_bucket_that_does_not_fit_the_model_is_refused(tiny_model, bucket, words):
    serving = pin_checkpoint(str(tiny_model))
    with pytest.raises(UserError, match=words):
        Arrival(serving).add([(name, dtype, shape or serving.tensors[NORM].shape) for name, dtype, shape in bucket])


def test_weights_that_have_diverged_are_refused(tiny_model):
    serving, tensors = pin_checkpoint(str(tiny_model)), load_file(tiny_model / WEIGHTS)
    tensors[NORM][1] = float("inf")
    arrival = Arrival(serving)
    with new_store() as store, pytest.raises(UserError, match=f"{NORM} in the trainer's update holds NaN"):
        send(arrival, store, tensors)
        pin_received(serving, arrival, store)
