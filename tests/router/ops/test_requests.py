import random
from itertools import pairwise

import pytest

from baton.common import messages as m
from baton.router.dispatch.traces import MAX_TIMELINE_MARKS, Trace
from baton.router.intake.errors import RequestError
from baton.router.ops import phases
from baton.router.ops.verdict import verdict
from tests.router.ops.stories import EPOCH, Story

EVENTS = ("waiting", "granted", "admitted", "reading", "computed", "committed", "fetched", "lost", "closed")


def test_overlapping_stages_count_once_and_a_hidden_transfer_not_at_all(story):
    story.read_prompt()
    story.token(6, "length")
    detail = story.detail()
    assert story.phases() == {"queue": 1, "prefill": 3.5, "transfer": 0.5, "decode": 1}
    assert detail["verdict"] == "Mostly prefill: 3.50 s of 6.00 s, reading 33 prompt tokens, none cached."
    assert (detail["attempts"], detail["outcome"], detail["first_token_seconds"]) == (1, "length", 5)
    assert detail["chunks"] == [{"start": at, "end": at + 16, "computed_by": "prefill-0"} for at in (0, 16)]
    transfers = [(mark["time"], mark["until"]) for mark in detail["timeline"] if mark["event"] == "transfer"]
    assert transfers == [(3, 3.25), (4, 4.5)]


def test_the_wait_for_a_resume_point_is_transfer(story):
    story.grant(1)
    story.wait(1, "prefill-0", None)
    story.tell(2, "decode-0", m.Committed, 0, 32, "prefill-0", (), ((EPOCH + 1, EPOCH + 2),), False)
    story.tell(9, "decode-0", m.Resumable, 32)
    story.token(10, "length")
    assert story.phases() == {"queue": 1, "prefill": 2, "transfer": 7}
    assert story.detail()["verdict"].startswith("Mostly transfer")


def test_a_long_answer_still_says_where_the_first_token_went(story):
    story.read_prompt()
    story.token(20, "stop")
    assert story.detail()["verdict"] == (
        "Mostly decode: 15.0 s of 20.0 s, writing 2 tokens. The first token took 5.00 s, 3.50 s in prefill."
    )


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("prefill", "waiting for prefill, which was busy with other prompts"),
        ("decode_memory", "waiting for room in decode's KV pool"),
        ("link", "waiting for a link that could take no more KV"),
        ("down", "waiting for a pipeline that was down"),
        ("queue", "waiting for its turn"),
        ("retry", "waiting for its turn to retry after failures"),
    ],
)
def test_a_wait_for_a_grant_is_charged_to_its_real_cause(story, cause, words):
    story.mark(0, "waiting", "decode-0", cause=cause)
    assert story.detail(2)["verdict"] == f"Mostly queue: 2.00 s of 2.00 s so far, {words}."
    story.grant(9)
    story.chunk(0, 32, [(9, 10)], 10)
    story.token(10)
    assert (story.waits(10), story.detail(10)["verdict"]) == (
        {cause: 9},
        f"Mostly queue: 9.00 s of 10.0 s so far, {words}.",
    )
    assert story.detail(99)["verdict"].endswith(f"The first token took 10.0 s, 9.00 s {words}.")


def test_each_wait_lasts_until_the_next_mark_and_a_pause_between_chunks_is_prefills(story):
    story.mark(0, "waiting", "decode-0", cause="decode_memory")
    story.grant(1)
    story.chunk(0, 8, [(1, 2)], 2)
    story.chunk(8, 16, [(4, 5)], 5)
    story.mark(5, "waiting", cause="link")
    story.chunk(16, 32, [(11, 12)], 12)
    story.token(12, "length")
    assert story.waits() == {"decode_memory": 1, "prefill": 2, "link": 6}
    assert story.detail()["verdict"].startswith("Mostly queue: 9.00 s of 12.0 s, 6.00 s of it waiting for a link")


def test_a_prompt_that_is_being_computed_is_not_in_the_queue(story):
    story.grant(1)
    story.mark(2, "reading")
    assert story.phases(5) == {"queue": 2, "prefill": 3}
    assert story.detail(5)["verdict"].endswith("so far, reading 0 of 33 prompt tokens, none cached.")
    story.chunk(0, 16, [(2, 6)], 6)
    assert story.phases(9) == {"queue": 2, "prefill": 7}
    story.mark(6, "waiting", cause="link")
    assert (story.phases(12)["queue"], story.waits(12)["link"]) == (8, 6)


