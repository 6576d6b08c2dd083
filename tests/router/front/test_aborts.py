"""What each dialect says of a call that a trainer has aborted, or paused across a change of weights."""

import pytest

from baton.router.dispatch.holding import ABORTED
from benchmarks.harness.checkpoints import EOS

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def aborted(front):
    front.backend.script = [*front.ids("XY"), ABORTED]
    return front


def test_generate_returns_the_tokens_so_far_with_the_text_that_a_stop_string_held_back(aborted):
    reply = aborted.post("/generate", text="Hi", rid="mine", return_logprob=True, sampling_params={"stop": "YZ"})
    meta = reply["meta_info"]
    assert (reply["text"], reply["output_ids"], meta["finish_reason"]["type"]) == ("XY", aborted.ids("XY"), "abort")
    assert (meta["id"], aborted.backend.prompts[0].rid, len(meta["output_token_logprobs"])) == ("mine", "mine", 2)


def test_the_other_dialects_keep_the_tokens_so_far_and_do_not_call_the_reply_complete(aborted):
    (choice,) = aborted.post("/v1/chat/completions", messages=MESSAGES, return_token_ids=True)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("XY", "abort")
    assert choice["token_ids"] == aborted.ids("XY")
    assert aborted.stream("/v1/completions", prompt="Hi")[-1]["choices"][0]["finish_reason"] == "abort"
    assert aborted.post("/v1/messages", model="tiny", messages=MESSAGES, max_tokens=9)["stop_reason"] == "pause_turn"
    assert aborted.post("/v1/responses", input="Hi")["status"] == "incomplete"


def test_a_call_that_is_aborted_before_its_prompt_is_scored_has_no_tokens(front):
    front.backend.script = [ABORTED]
    reply = front.post("/generate", text="Hi", return_logprob=True, logprob_start_len=0)
    assert (reply["output_ids"], reply["meta_info"]["input_token_logprobs"]) == ([], [])
    choices = front.post("/v1/completions", prompt="Hi", n=2, prompt_logprobs=1, echo=True, logprobs=1)["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["abort", "abort"]


def test_a_reply_says_which_version_drew_which_tokens(front):
    front.backend.script = ["1", 40, 41, "2", 42, EOS]
    spans = [{"version": "1", "start": 0, "end": 2}, {"version": "2", "start": 2, "end": 4}]
    metas = [event["meta_info"] for event in front.stream("/generate", text="Hi")]
    assert [meta["weight_version"] for meta in metas] == ["1", "1", "2", "2"]
    assert (metas[0]["weight_versions"], metas[-1]["weight_versions"]) == ([{**spans[0], "end": 1}], spans)
    assert front.post("/v1/chat/completions", messages=MESSAGES)["choices"][0]["weight_versions"] == spans
    assert front.stream("/v1/completions", prompt="Hi")[-1]["choices"][0]["weight_versions"] == spans


def test_a_batch_takes_a_rid_for_each_prompt(front):
    replies = front.post("/generate", text=["A", "B"], rid=["a", "b"])
    assert [reply["meta_info"]["id"] for reply in replies] == ["a", "b"]
    assert front.http.post("/generate", json={"text": ["A", "B"], "rid": ["a"]}).status_code == 400
