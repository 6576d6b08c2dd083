"""The layout that `baton plan` and `baton serve` choose for a model and some cards."""

import asyncio
import json
import re
import shlex
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from unittest.mock import MagicMock, Mock

import pytest

from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.plan.cards import Cards, Hosts
from baton.common.plan.layout import shard_count
from baton.common.plan.resolve import resolve
from baton.common.plan.search import Search, plan_on_cards
from baton.deploy.command.cli import main, parse_serve_args
from baton.deploy.engine import joining
from baton.deploy.fitting import fit, launch_line, read_configs
from tests.support.shapes import SHAPES, write_shape

GIB = 1 << 30
LLAMA, DEEPSEEK = "llama-3.1-70b", "deepseek-v3-fp8"


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two words")
    return {name: str(write_shape(folder / name, name)) for name in SHAPES}


def fitted(words, cards):
    config = parse_serve_args(words)
    return fit(config, read_configs(config), cards)


def shape_of(options):
    return options.prefill_replicas * options.prefill_pp, options.decode_pp, options.decode_tp


@pytest.mark.parametrize(
    ("shape", "flags", "gpus", "gib", "per_host", "expected", "said"),
    [
        (LLAMA, "", 4, 80, 8, (0, 1, 4), "A second copy, for prefill, would leave too little room"),
        (LLAMA, "", 8, 80, 8, (1, 1, 4), "the whole context"),
        (LLAMA, "", 8, 80, 2, (2, 2, 2), "a host of 2 GPUs"),
        (LLAMA, "--prefill-replicas 0 --decode-replicas 2", 8, 80, 8, (0, 1, 4), "2 decode x PP 1 x TP 4"),
        (DEEPSEEK, "", 32, 141, 8, (2, 2, 8), "8 copies of each latent row"),
        (DEEPSEEK, "", 16, 141, 8, (2, 2, 4), "4 copies of each latent row"),  # TP 8 fits too, with half the pool
    ],
)
def test_a_model_that_needs_several_gpus_gets_them(shapes, shape, flags, gpus, gib, per_host, expected, said):
    options, reasons, chosen = fitted([shapes[shape], *flags.split()], Cards.alike(gpus, gib * GIB, per_host))
    assert shape_of(options) == expected
    assert options.prefill_tp == options.decode_tp and shard_count(options) <= gpus
    assert said in " ".join(reasons)
    # A router that joins later gets the same from what was chosen.
    config = parse_serve_args([shapes[shape], *flags.split()])
    assert (
        resolve(Options(**chosen | config.options().model_dump(exclude_unset=True)), read_configs(config), gpus=gpus)
        == options
    )


@pytest.mark.parametrize(("gib", "transport"), [(48, "ipc"), (43, "zmq"), (40, "zmq")])
def test_roles_on_one_gpu_pass_kv_through_the_host_only_if_it_is_short_of_room(shapes, gib, transport):
    options, reasons, chosen = fitted([shapes["qwen2.5-7b"], "--prefill-replicas", "1"], Cards.alike(1, gib * GIB, 8))
    assert options.kv_transport == chosen.get("kv_transport", "ipc") == transport
    assert ("little room for KV in transit" in " ".join(reasons)) == (transport == "zmq")


@pytest.mark.parametrize("gpus", [1, 2, 32])
def test_a_model_that_fits_one_gpu_keeps_the_usual_layout(shapes, gpus):
    config = parse_serve_args([shapes["qwen2.5-7b"]])
    model = read_configs(config)
    assert fit(config, model, Cards.alike(gpus, 24 * GIB, 8)).options == resolve(Options(), model, gpus=gpus)


def test_a_pool_below_the_context_keeps_its_layout_and_gets_a_line_that_holds_the_context(shapes):
    cards = Cards.alike(8, 80 * GIB, 8)
    words = [shapes["gemma-3-27b"], "--mem-fraction-static", "0.8"]
    options, reasons, _ = fitted(words, cards)
    assert shape_of(options) == (2, 1, 1)
    options, reasons, _ = fitted(shlex.split(reasons[-1].partition("This holds all of it: baton serve ")[2]), cards)
    plans = plan_on_cards(read_configs(parse_serve_args(words)), options, cards)
    assert all(plan.tokens >= 131072 for plan in plans) and "baton serve" not in " ".join(reasons)


def test_a_model_that_gets_one_gpu_is_not_said_to_need_several(shapes):
    config = parse_serve_args([shapes["qwen2.5-7b"]])
    search, cards = Search(config.options(), read_configs(config), 24 * GIB), Cards.alike(1, 24 * GIB, 8)
    assert search.explain(search.best(cards), cards)[0].endswith("the usual layout does not fit.")


def test_a_refusal_blames_the_replicas_if_fewer_would_fit(shapes):
    with pytest.raises(UserError, match=r"no layout of 8 pipelines fits 4 GPUs of 80.00 GiB. This fits: "):
        fitted([shapes[LLAMA], "--dp-size", "4"], Cards.alike(4, 80 * GIB, 8))


def test_each_role_is_fitted_to_the_hosts_that_it_keeps_to(shapes):
    hosts = Hosts((4, 8), {"prefill": (4, 0), "decode": (0, 8)})
    assert shape_of(fitted([shapes[LLAMA]], Cards.on(hosts, [80 * GIB])).options) == (1, 2, 4)


