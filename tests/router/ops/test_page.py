"""The page on a scripted backend, which can say and suffer things that a real one will not on demand."""

import pytest

from baton.router.backend import OverloadedError
from tests.router.front.fake import until
from tests.router.ops.browser import chromium
from tests.router.ops.stories import Story

MARKUP = "<img src=x onerror='document.title=1'><b>&amp;</b>"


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


def test_text_stays_text_and_a_chat_remembers_only_what_was_answered(page, front):
    page.enter(front.key)
    front.say(MARKUP)
    page.enter(MARKUP, into="#message")
    page.shows(".assistant", MARKUP)
    page.shows("#send", "Send")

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
    page.shows("#send", "Send")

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
    page.enter("cmpl-gone", into="#find-id")
    page.shows("#verdict", "No running or recent request")
