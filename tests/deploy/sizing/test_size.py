import json
import math
import shlex
from dataclasses import replace

import msgspec
import pytest

from baton.common import messages as m
from baton.common.checkpoints.config import read_config
from baton.common.options import Options
from baton.common.plan.layout import shard_count
from baton.common.plan.resolve import resolve
from baton.deploy.command.cli import main, parse_serve_args
from baton.deploy.sizing import command, prediction, processes
from baton.deploy.sizing import profile as p
from baton.deploy.sizing.deployment import Planner
from baton.deploy.sizing.estimate import capacity, estimate
from baton.deploy.sizing.loads import Arrival, SteadyLoad, TraceLoad, uncached_tokens
from baton.deploy.sizing.prediction import Run
from baton.deploy.sizing.replay import reading_seconds
from baton.deploy.sizing.search import Effort
from baton.deploy.sizing.times import StageTimes
from tests.support.shapes import write_shape

LOAD = "--input-len 64 --output-len 3 --rate 1"


@pytest.fixture(autouse=True)
def little_effort(monkeypatch):
    monkeypatch.setattr(prediction, "_MOST_REQUESTS", 40)
    monkeypatch.setattr(prediction, "_FEWEST_COUNTED", 10)
    monkeypatch.setattr(command, "_CURVE_EFFORT", 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_shape(tmp_path_factory.mktemp("sizing") / "model", "smollm2-135m")


@pytest.fixture(scope="module")
def profile(model):
    """Of a CPU on which a layer takes 0.1 ms to read, and as long for each row."""
    config = read_config(model)
    curve = p.Curve(0, [1, 256], [2e-4, 257e-4])
    later = p.Curve(1000, [1, 256], [3e-4, 513e-4])
    kind = p.KindTimes(list(range(config.layers)), [curve, later], [curve, later])
    rank = p.RankTimes(1, [kind], head=p.Curve(0, [1], [1e-3]), python=p.Curve(0, [1], [1e-6]), **MOVES)
    settings = p.settings_of(resolve(Options(), config, gpus=0))
    device, python = p.Device("cpu", "a CPU", 16 << 30, 2), p.PythonSpeed(1e-6, 1e-7)
    return p.Profile(p.VERSION, "toy", p.ModelShape.of(config), settings, device, [rank], p.Link(1e-5, 1e10), python)


MOVES = {"read_bytes_per_second": 1e10, "write_bytes_per_second": 1e10}


@pytest.fixture
def path(profile, tmp_path):
    (tmp_path / "profile.json").write_bytes(p.encode(profile))
    return tmp_path / "profile.json"


@pytest.fixture
def size(model, capsys):
    def run(flags, model=model):
        """What it printed, or its error."""
        with pytest.raises(SystemExit) as ended:
            main(["size", str(model), *shlex.split(flags)])
        printed = capsys.readouterr().out
        return ended.value.code or (json.loads(printed) if "--json" in flags else printed)

    return run


def deploy(model, profile, *, on_one_host=False, **flags):
    planner = Planner(read_config(model), profile)
    return planner.deploy(planner.resolve(Options(**flags)), on_one_host=on_one_host)


def test_a_mixed_step_reads_the_weights_once_and_pays_for_each_context(model, profile):
    config = read_config(model)
    stage = StageTimes(profile, config, resolve(Options(), config, gpus=0), 1, (0, 10), slowdown=1)

    def milliseconds(*works):
        return 1000 * stage.kernel_seconds(m.Step(1, works=works))

    stream, chunk = m.Work(0, 500, [0], sample=True), m.Work(1, 2000, [0] * 100)
    assert milliseconds(stream, stream) == pytest.approx(1 + 2 * 1.5)
    assert milliseconds(chunk) == pytest.approx(1 + 100 * 3)
    assert milliseconds(stream, stream, chunk) == pytest.approx(1 + 2 * 1.5 + 100 * 3)


def test_layout_flags_predict_that_layout_alone_from_the_profiles_times(size, path):
    answer = size(f"--profile {path} --input-len 100 --output-len 3 --rate 0.01 --prefill-replicas 0 --json")
    (layout,) = answer["layouts"]
    assert (answer["source"], layout["devices"], layout["colocated"]) == ("profile", 1, True)
    speed = 1 - processes._IDLE_CORES / 2
    assert layout["ttft_p50_s"] == pytest.approx(29 * 101e-4 / speed, rel=0.03)  # the last layer only stores its KV
    assert layout["tpot_p50_s"] == pytest.approx((30 * 2.1e-4 + 1e-3) / speed, rel=0.03)
    assert layout["ttft_p50_s"] <= layout["ttft_p99_s"] and layout["tpot_p50_s"] <= layout["tpot_p99_s"]


def test_stages_on_one_host_share_its_cores_and_on_several_they_do_not(model, profile):
    load = TraceLoad([Arrival(0, 256, 1, [number]) for number in range(1, 9)])
    shared, apart = (deploy(model, profile, on_one_host=one, prefill_pp=2) for one in (True, False))
    ratio = Run(shared, load).simulated().latencies.ttft_p99 / Run(apart, load).simulated().latencies.ttft_p99
    assert (shared.devices, apart.devices) == (1, 3) and 1.6 < ratio < 2.1


def test_the_best_layout_meets_the_limits_as_launched_and_one_pipeline_fewer_does_not(size, path):
    question = f"--profile {path} --input-len 64 --output-len 3 --rate 14 --ttft 0.6 --tpot 20ms --json"
    layouts = size(f"{question} --devices 12")["layouts"]
    best = layouts[0]
    assert [each["devices"] for each in layouts] == sorted(each["devices"] for each in layouts)
    assert all(each["ttft_p99_s"] <= 0.6 and each["tpot_p99_s"] <= 0.02 for each in layouts)
    flags = shlex.split(best["launch_line"])[2:]
    assert shard_count(parse_serve_args(flags)) == best["devices"] > 2
    assert size(f"{question} {shlex.join(flags[1:])}")["layouts"] == [best]
    fewer = size(f"{question} {shlex.join(flags[1:])} --prefill-replicas {best['prefill_replicas'] - 1}")
    assert not fewer["layouts"][0]["meets_limits"]


def test_when_the_effort_runs_out_an_estimate_does_not_outrank_a_simulation(size, path, monkeypatch):
    monkeypatch.setattr(command, "_SEARCH_EFFORT", 0.1)  # which pays for one
    question = "--input-len 64 --output-len 3 --rate 10 --ttft 5 --devices 8 --json"
    (layout,) = size(f"--profile {path} {question}")["layouts"]
    assert layout["simulated_requests"]


def test_an_estimate_is_corrected_by_the_simulations_before_it(model, profile):
    deployment = deploy(model, profile, prefill_replicas=0)
    burst = TraceLoad([Arrival(100 * (number // 8), 200, 2, [number + 1]) for number in range(9)])
    effort = Effort(Run(deployment, burst).effort, math.inf)
    simulated, estimated = (effort.predict(deployment, burst) for _ in range(2))
    assert simulated.requests and not estimated.requests
    assert estimated.latencies.ttft_p99 == pytest.approx(simulated.latencies.ttft_p99)
    assert estimated.latencies.ttft_p99 > 2 * estimated.estimate.latencies.ttft_p99


def test_a_part_of_a_large_cluster_stands_for_all_of_it(model, profile, monkeypatch):
    deployment = deploy(model, profile, prefill_pp=1, prefill_replicas=12, decode_replicas=5)
    load = SteadyLoad(0.6 * capacity(deployment, SteadyLoad(1, 32, 8).demand), 32, 8)
    part, whole = Run(deployment, load).simulated(), Run(deployment, load, requests=150).simulated()
    assert part.share < whole.share == 1
    for latencies in (part.latencies, estimate(deployment, load.demand).latencies):
        assert latencies.ttft_p50 == pytest.approx(whole.latencies.ttft_p50, rel=0.25)
        assert latencies.tpot_p50 == pytest.approx(whole.latencies.tpot_p50, rel=0.25)


def test_a_load_beyond_capacity_is_said_to_fall_behind(size, path):
    assert "falls behind" in size(f"--profile {path} --input-len 64 --output-len 3 --rate 9 --prefill-replicas 0")
    assert "falls behind, so raise --devices" in size(f"--profile {path} {LOAD} --rate 50 --devices 2")


def test_without_a_profile_it_names_the_card_and_prints_a_line_and_a_plot(size):
    printed = size(f"{LOAD} --card a100 --ttft 1 --devices 1 --max-total-tokens 4096")
    assert all(text in printed for text in ("A100's published rates", "1 colocated", "baton serve", "TTFT p99", "###"))


def test_a_trace_keeps_its_shared_prefixes_and_says_what_it_leaves_out(size, path, tmp_path):
    def ttft(second):
        rows = [(0, 1000, [1, 2]), (9000, 1000, second), (9500, 9000, list(range(18)))]
        lines = [{"timestamp": at, "input_length": n, "output_length": 2, "hash_ids": ids} for at, n, ids in rows]
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
        answer = size(f"--profile {path} --trace {tmp_path / 'trace'} --prefill-replicas 0 --json")
        assert any("Left out: 1 of the trace's 3" in note for note in answer["notes"])
        return answer["layouts"][0]["ttft_p50_s"]

    assert ttft([1, 2]) < 0.6 * ttft([3, 4])


def write_trace(path, rows):
    lines = [{"timestamp": 1000 * at, "input_length": tokens, "output_length": 2} for at, tokens in rows]
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_long_trace_is_judged_by_its_own_99th_percentile_and_not_by_its_worst_request(size, path, tmp_path):
    trace = write_trace(tmp_path / "trace", [(10 * number, 600 if number == 150 else 20) for number in range(300)])
    (layout, *_) = size(f"--profile {path} --trace {trace} --ttft 0.5 --devices 1 --json")["layouts"]
    assert 0 < layout["simulated_requests"] < 100
    assert layout["ttft_p99_s"] == pytest.approx(layout["ttft_p50_s"], rel=0.3)


def test_the_one_simulation_goes_to_a_layout_that_can_take_the_traces_bursts(size, path, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_SEARCH_EFFORT", 0.03)
    trace = write_trace(tmp_path / "trace", [(100 * (number // 6), 200) for number in range(12)])
    (layout, *_) = size(f"--profile {path} --trace {trace} --ttft 1 --devices 8 --json")["layouts"]
    assert layout["simulated_requests"] == 12 and layout["devices"] >= 6


def test_a_replay_shares_a_pipeline_among_the_prompts_that_meet_there(model, profile):
    deployment = deploy(model, profile, prefill_replicas=0)
    arrivals = [Arrival(time, 256, 1, [number]) for number, time in enumerate([0, 0, 100])]
    *together, alone = reading_seconds(deployment, 1, arrivals)
    assert together == pytest.approx([2 * alone] * 2)
    assert reading_seconds(deployment, 2, arrivals) == pytest.approx([alone] * 3)


def test_a_cache_forgets_a_prefix_after_as_many_new_tokens_as_it_holds():
    arrivals = [Arrival(0, 600, 1, blocks) for blocks in ([1, 2], [3, 4], [1, 5])]
    assert [uncached_tokens(arrivals, remembered)[-1] for remembered in (600, 601)] == [600, 88]


def test_a_trace_that_arrives_at_once_is_not_predicted_at_other_rates(size, path, tmp_path):
    question = f"--profile {path} --trace {write_trace(tmp_path / 'trace', [(5, 9), (5, 9)])} --prefill-replicas 0"
    assert "arrive at once" in size(f"{question} --rate 0.1")
    assert len(size(f"{question} --json")["curve"]) == 1


def test_the_plot_has_no_estimate_that_a_simulation_at_a_higher_rate_refutes(size, path, monkeypatch):
    def predict(effort, deployment, load):
        guess = Run(deployment, load).estimated()
        if max(guess.estimate.busy.values()) < 0.3:  # as if corrected by a simulation near the capacity
            return replace(guess, latencies=guess.latencies._replace(ttft_p99=1000.0))
        return replace(guess, requests=100) if max(guess.estimate.busy.values()) < 0.9 else guess

    monkeypatch.setattr(Effort, "predict", predict)
    question = f"--profile {path} {LOAD} --prefill-replicas 0 --json"
    rate = 0.65 / size(question)["layouts"][0]["utilization"]
    curve = size(f"{question} --rate {rate}")["curve"]
    assert [round(point["utilization"], 2) for point in curve] == [0.5, 0.65, 0.8, 0.95]


def test_when_nothing_fits_the_reason_is_that_of_the_largest_pipeline(size, path):
    assert "On 3 devices: Stage" in size(f"--profile {path} {LOAD} --devices 3 --mem-fraction-static 0.001")


def test_the_limits_of_a_config_file_count_unless_a_flag_replaces_them(size, path, tmp_path):
    (tmp_path / "serve.yaml").write_text("{prefill-replicas: 0, max-decode-replicas: 2, ttft: 3, tpot: 50ms}")
    answer = size(f"--profile {path} {LOAD} --config {tmp_path / 'serve.yaml'} --ttft 2 --json")
    assert answer["limits"] == {"ttft_s": 2, "tpot_s": 0.05}


@pytest.mark.parametrize("flags", ["--max-prefill-replicas 2", "--min-decode-replicas 3 --max-decode-replicas 4"])
def test_the_bounds_of_autoscaling_neither_choose_the_layout_nor_spoil_its_launch_line(size, path, flags):
    question = f"--profile {path} {LOAD} --ttft 2 --tpot 1 --json"
    assert size(f"{question} {flags}")["layouts"] == size(question)["layouts"]


def test_a_high_rate_is_printed_in_full(size, path):
    assert "at 2,500 requests/s" in size(f"--profile {path} {LOAD} --rate 2500 --prefill-replicas 0")


def test_a_profile_of_another_model_or_of_other_flags_is_refused(size, path, tmp_path):
    other = write_shape(tmp_path / "other", "qwen2.5-7b")
    assert "a profile of another model, 'toy'" in size(f"--profile {path} {LOAD}", other)
    assert "same --quantization" in size(f"--profile {path} {LOAD} --quantization int8")
    assert "timed with --kv-cache-dtype" in size(f"--profile {path} {LOAD} --kv-cache-dtype fp8")
    assert "no times for TP 3" in size(f"--profile {path} {LOAD} --tp-size 3")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-20], "is not a profile"),
        (lambda text: b'{"results": []}', "is not a profile"),
        (lambda text: text.replace(b'"version":1', b'"version":2'), "version 2, and this release reads version 1"),
        (lambda text: text.replace(b"[0.001]", b"[-1]"), "ranks[0].head.seconds[0]"),
        (lambda text: text.replace(b"[1,256]", b"[256,1]"), "rising rows"),
        (lambda text: text.replace(b"[0,1,2,", b"[0,2,"), "other kinds of layer"),
        (lambda text: text.decode().encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_profile_is_refused_with_the_cause(size, path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    assert message in size(f"--profile {path} {LOAD}")


def test_a_profile_still_reads_after_an_editor_has_saved_it(profile, path):
    path.write_bytes(b"\xef\xbb\xbf" + msgspec.json.format(path.read_bytes()).replace(b"\n", b"\r\n"))
    assert p.read_profile(path) == profile


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-len 5 --rate 1", "Say what the load is"),
        (f"{LOAD} --trace rows", "its own lengths"),
        (f"{LOAD} --rate nan", "--rate should be"),
        (f"{LOAD} --ttft 0", "--ttft should be a time"),
        (f"{LOAD} --card tpu", "name one of A10,"),
        (f"{LOAD} --card h100 --profile file", "not both"),
        (f"{LOAD} --profile missing", "Could not read the profile"),
        (f"{LOAD} --device cpu", "run `baton profile`"),
        (f"{LOAD} --input-len 9000", "the context is 8,192"),
        (f"{LOAD} --tpot 1e-6 --devices 1", "No layout of up to 1 device meets the limits. The nearest, 1 colocated"),
    ],
)
def test_a_question_that_has_no_answer_gets_the_reason(size, flags, message):
    assert message in size(flags)
