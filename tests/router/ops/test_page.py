"""The page on a scripted backend, which can say and suffer things that a real one will not on demand."""

import pytest

from baton.common.messages import Error
from baton.router.backend import OverloadedError
from baton.router.dispatch.fleet import Versions
from baton.router.intake.keys import Keys
from baton.router.membership import Decision, Desired
from tests.router.front.fake import until
from tests.router.ops.browser import chromium
from tests.router.ops.stories import Story, add_peer

MARKUP = "<img src=x onerror='document.title=1'><b>&amp;</b>"
IDLE = "!document.getElementById('send').disabled"
DRAFT = "document.getElementById('message').value"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, front):
    browser.open(f"http://127.0.0.1:{front.port}/")
    browser.until("document.activeElement.id === 'key'")
    yield browser
    assert not browser.faults


def test_the_page_asks_for_the_key_until_it_gets_the_right_one(page, front):
    page.enter("wrong")
    page.shows("#key-label", "refused")
    page.enter(front.key)
    page.shows("#model", "tiny")
    assert page.evaluate("document.getElementById('key-form').hidden")
    assert not any(front.key in url for url in page.urls)


def test_the_page_asks_for_the_admin_key_in_its_own_words(page, front):
    page.enter(front.key)
    page.shows("#model", "tiny")
    front.service.keys = Keys((front.key,), ("admin",))
    page.shows("#key-label", "needs the server's admin key")
    page.shows("#offline", "admin key")
    assert not any(word in page.texts("body")[0] for word in ("Authorization", "Bearer"))
    page.enter("admin")
    page.until("document.getElementById('offline').hidden")
    front.say("Hello there")
    page.enter("Hi", into="#message")
    page.shows(".assistant", "Hello there")


def test_the_whole_cluster_is_shown_and_another_routers_request_is_found_by_its_clients_id(page, front):
    Story(front.cluster)
    theirs = Story(add_peer(front))
    theirs.arrive(0, "cmpl-theirs")
    theirs.choice.trace.client_request_id = f"100% {MARKUP}"
    front.cluster.routers[2] = "silent:8000"
    front.cluster.models = {"0123456789": ("org/first", "v1"), "abcdefghij": (MARKUP, None)}
    front.cluster.dispatcher.fleet.versions = Versions("0123456789")
    front.cluster.pipeline_infos["decode-0"].version = "0123456789"
    front.cluster.desired = Desired("abcdefghij", {"prefill": 2, "decode": 1}, frozenset({"decode-0"}))
    front.cluster.waiting_for = [f"room for {MARKUP}"]
    page.enter(front.key)
    page.shows("#pipelines", "version 01234567")
    wanted = "2 prefill and 1 decode, on version abcdefgh · retiring decode-0"
    assert page.texts("#wanted li") == [wanted, f"Waiting for room for {MARKUP}"]
    assert page.texts("#versions li > *") == [
        *("01234567", "org/first at v1", "serving", "on decode-0"),
        *("abcdefgh", MARKUP, "not serving", "on no pipeline"),
    ]
    assert page.texts("#routers li > :not(code)")[2:] == ["router 1", "1 queued · 0 running", "router 2", "no answer"]

    front.http.post("/v1/completions", json={"prompt": ""}, headers={"X-Request-Id": "empty"})
    page.enter("empty", into="#find-id")
    page.shows("#verdict", "refused with 400: prompt must not be empty")
    page.evaluate("document.getElementById('find-id').select()")
    page.enter(f"100% {MARKUP}")
    page.shows("#origin", f"router 1 · X-Request-Id 100% {MARKUP}")
    assert page.texts("#request-id") == ["cmpl-theirs"]


def test_the_autoscalers_decisions_are_shown_newest_first(page, front):
    front.cluster.decisions = [Decision(0, 1, 2, "older"), Decision(60, 3, 2, MARKUP)]
    page.enter(front.key)
    page.shows("#decisions", "older")
    assert page.texts("#decisions li > :not(.muted)") == [
        "3 prefill · 2 decode",
        MARKUP,
        "1 prefill · 2 decode",
        "older",
    ]