@pytest.mark.parametrize(
    ("flags", "gpus", "gib", "needs"),
    [
        ("--tp 1 --context-length 8192 --enforce-eager", 8, 80, None),
        ("--pp 81", 4, 80, None),
        ("--dp-size 4", 4, 80, None),
        ("", 1, 64, 3),
        ("--tp 2", 4, 24, 8),
    ],
)
def test_a_refusal_ends_with_a_launch_line_that_fits(shapes, flags, gpus, gib, needs):
    with pytest.raises(UserError) as refusal:
        fitted([shapes[LLAMA], *flags.split()], Cards.alike(gpus, gib * GIB, 8))
    said, line = re.search(r"This fits(?: (\d+) GPUs)?: baton serve (.*)$", str(refusal.value)).groups()
    assert said == (needs and str(needs))
    cards = Cards.alike(needs or gpus, gib * GIB, 8)
    options, _, chosen = fitted(shlex.split(line), cards)
    assert not chosen and shard_count(options) <= cards.count
    assert all(
        plan.tokens >= 4096 for plan in plan_on_cards(read_configs(parse_serve_args([shapes[LLAMA]])), options, cards)
    )
    assert (options.context_length == 8192, options.enforce_eager) == ("--enforce-eager" in flags,) * 2


@pytest.mark.parametrize(("flags", "gib"), [("--context-length 999999", 80), ("", 2)])
def test_no_line_is_offered_where_no_layout_would_help(shapes, flags, gib):
    with pytest.raises(UserError) as refusal:
        fitted([shapes["qwen2.5-7b"], *flags.split()], Cards.alike(8, gib * GIB, 8))
    assert "baton serve" not in str(refusal.value)


def test_a_launch_line_keeps_every_other_setting_and_shows_no_secret():
    line = """m --served-model-name a 'b; c' --default-chat-template-kwargs '{"x": false}' --port 9 --seed -5
        --override-generation-config '{"top_p": 0.5}' --no-enforce-eager --disable-radix-cache --tp 2 --api-key"""
    config = parse_serve_args([*shlex.split(line), "hush"])
    printed = launch_line(config, Options(prefill_tp=2, decode_tp=2, prefill_pp=3))
    assert "hush" not in printed
    again = parse_serve_args(shlex.split(printed.replace("$BATON_API_KEY", "hush"))[2:])
    assert again.model_dump() == config.model_dump() | {"prefill_pp": 3}


def test_flags_are_not_refused_for_the_smallest_of_unlike_cards(shapes):
    cards = Cards.on(Hosts((8, 8)), [24 * GIB, 141 * GIB])
    assert fitted([shapes[LLAMA], "--tp", "2"], cards).options.decode_tp == 2
    with pytest.raises(UserError, match="This fits"):
        fitted([shapes[LLAMA], "--tp", "2"], replace(cards, are_alike=True))


def test_a_tp_that_was_given_may_span_hosts_and_that_is_said(shapes):
    assert "TP 8 spans hosts of 4 GPUs" in fitted([shapes[LLAMA], "--tp", "8"], Cards.alike(8, 80 * GIB, 4)).reasons[-1]
    for per_host, spans in (6, True), (4, False):  # three stages of four
        reasons = fitted([shapes[LLAMA], "--tp", "4"], Cards.alike(12, 80 * GIB, per_host)).reasons
        assert ("spans hosts" in " ".join(reasons)) is spans


@pytest.mark.parametrize(
    ("flags", "shards", "tp"),
    [("--gpus 16 --gpus-per-host 4", 16, 4), ("--gpus 32 --tp 8 --dp 8 --enable-dp-attention", 8, 8)],
)
def test_the_command_plans_the_chosen_layout(shapes, capsys, flags, shards, tp):
    with pytest.raises(SystemExit, match="0"):
        main(["plan", shapes[DEEPSEEK], "--device-memory", "141GiB", "--json", *flags.split()])
    plan = json.loads(capsys.readouterr().out)
    assert (plan["devices"], plan["decode"]["tp"]) == (shards, tp)


def test_a_server_that_cannot_fit_its_gpus_is_refused_before_it_looks_for_weights(shapes, monkeypatch):
    monkeypatch.setattr(joining, "local_gpu_bytes", lambda: [80 * GIB] * 4)
    start = joining.Joining(parse_serve_args([shapes[LLAMA], "--tp", "1"]), ExitStack(), print, print, pytest.fail)
    with pytest.raises(UserError, match=r"This fits: baton serve .* --tp-size 4"):
        asyncio.run(start.join({}))


def test_a_server_starts_its_pipelines_in_the_layout_that_was_chosen(shapes, monkeypatch):
    config = parse_serve_args([shapes[LLAMA]])
    checkpoint = Mock(config=read_configs(config))
    checkpoint.with_weights_held.return_value = nullcontext(checkpoint)
    seams = {name: MagicMock() for name in ("local_ray", "first_state", "OwnSupervisor", "head_address")}
    for name, seam in seams.items():
        monkeypatch.setattr(joining, name, seam)
    monkeypatch.setattr(joining, "local_gpu_bytes", lambda: [80 * GIB] * 8)
    monkeypatch.setattr(joining, "pin_checkpoint", Mock(return_value=checkpoint))
    said = []
    asyncio.run(joining.Joining(config, ExitStack(), said.append, Mock(), Mock()).join({}))
    seams["local_ray"].assert_called_once_with(8, 8)
    assert shape_of(seams["first_state"].call_args.args[4]) == (1, 1, 4)
    assert "needs several GPUs" in " ".join(said)
