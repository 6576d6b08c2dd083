import asyncio
import re
from pathlib import Path

import pytest

from baton.common.grammar import pool
from baton.common.grammar.tiers import MIB, TIERS, pool_bytes
from baton.router.backend import OverloadedError, UnavailableError
from baton.router.grammars import grammar
from baton.router.grammars.grammar import GrammarChecker, from_regex
from baton.router.grammars.reply_grammar import forcing_grammar
from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.parsing.tools import Function
from tests.router.front.fake import allows
from tests.support.grammars import optional_properties


@pytest.mark.parametrize(
    ("regex", "good", "bad"),
    [
        (r"^\d{2}$", "42", "4७"),
        (r"[\w.]+", "a_1.", "é"),
        (r"[^\d]\D", "ab", "a1"),
        (r"\p{L}\p{Nd}", "é७", "7é"),
        (r"\\d/\/" + "\n", "\\d//\n", "\\7//\n"),
    ],
)
def test_a_regex_means_ascii_by_digit_and_word_unless_it_names_a_unicode_class(regex, good, bad):
    constraint = from_regex(regex, "regex")
    assert allows(constraint, good) and not allows(constraint, bad)


def test_decode_is_told_the_tier_that_the_check_needed(front):
    front.say("{}")
    front.post("/v1/completions", prompt="Hi", guided_json=optional_properties(3))
    front.post("/v1/completions", prompt="Hi", guided_json=optional_properties(2500))
    small, large = (prompt.sampling.grammar_tier for prompt in front.backend.prompts)
    assert small == 0 < large


def test_workers_that_cannot_start_are_not_the_clients_fault(monkeypatch):
    def no_processes(_):
        raise BlockingIOError("Resource temporarily unavailable")

    monkeypatch.setattr(pool, "ForkServer", no_processes)
    with pytest.raises(RequestError, match="cannot run grammars") as raised:
        asyncio.run(GrammarChecker().check(from_regex("a", "regex")))
    assert raised.value.status == 500


def test_large_grammars_that_wait_are_bounded_in_number_and_time_and_leave_room_for_small_ones(monkeypatch):
    monkeypatch.setattr(grammar, "_PENDING_GRAMMARS", 2)
    large = [grammar.from_schema(optional_properties(10_000, prefix), "schema") for prefix in "abc"]

    async def flood(checker):
        waiting = [asyncio.create_task(checker.check(large[number])) for number in (0, 1, 0)]
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError):
            await checker.check(large[2])
        assert await checker.check(from_regex("a", "regex")) == 0
        assert all(task.cancel() for task in waiting)
        await asyncio.wait(waiting)
        monkeypatch.setattr(grammar, "_CHECK_SECONDS", 0.01)
        with pytest.raises(UnavailableError):
            await checker.check(large[2])

    asyncio.run(flood(GrammarChecker()))


def test_a_schema_that_is_too_large_is_refused_before_any_work_on_it(monkeypatch):
    monkeypatch.setattr(grammar, "enforceable", None)
    half = {"description": "a" * (limits.GRAMMAR_BYTES // 2)}
    with pytest.raises(RequestError, match="larger than"):
        grammar.from_schema({"anyOf": [half, half]}, "schema")
    with pytest.raises(RequestError, match="larger than"):
        forcing_grammar([Function("f", parameters=half), Function("g", parameters=half)], named=False, parallel=False)


def test_the_manual_states_the_tiers():
    manual = (Path(__file__).parents[3] / "docs/reference/limits.md").read_text()
    assert re.findall(r"(?m)^\| \d \|.*", manual) == [
        f"| {number} | {tier.cpu_seconds:g} s | {tier.memory_bytes // MIB} MiB | {tier.niceness} "
        f"| {tier.frozen_seconds:,g} s |"
        for number, tier in enumerate(TIERS)
    ]
    assert f"{pool_bytes(0) // MIB} MiB" in manual