def test_an_aborted_request_says_so_and_counts_only_the_tokens_that_were_read(story):
    story.grant(0, cached=8)
    story.chunk(0, 8, (), 0)
    story.chunk(8, 16, [(0, 2)], 2)
    story.abort(3)
    assert story.detail()["verdict"] == (
        "Mostly prefill: 3.00 s of 3.00 s, reading 8 of 25 prompt tokens (8 more were cached)."
        " Its client aborted it before its first token."
    )
    assert story.detail()["timeline"][-1] == {"time": 3, "event": "ended", "pipeline": None, "outcome": "aborted"}


def test_a_crash_is_mentioned_even_if_it_cost_little_and_redone_chunks_get_new_numbers(story):
    story.read_prompt()
    story.down(5, "decode-0")
    story.up("decode-0")
    story.grant(5, cached=32)
    story.chunk(0, 33, (), 6)
    story.token(60)
    story.dispatcher.fail("cmpl-a", m.Error("internal", "no"), EPOCH + 60)
    detail = story.detail()
    assert detail["verdict"].startswith("Mostly decode")
    assert detail["verdict"].endswith(
        "On the way, decode-0 crashed. It ended in an error before its answer was complete."
    )
    numbers = {event: [] for event in ("computed", "transfer", "committed")}
    for mark in detail["timeline"]:
        numbers.get(mark["event"], []).append(mark.get("chunk"))
    assert numbers == {"computed": [1, 1, 2, 2], "transfer": [1, 2, 3], "committed": [1, 2, 3]}


def test_a_request_is_found_by_its_short_id_unless_two_share_it():
    story = Story()
    for name in ("cmpl-0123456789", "cmpl-abcdefgh1", "chatcmpl-abcdefgh2"):
        story.arrive(0, name)
        story.abort(1)
    assert story.detail(name="01234567")["id"] == "cmpl-0123456789"
    with pytest.raises(RequestError, match="cmpl-abcdefgh1, chatcmpl-abcdefgh2"):
        story.detail(name="abcdefgh")


def test_what_prefill_had_cached_is_only_transferred(story):
    story.grant(1, cached=32)
    story.chunk(0, 32, (), 4)
    story.token(4.5, "length")
    assert story.phases() == {"queue": 1, "transfer": 3, "prefill": 0.5}
    assert story.detail()["verdict"].startswith("Mostly transfer")


def test_a_fetch_from_decode_is_transfer(story):
    story.grant(1, start=16)
    story.tell(3, "prefill-0", m.Committed, 0, 16, "decode-0")
    story.chunk(16, 32, [(3, 4)], 4)
    story.token(4, "length")
    assert story.phases() == {"queue": 1, "transfer": 2, "prefill": 1}


def test_a_prompt_that_decode_reads_has_no_transfer(story):
    story.grant(1, remote=False)
    story.chunk(0, 32, [(1, 3)], 3.5, source="decode-0")
    story.token(3.5, "length")
    assert "transfer" not in story.phases()
    assert "transfer" not in {mark["event"] for mark in story.detail()["timeline"]}


def test_a_frozen_prefill_costs_from_its_last_sign_of_life_to_the_next_new_chunk(story):
    story.grant(0)
    story.chunk(0, 16, [(0, 1)], 1)
    story.down(31, "prefill-0")
    story.up("prefill-0")
    story.grant(40, start=16)
    story.tell(41, "prefill-0", m.Committed, 0, 16, "decode-0")
    story.chunk(16, 32, [(41, 42)], 42)
    story.token(42, "length")
    assert story.phases() == {"prefill": 2, "retry": 40}
    assert story.detail()["verdict"].endswith("recovering after prefill-0 crashed (2 attempts).")


def test_a_wait_at_a_frozen_prefill_is_not_blamed_on_other_prompts(story):
    story.grant(1)
    story.down(31, "prefill-0")
    assert story.phases(40) == {"queue": 1, "retry": 39}


