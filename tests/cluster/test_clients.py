"""What clients send, the odd and the bad included, through a real cluster. tests/router/front scripts the tokens."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.router.intake import limits
from benchmarks.harness.checkpoints import EOS, VOCAB_SIZE, Oracle, random_prompt
from benchmarks.harness.cluster import wait_for
from tests.router.front.fake import events_of
from tests.support.bad_requests import wrongly_answered

COMPLETIONS = "/v1/completions"


@pytest.fixture(autouse=True)
def leaves_the_pools_clean(cluster):
    yield
    cluster.assert_clean()


def post(cluster, path, **body):
    reply = cluster.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def ids(cluster, text):
    return post(cluster, "/tokenize", prompt=text)["tokens"]


def tokens(cluster, prompt, max_tokens=8, **fields):
    return cluster.complete(prompt, max_tokens, return_token_ids=True, **fields)["choices"][0]["token_ids"]


def both_ways(cluster, prompt, max_tokens, **fields):
    """The text and the finish reason, which must be the same streamed and not."""
    (whole,) = cluster.complete(prompt, max_tokens, **fields)["choices"]
    parts = [event["choices"][0] for event in cluster.stream(prompt, max_tokens, **fields)]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [whole["finish_reason"]]
    return whole["text"], whole["finish_reason"]


def test_bad_requests_each_get_a_400_and_harm_no_stream(cluster):
    prompt = random_prompt(20, seed=501)
    expected = cluster.complete(prompt, 400)["choices"][0]["logprobs"]["token_logprobs"]
    stream = cluster.stream(prompt, 400)
    first = next(stream)
    assert wrongly_answered(cluster.http.post) == []
    assert [event["choices"][0]["logprobs"]["token_logprobs"][0] for event in (first, *stream)] == expected


def test_a_tiny_temperature_is_greedy_and_a_huge_top_k_is_off(cluster):
    assert tokens(cluster, "Hello", temperature=1e-40) == tokens(cluster, "Hello")
    seeded = {"temperature": 1, "seed": 3}
    assert tokens(cluster, "Hello", top_k=4_000_000_000, **seeded) == tokens(cluster, "Hello", **seeded)
    assert tokens(cluster, "Hello", min_p=1, **seeded) == tokens(cluster, "Hello") != tokens(cluster, "Hello", **seeded)


def test_max_tokens_one_gives_one_token(cluster):
    reply = cluster.complete("Hello", 1)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (1, "length")


def test_a_bias_that_forces_eos_gives_no_text_until_min_tokens_bars_it(cluster):
    forced = {"logit_bias": {EOS: 100}, "ignore_eos": False}
    assert both_ways(cluster, "Hello", 8, **forced) == ("", "stop")
    assert tokens(cluster, "Hello", min_tokens=3, **forced)[2:] == [tokens(cluster, "Hello")[2], EOS]


def test_a_stop_token_ends_the_choice(cluster):
    plain = tokens(cluster, "Hello")
    assert tokens(cluster, "Hello", stop_token_ids=[plain[3]]) == plain[: plain.index(plain[3]) + 1]


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 9}])
def test_penalties_pick_the_tokens_that_their_formulas_give(cluster, tiny_model, penalty):
    prompt, bias = random_prompt(20, seed=502), {50: 3, 51: 3}  # the bias makes repeats for the penalty to meet
    got = tokens(cluster, prompt, 24, logit_bias=bias, **penalty)
    assert got != tokens(cluster, prompt, 24, logit_bias=bias)
    rows = Oracle(tiny_model).model(torch.tensor([prompt + got])).logits[0, len(prompt) - 1 :]
    presence, frequency = penalty.get("presence_penalty", 0), penalty.get("frequency_penalty", 0)
    for place, token in enumerate(got):
        logits, scale = rows[place].tolist(), penalty.get("repetition_penalty", 1)
        for seen in {*prompt, *got[:place]}:
            count = got[:place].count(seen)
            logits[seen] = logits[seen] / scale if logits[seen] > 0 else logits[seen] * scale
            logits[seen] -= presence * bool(count) + frequency * count
        assert token == max(range(VOCAB_SIZE), key=lambda each: logits[each] + bias.get(each, 0))


def test_n_choices_differ_repeat_and_read_their_prompt_once(cluster):
    def computed():
        return [pipeline["prompt_tokens_computed"] for pipeline in cluster.state()["pipelines"]]

    prompt, before = random_prompt(70, seed=503), computed()
    first = cluster.complete(prompt, n=3, seed=1, temperature=1)
    assert computed() == [before[0] + 69, before[1] + 3]  # decode runs the last token, for each choice
    assert len({choice["text"] for choice in first["choices"]}) == 3
    assert (first["usage"]["prompt_tokens"], first["usage"]["completion_tokens"]) == (70, 24)
    assert cluster.complete(prompt, n=3, seed=1, temperature=1)["choices"] == first["choices"]


def test_a_batch_gives_what_its_prompts_give_alone(cluster):
    prompts = [random_prompt(length, seed=504) for length in (1, 17, 40)]
    batch = cluster.complete(prompts, echo=True)["choices"]
    assert [each | {"index": 0} for each in batch] == [cluster.complete(p, echo=True)["choices"][0] for p in prompts]


def test_a_stop_string_across_tokens_is_never_sent_and_held_text_is_flushed(cluster):
    spelled = {"regex": "12#QZ#34", "stop": "#QZ#"}  # no token of this vocabulary holds two of these characters
    assert both_ways(cluster, "Hello", 20, **spelled) == ("12", "stop")
    assert both_ways(cluster, "Hello", 5, **spelled) == ("12#QZ", "length")


def test_output_cut_inside_a_character_is_valid_utf8(cluster):
    assert both_ways(cluster, "Hello", 4, regex="é😀") == ("é\ufffd", "length")


@pytest.mark.parametrize("length", [1, 2, 17, 18, 50])
def test_echo_scores_as_lm_eval_needs_across_chunks_and_on_a_cached_prompt(cluster, tiny_model, length):
    prompt = random_prompt(length, seed=505)
    ask = {"echo": True, "top_k": 1, "temperature": 1, "logit_bias": {EOS: 100}, "ignore_eos": False}
    cold = cluster.complete([prompt], 1, **ask)["choices"]
    cluster.complete(prompt)
    assert cluster.complete([prompt], 1, **ask)["choices"] == cold
    values, tops = cold[0]["logprobs"]["token_logprobs"], cold[0]["logprobs"]["top_logprobs"]
    rows = Oracle(tiny_model).distributions(prompt)
    assert (values[0], tops[0]) == (None, None)
    assert values[1:] == pytest.approx(rows[range(length), [*prompt[1:], EOS]].tolist(), abs=1e-3)
    assert [max(top.values()) for top in tops[1:]] == pytest.approx(rows.amax(1).tolist(), abs=1e-3)
    assert cluster.complete(prompt, 0, echo=True)["choices"][0]["logprobs"]["token_logprobs"] == values[:-1]


def test_a_greedy_token_in_a_prompt_has_exactly_the_top_logprob(cluster):
    prompt = random_prompt(14, seed=506)
    logprobs = cluster.complete(prompt + tokens(cluster, prompt), 1, echo=True)["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"][14:] == [max(top.values()) for top in logprobs["top_logprobs"][14:]]
    assert all(map(math.isfinite, logprobs["token_logprobs"][1:]))


def test_a_prompt_is_cached_the_second_time_until_the_cache_is_flushed(cluster):
    def cached():
        return cluster.complete(random_prompt(160, seed=507), 1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached() == 0
    assert 0 < cached() <= 160
    cluster.assert_clean()
    post(cluster, "/flush_cache")
    assert cached() == 0


def test_two_live_requests_with_the_same_client_id_are_both_served(cluster):
    body = {"prompt": "Hello", "max_tokens": 200, "ignore_eos": True, "temperature": 0, "request_id": "same"}
    options = {"json": body | {"stream": True}, "headers": {"X-Request-Id": "same"}}
    with ThreadPoolExecutor() as threads:
        one, two = threads.map(lambda _: events_of(cluster.http.post(COMPLETIONS, **options)), range(2))
    assert one[0]["id"] != two[0]["id"]
    assert len(one) == 200 and [event["choices"] for event in one] == [event["choices"] for event in two]


def test_harmless_extras_change_nothing_and_the_log_names_the_request_but_not_its_text(cluster):
    reply = cluster.complete("Zanzibar", user="Zanzibar", metadata={"a": 1}, suffix=None, best_of=1)
    assert reply["choices"] == cluster.complete("Zanzibar")["choices"]
    wait_for(lambda: f"INFO {reply['id']} finished" in cluster.log, "the request's log line")
    assert "Zanzibar" not in cluster.log


def test_a_schema_closes_on_a_model_that_likes_blank_space(cluster):
    blanks = {token: 100 for blank in " \n\t\r" for token in ids(cluster, blank)}
    schema = {"properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
    text, finish = both_ways(cluster, "Hello", 40, guided_json=schema | {"type": "object"}, logit_bias=blanks)
    assert finish == "stop" and text in ('{"a": true}', '{"a": false}')


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_leaves_no_token_is_the_clients_fault(cluster, stream):
    body = {"prompt": "Hello", "regex": "12", "stop_token_ids": ids(cluster, "2"), "stream": stream}
    reply = cluster.http.post(COMPLETIONS, json=body)
    error = (events_of(reply)[-1] if stream else reply.json())["error"]
    assert (reply.status_code, error["type"]) == (200 if stream else 400, "invalid_request_error")
    assert "no token" in error["message"]


def test_generate_streams_what_completions_gives(cluster):
    prompt = random_prompt(20, seed=508)
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}}
    body |= {"stream": True, "lora_path": None, "return_routed_experts": False, "logprob_start_len": -1}
    events, expected = events_of(cluster.http.post("/generate", json=body)), tokens(cluster, prompt)
    assert [event["output_ids"] for event in events] == [expected[: count + 1] for count in range(8)]
    assert events[-1]["text"] == post(cluster, "/detokenize", tokens=expected)["prompt"]
    assert cluster.trace(events[-1]["meta_info"]["id"])["attempts"] == 1
    (state,) = cluster.get("/get_server_info")["internal_states"]
    assert [pipeline["role"] for pipeline in state["pipelines"]] == ["prefill", "decode"]


def test_a_reader_that_stops_reading_loses_its_request_and_stalls_nobody(cluster):
    body = {"prompt": "Hello", "n": 16, "max_tokens": 4000, "ignore_eos": True, "logprobs": limits.LOGPROBS}
    with cluster.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as reply:
        assert len(tokens(cluster, "Hello")) == 8
        cluster.assert_clean()
        *events, error, done = reply.read().strip().split(b"\n\n")
    assert b"too far behind" in error and done == b"data: [DONE]"
    assert len(events) < 16 * 4000


def test_generate_scores_new_tokens_after_the_temperature_and_the_prompt_before_it(cluster, tiny_model):
    prompt = random_prompt(12, seed=530)
    params = {"temperature": 0.3, "top_k": 5, "max_new_tokens": 6, "ignore_eos": True, "seed": 1}
    reply = post(
        cluster, "/generate", input_ids=prompt, sampling_params=params, return_logprob=True, logprob_start_len=1
    )
    meta, whole = reply["meta_info"], prompt + reply["output_ids"]
    expected = Oracle(tiny_model).distributions(whole)[:-1]
    expected = torch.cat([expected[:11], (expected[11:] / 0.3).log_softmax(1)])
    values = [value for value, _, _ in meta["input_token_logprobs"] + meta["output_token_logprobs"]]
    assert values == pytest.approx(expected[range(17), whole[1:]].tolist(), abs=2e-3)
