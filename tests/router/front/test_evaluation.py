"""The fields and routes that evaluation and RL clients of vLLM and SGLang use."""

import pytest

from baton.router.intake import limits
from tests.router.front.fake import allows, score

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BODIES = {COMPLETIONS: {"prompt": "Hello there"}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}}

both_routes = pytest.mark.parametrize("path", BODIES)


@both_routes
@pytest.mark.parametrize("alternatives", [0, 2])
def test_prompt_logprobs_have_vllms_shape_streamed_and_not(front, path, alternatives):
    body = BODIES[path] | {"prompt_logprobs": alternatives}
    for reply in (front.post(path, **body), front.stream(path, **body)[0]):
        first, *scores = (reply if path == CHAT else reply["choices"][0])["prompt_logprobs"]
        assert first is None
        for token, by_id in zip(front.backend.prompts[-1].tokens[1:], scores, strict=True):
            label, rank = front.service.tokenizer.label(token), 1 if alternatives else None
            assert by_id[str(token)] == {"logprob": score(token, 0).value, "rank": rank, "decoded_token": label}
            assert len(by_id) == max(alternatives, 1)


def test_echo_and_prompt_logprobs_each_get_their_own_number_of_alternatives(front):
    (choice,) = front.post(COMPLETIONS, prompt=[40, 41], echo=True, logprobs=1, prompt_logprobs=3)["choices"]
    assert (len(choice["logprobs"]["top_logprobs"][1]), len(choice["prompt_logprobs"][1])) == (1, 3)
    (choice,) = front.post(COMPLETIONS, prompt=[40, 41], logprobs=1, prompt_logprobs=3)["choices"]
    assert len(choice["logprobs"]["tokens"]) == len(front.backend.script)


def test_tokens_can_be_named_by_their_ids(front):
    ids = [f"token_id:{token}" for token in front.backend.script]
    reply = front.post(COMPLETIONS, **BODIES[COMPLETIONS], logprobs=1, return_tokens_as_token_ids=True)
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs["tokens"] == [name for top in logprobs["top_logprobs"] for name in top] == ids
    reply = front.post(CHAT, **BODIES[CHAT], logprobs=True, return_tokens_as_token_ids=True)
    assert [entry["token"] for entry in reply["choices"][0]["logprobs"]["content"]] == ids


@both_routes
def test_continuous_usage_counts_each_choices_tokens_so_far(front, path):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last = front.stream(path, **BODIES[path], n=2, stream_options=options)
    for index in range(2):
        counts = [event["usage"]["completion_tokens"] for event in events if event["choices"][0]["index"] == index]
        assert counts == [1, 2, 3, 4]
    assert last["usage"]["completion_tokens"] == 8


def test_each_prompt_of_generate_may_have_its_own_parameters(front):
    front.say("abc")
    own = [{"max_new_tokens": 1, "temperature": 0}, {"stop": "c", "sampling_seed": 7}, {"regex": "abc"}]
    own = [params | {"n": 2} for params in own]
    replies = front.post("/generate", text=["x", "y", "z"], sampling_params=own, priority=3)
    assert [reply["text"] for reply in replies] == ["a", "a", "ab", "ab", "abc", "abc"]
    first, second, third = (prompt.sampling for prompt in front.backend.prompts)
    assert (first.temperature, second.temperature, second.seed, second.grammar) == (0, 1, 7, None)
    assert allows(third.grammar, "abc") and {prompt.priority for prompt in front.backend.prompts} == {3}
    broken = {"text": ["x", "y"], "sampling_params": [{}, {"regex": "("}]}
    assert front.http.post("/generate", json=broken).status_code == 400


def test_a_schema_that_every_prompt_repeats_counts_once_towards_the_limit(front):
    own = {"json_schema": {"description": "a" * (limits.GRAMMAR_BYTES // 2)}}
    assert len(front.post("/generate", text=["x"] * 3, sampling_params=[own] * 3)) == 3


def test_top_p_0_is_greedy(front):
    front.post(COMPLETIONS, prompt="Hi", top_p=0, model="default")
    assert front.backend.prompts[0].sampling.temperature == 0


def test_a_probe_does_not_wait_for_a_trainers_pause_to_end(front):
    front.backend.holds_calls = True
    status = front.http.get("/health_generate").status_code
    front.backend.holds_calls = False
    assert (status, front.backend.prompts) == (200, [])


def test_the_small_routes_answer(front):
    assert front.http.get("/version").json() == {"version": front.app.version}
    assert front.http.post("/reset_prefix_cache").is_success and front.backend.flushes == 1
    assert front.http.get("/health_generate").is_success and len(front.backend.prompts) == 1
    probes = [("HEAD", "/health"), ("HEAD", "/ready"), ("GET", "/ping"), ("POST", "/ping")]
    assert [front.http.request(*probe).status_code for probe in probes] == [200] * 4
    front.backend.ready = False
    assert [front.http.request(*probe).status_code for probe in probes] == [200, 503, 503, 503]


@pytest.mark.parametrize(
    ("stop", "text", "expected"),
    [
        ("<|im_start|>", "a<|im_start|>b", "a"),
        ("\n<|im_start|>user", "a\n<|im_start|>b\n<|im_start|>user c", "a\nb"),
        ("<|im_start|>", ["a<|im_", "start|>b"], "a"),
    ],
)
def test_a_stop_string_may_hold_a_special_token(front, stop, text, expected):
    front.backend.script = [
        token for piece in ([text] if isinstance(text, str) else text) for token in front.ids(piece)
    ]
    reply = front.post("/generate", text="Hi", sampling_params={"stop": stop})
    assert (reply["text"], reply["meta_info"]["finish_reason"]["matched"]) == (expected, stop)