def test_a_frozen_decode_costs_from_the_last_token(story):
    story.read_prompt()
    story.token(6)
    story.down(36, "decode-0")
    story.up("decode-0")
    story.grant(40, cached=32)
    story.chunk(0, 32, (), 41)
    story.token(42, "length")
    assert (story.phases()["retry"], story.phases()["decode"]) == (35, 2)


def test_a_preemption_lasts_until_the_stream_can_go_on(story):
    story.read_prompt()
    story.tell(5, "decode-0", m.Closed, "preempted")
    assert story.phases(8)["preemption"] == 3
    story.grant(15, start=32, remote=False)
    story.chunk(32, 33, [(15, 16)], 16, source="decode-0")
    story.token(17, "length")
    assert story.phases() == {"queue": 1, "prefill": 3.5, "transfer": 0.5, "preemption": 11, "decode": 1}
    assert story.detail()["verdict"].endswith("after 1 preemption for lack of blocks on decode-0.")


def test_chunks_beyond_the_timelines_limit_are_not_taken_for_a_queue():
    story = Story()
    story.arrive(0, prompts=[MAX_TIMELINE_MARKS + 1])
    story.grant(0)
    for at in range(MAX_TIMELINE_MARKS):
        story.chunk(at, at + 1, [(at, at + 1)], at + 1)
    story.token(MAX_TIMELINE_MARKS, "length")
    assert story.detail()["timeline_truncated"]
    assert story.phases() == {"prefill": MAX_TIMELINE_MARKS}


@pytest.mark.parametrize("seed", range(4))
def test_phases_tile_a_life_whatever_the_clocks_say(seed):
    draw = random.Random(seed)
    for _ in range(200):
        trace = Trace("id", 33, 0.0, ended=draw.choice([None, draw.uniform(-1, 10)]))
        if draw.random() < 0.7:
            trace.first_token, trace.last_token = draw.uniform(-1, 11), draw.uniform(-1, 11)
        for _ in range(draw.randrange(12)):
            event = draw.choice(EVENTS)
            start = draw.choice([0, 16])
            details = {"start": start, "end": start + 16, "cached": draw.choice([0, 16]), "until": draw.uniform(-2, 12)}
            details |= {"cause": draw.choice(phases.CAUSES), "crashed": draw.random() < 0.5}
            last_token = draw.choice([None, draw.uniform(-1, 11)])
            trace.mark(draw.uniform(-2, 12), event, draw.choice("pd"), last_token=last_token, **details)
        course = phases.course(trace, 10)
        assert all(span.time < span.until for span in course)
        for one, other in pairwise(course):
            assert one.until == other.time
            assert (one.phase, one.cause) != (other.phase, other.cause)
        queued = phases.seconds_by_phase(course)["queue"]
        assert sum(phases.seconds_by_cause(course).values()) == pytest.approx(queued)
        assert verdict(trace, course).endswith(".")
        assert sum(phases.seconds_by_phase(course).values()) == pytest.approx(phases.end_time(trace, 10))


def test_a_batch_is_listed_once_by_its_slowest_prompt():
    story = Story()
    story.arrive(0, prompts=[3, 5, 4])
    for choice, end in zip(story.choices, (1, 9, 2), strict=True):
        story.choice = choice
        story.grant(0, remote=False)
        story.token(end, "length")
    [row] = story.requests.listing("newest", 50, EPOCH + 100)
    assert (row["prompts"], row["index"], row["seconds"]) == (3, 1, 9)
    assert [story.detail(index=index)["prompt_tokens"] for index in range(3)] == [3, 5, 4]
    with pytest.raises(RequestError, match="index 2"):
        story.detail(index=3)


def test_the_listing_is_ordered_and_follows_running_requests():
    story = Story()
    for name, arrived, ended in (("a", 0, 1), ("b", 2, 9), ("c", 10, None)):
        story.arrive(arrived, name)
        if ended:
            story.dispatcher.abort(name, None, None, EPOCH + ended)

    def listed(order, limit, time):
        return [(row["id"], row["seconds"]) for row in story.requests.listing(order, limit, EPOCH + time)]

    assert listed("newest", 2, 12) == [("c", 2), ("b", 7)]
    assert listed("slowest", 3, 13) == [("b", 7), ("c", 3), ("a", 1)]
