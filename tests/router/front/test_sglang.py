import base64
from array import array

import pytest

from baton.router.dispatch.holding import ABORTED
from baton.router.front import routed_experts
from benchmarks.harness.checkpoints import EOS
from tests.router.front.fake import experts_of, score


def test_events_are_cumulative_and_the_last_is_the_whole_reply(front):
    front.backend.script, front.backend.cached_tokens = front.ids("XYZW"), 1
    body = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 3, "temperature": 0.0, "ignore_eos": True}}
    body |= {"lora_path": None, "return_logprob": False, "return_routed_experts": False, "logprob_start_len": -1}
    events, whole = front.stream("/generate", **body), front.post("/generate", **body)
    assert [event["text"] for event in events] == ["X", "XY", "XYZ"]
    assert [event["output_ids"] for event in events] == [front.ids(text) for text in ("X", "XY", "XYZ")]
    assert [event["meta_info"]["completion_tokens"] for event in events] == [1, 2, 3]
    assert [reply["meta_info"].pop("id") for reply in (events[-1], whole)] == [
        prompt.call_id for prompt in front.backend.prompts
    ]
    assert events[-1] == whole
    assert whole["meta_info"] == {
        "weight_version": None,
        "weight_versions": [{"version": None, "start": 0, "end": 3}],
        "finish_reason": {"type": "length", "length": 3},
        "prompt_tokens": 2,
        "completion_tokens": 3,
        "cached_tokens": 1,
    }


def test_a_batch_is_a_list_and_names_what_stopped_each_choice(front):
    replies = front.post("/generate", text=["Hi"], sampling_params={"sampling_seed": 3, "min_new_tokens": 2})
    assert [reply["meta_info"]["finish_reason"] for reply in replies] == [{"type": "stop", "matched": EOS}]
    assert (front.backend.prompts[0].sampling.seed, front.backend.prompts[0].sampling.min_tokens) == (3, 2)


def test_logprobs_cover_the_prompt_from_the_given_place(front):
    front.backend.script = [EOS]
    body = {"input_ids": [5, 6, 7], "return_logprob": True, "top_logprobs_num": 1}
    entries = {token: [score(token, 0).value, token, None] for token in (6, 7, EOS)}
    meta = front.post("/generate", **body, logprob_start_len=0)["meta_info"]
    assert meta["input_token_logprobs"] == [[None, 5, None], entries[6], entries[7]]
    assert (meta["output_token_logprobs"], meta["output_top_logprobs"]) == ([entries[EOS]], [[entries[EOS]]])
    assert front.post("/generate", **body, logprob_start_len=2)["meta_info"]["input_token_logprobs"] == [entries[7]]
    assert front.post("/generate", **body)["meta_info"]["input_token_logprobs"] == []


@pytest.mark.parametrize("start", [0, 2, 6])
@pytest.mark.parametrize("new_tokens", [0, 1, 3])
def test_routed_experts_are_int32_for_every_token_but_the_last(front, monkeypatch, start, new_tokens):
    monkeypatch.setattr(routed_experts, "_BYTES_AT_ONCE", 6)
    prompt, params = [5, 6, 7, 8, 9], {"max_new_tokens": new_tokens, "n": 2}
    body = {"input_ids": prompt, "sampling_params": params, "return_routed_experts": True}
    events = front.stream("/generate", **body, routed_experts_start_len=start)
    last_events = [each for each in events if "routed_experts" in each["meta_info"]]
    assert len(last_events) == 2
    for reply in last_events + front.post("/generate", **body, routed_experts_start_len=start):
        routed = array("i", base64.b64decode(reply["meta_info"]["routed_experts"]))
        assert routed == experts_of((prompt + reply["output_ids"])[start:-1])


def test_an_aborted_request_has_the_experts_of_all_its_tokens_or_no_such_field(front):
    body = {"input_ids": [5, 6, 7], "return_routed_experts": True}
    front.backend.script = [40, 41, ABORTED]
    routed = front.post("/generate", **body)["meta_info"]["routed_experts"]
    assert list(array("i", base64.b64decode(routed))) == list(experts_of([5, 6, 7, 40]))
    front.backend.script = [ABORTED]
    assert "routed_experts" not in front.post("/generate", **body)["meta_info"]


def test_a_dense_model_refuses_to_return_experts(front, monkeypatch):
    monkeypatch.setattr(front.service, "_routed_row_bytes", 0)
    reply = front.http.post("/generate", json={"text": "Hi", "return_routed_experts": True})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "return_routed_experts")


def test_only_generate_asks_for_logprobs_after_the_temperature(front):
    front.post("/generate", text="Hi", return_logprob=True, sampling_params={"temperature": 0.3})
    front.post("/v1/completions", prompt="Hi", logprobs=0, temperature=0.3)
    assert [prompt.sampling.processed_logprobs for prompt in front.backend.prompts] == [True, False]