def test_on_a_phone_a_requests_link_opens_at_its_timeline_and_the_chat_stays_put(browser, front):
    story = Story(front.cluster)
    story.arrive(0, "cmpl-0123456789", prompts=[33] * 8)
    story.read_prompt()
    story.abort(9)
    front.service.keys = Keys()
    browser.open(f"http://127.0.0.1:{front.port}/#cmpl-0123456789", size=(320, 640))
    browser.shows("#pipelines", "decode-0")
    browser.until("scrollY > 0")
    assert 0 <= browser.box("#verdict")["top"] < browser.box("#verdict")["bottom"] <= 640
    assert 0 <= browser.box("#request-rows a")["left"] < browser.box("#request-rows tr")["right"] <= 320
    assert browser.evaluate("document.documentElement.scrollWidth") <= 320

    browser.evaluate("scrollTo(0, 0)")
    front.say("Hello there")
    browser.enter("Hi", into="#message")
    browser.shows("#verdict", "No running or recent request")  # the scripted backend keeps no trace
    assert browser.evaluate("scrollY") == 0
    assert not browser.faults


def test_text_stays_text_and_a_chat_remembers_only_what_was_answered(page, front):
    page.enter(front.key)
    front.say(MARKUP)
    page.enter(MARKUP, into="#message")
    page.shows(".assistant", MARKUP)
    page.until(IDLE)

    front.backend.refusal = OverloadedError(MARKUP)
    page.enter("second", into="#message")
    page.shows("#messages .error", MARKUP)
    assert page.evaluate("document.getElementById('message').value") == "second"

    front.backend.refusal, front.backend.script = None, front.ids("and then")  # with no end
    page.press("Enter")
    page.shows(".assistant", "and then")
    assert (front.prompt.count(MARKUP), front.prompt.count("second")) == (2, 1)
    page.press("Tab")
    page.press("Enter")
    until(lambda: not front.backend.live)
    page.until(IDLE)

    assert page.texts("#messages .user") == [MARKUP, "second"]
    assert page.evaluate("document.querySelectorAll('img, b').length") == 0
    assert not page.faults
    assert page.evaluate("try { document.body.innerHTML = '<b>'; } catch (error) { error.name; }") == "TypeError"
    page.events.clear()  # of that last breach


def test_a_retry_a_batch_and_a_forgotten_request_are_shown(page, front):
    story = Story(front.cluster)
    story.arrive(0, prompts=[3, 33])
    story.grant(0, remote=False)
    story.token(1, "length")
    story.choice = story.choices[1]
    story.grant(0)
    story.down(9, "prefill-0")
    story.up("prefill-0")
    story.grant(9)
    story.chunk(0, 32, [(9, 9.5)], 10)
    story.token(10, "length")
    page.enter(front.key)
    page.shows("#verdict", "Mostly retry")
    assert "attempts closed" in page.texts("#lanes > span")
    assert page.texts("#request-rows a") == ["a ×2"]  # noqa: RUF001
    page.evaluate("document.getElementById('prompt-index').select()")
    page.enter("0", into="#prompt-index")
    page.shows("#verdict", "reading 3 prompt tokens")
    page.enter("a ×2", into="#find-id")  # noqa: RUF001
    page.shows("#verdict", "Mostly retry")
    page.evaluate("document.getElementById('find-id').select()")
    page.enter("cmpl-gone", into="#find-id")
    page.shows("#verdict", "No running or recent request")


def test_the_page_shows_a_pipelines_problem_and_the_role_that_requests_wait_for(page, front):
    story = Story(front.cluster)
    story.arrive(0)
    story.wait(0, "decode-0", "prefill")
    story.down(1, "prefill-0")
    front.cluster.pipeline_infos["prefill-0"].problem = MARKUP
    story.status("decode-0", draft_tokens=1000, accepted_draft_tokens=10)
    page.enter(front.key)
    page.shows("#pipelines .problem", MARKUP)
    story.status("decode-0", draft_tokens=1040, accepted_draft_tokens=40)
    page.shows("#pipelines", "75% of 40 drafted tokens accepted in the last minute")
    page.shows("#counts", "1 waiting for prefill")
    page.shows("#verdict", "waiting for a pipeline that was down")


