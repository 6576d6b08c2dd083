from dataclasses import replace

import pytest

from baton.common.errors import UserError
from baton.deploy.cluster.named import check_agreement
from baton.deploy.command.cli import parse_serve_args

NAMED = ["--ray-address=127.0.0.1:1", "--cluster-name=prod", "--prefill-replicas=0"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--decode-pp=2"], "--decode-pp 1, but this router has --decode-pp 2"),
        (["--max-total-tokens=64"], "no --max-total-tokens, but this router has --max-total-tokens 64"),
        (["--disable-radix-cache"], "no --disable-radix-cache, but this router has --disable-radix-cache"),
        (["--quantization=int4"], "no --quantization, but this router has --quantization int4"),
        (["--revision=v2"], "the model {0}, but this router has {0} at v2"),
        (
            ["--speculative-draft-model-path=small", "--speculative-draft-model-revision=v2"],
            "no --speculative-draft-model-path, but this router has --speculative-draft-model-path small at v2",
        ),
        (
            ["--speculative-algo=NEXTN"],
            "--speculative-algorithm ngram, but this router has --speculative-algorithm mtp",
        ),
        ([f"--cluster-secret={'x' * 16}"], "one --cluster-secret, but this router has another"),
    ],
)
def test_a_router_that_disagrees_is_told_how_in_one_sentence(state, tiny_model, flags, words):
    with pytest.raises(UserError) as refusal:
        check_agreement(parse_serve_args([str(tiny_model), *NAMED, *flags]), state)
    cure = "give it the same, or another --cluster-name."
    assert str(refusal.value) == f"The cluster prod has {words.format(tiny_model)}; {cure}"


def test_a_difference_in_the_fallback_of_links_is_told_by_its_flag(state, tiny_model):
    on_gpus = state.options.model_copy(update={"kv_transport": "torch", "links_fall_back": True})
    state.spec = replace(state.spec, options=on_gpus)
    with pytest.raises(UserError, match="has --kv-transport auto, but this router has --kv-transport torch"):
        check_agreement(parse_serve_args([str(tiny_model), *NAMED, "--kv-transport=torch"]), state)


def test_a_router_may_have_its_own_front_and_the_first_or_the_present_number_of_pipelines(state, tiny_model):
    state.reconciler.desired = replace(state.reconciler.desired, pipelines={"prefill": 0, "decode": 2})

    def check(*flags):
        check_agreement(parse_serve_args([str(tiny_model), *NAMED, *flags]), state)

    check("--port=1", "--api-key=k", "--max-queued-requests=3", "--page-size=16")
    check("--decode-replicas=2")
    with pytest.raises(UserError, match="--decode-replicas 3"):
        check("--decode-replicas=3")


@pytest.mark.parametrize(
    ("flags", "words"),
    [(NAMED[1:], "--cluster-name needs --ray-address"), ([NAMED[0], "--cluster-name=a/b"], "hyphens")],
)
def test_a_name_that_cannot_work_is_refused(flags, words):
    with pytest.raises(UserError, match=words):
        parse_serve_args(flags)


def test_a_router_without_layout_flags_agrees_with_the_layout_that_was_chosen(state, tiny_model):
    chosen = {"decode_pp": 2, "decode_tp": 2}
    state.spec = replace(state.spec, options=state.options.model_copy(update=chosen), chosen_layout=chosen)
    check_agreement(parse_serve_args([str(tiny_model), *NAMED]), state)
    with pytest.raises(UserError, match="has --decode-tp 2, but this router has --decode-tp 1"):
        check_agreement(parse_serve_args([str(tiny_model), *NAMED, "--decode-tp=1"]), state)