def test_stop_keeps_the_prompt_and_a_double_click_does_no_harm(page, front):
    page.enter(front.key)
    front.backend.script = []  # no token ever comes
    page.evaluate(f"{DRAFT} = 'first'")
    page.click("#send", times=2)
    until(lambda: front.backend.live)
    assert not page.evaluate(IDLE)
    page.click("#stop", times=2)
    page.shows(".note", "Stopped before any answer")
    assert (page.evaluate(DRAFT), page.evaluate(IDLE), len(front.backend.prompts)) == ("first", True, 1)

    page.click("#send")
    page.evaluate(f"{DRAFT} = 'a draft'")
    page.click("#stop")
    page.until(IDLE)
    assert (page.evaluate(DRAFT), page.texts("#messages .user")) == ("a draft", ["first", "first"])


def test_an_answer_that_is_stopped_or_cut_is_marked(page, front):
    page.enter(front.key)
    front.backend.script = front.ids("so far")
    page.enter("one", into="#message")
    page.shows(".assistant", "so far")
    page.click("#stop")
    page.shows(".assistant + .note", "Stopped.")

    front.backend.script = [*front.ids("so far"), Error("internal", "a stage died")]
    page.enter("two", into="#message")
    page.shows(".assistant + .note", "Cut off. ")

    front.backend.context_length, front.backend.script = 256, front.ids("on") * 256
    page.enter("three", into="#message")
    page.shows(".assistant + .note", "Cut off at the token limit.")


def test_the_chat_stays_in_view_on_a_small_laptop(page, front):
    story = Story(front.cluster)
    for number in range(1, 9):
        story.up(f"prefill-{number}")
    page.resize(1366, 650)
    page.enter(front.key)
    front.backend.script = front.ids("line\n" * 80)
    page.enter("Hello", into="#message")
    page.shows("#pipelines", "prefill-8")
    page.until("document.getElementById('messages').scrollTop > 0")
    assert page.box("main")["height"] > 650
    for scroll in (0, 10_000):
        page.evaluate(f"scrollTo(0, {scroll})")
        for selector in ("#messages", "#message", "#stop"):
            assert 0 <= page.box(selector)["top"] < page.box(selector)["bottom"] <= 650
    page.click("#stop")
    page.shows(".note", "Stopped.")


def test_a_request_beyond_the_list_is_found_by_its_short_id_with_its_ending_and_every_commit(page, front):
    story = Story(front.cluster)
    story.arrive(0, "cmpl-0123456789")
    story.read_prompt()
    story.down(6, "decode-0")
    story.up("decode-0")
    story.grant(7, cached=32)
    story.chunk(0, 33, (), 8)
    story.abort(9)
    for number in range(50):
        story.arrive(10, f"cmpl-{number}")
        story.abort(11)
    page.enter(front.key)
    page.enter("01234567", into="#find-id")
    page.shows("#request-id", "cmpl-0123456789")
    assert "01234567" not in page.texts("#request-rows a")
    assert (page.texts("#outcome"), page.texts("#legend .commit")) == (["aborted by the client"], ["3 commits"])
    ticks = page.evaluate("[...document.querySelectorAll('#lanes .commit')].map((tick) => tick.dataset.chunk)")
    assert ticks == ["1", "2", "3"]
    assert "decode-0 crashed" in page.texts("#verdict")[0]


def test_a_server_that_is_gone_or_restarted_shows_nothing_stale_as_live(page, front):
    story = Story(front.cluster)
    story.arrive(0)
    page.enter(front.key)
    page.shows("#request-rows", "running")
    page.shows("#pipelines", "ready")

    page.call("Network.setBlockedURLs", urls=["*"])
    page.shows("#offline", "does not answer")
    page.shows("#outcome", "last seen running")
    assert page.texts("#status, #counts, #pipelines") == ["no answer", "", ""]
    assert "running" not in page.texts("#request-rows")[0]

    story.dispatcher.trace_log.live.clear()  # as after a restart
    page.call("Network.setBlockedURLs", urls=[])
    page.shows("#verdict", "Send a message")
    page.shows("#pipelines", "ready")
    assert page.evaluate("['offline', 'detail', 'outcome'].every((id) => document.getElementById(id).hidden)")
    assert not page.texts("#request-rows tr")
