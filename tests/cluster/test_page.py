import pytest

from tests.router.ops.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, cluster):
    browser.open(cluster.url)
    yield browser
    assert not browser.faults
    assert all(url.startswith((f"{cluster.url}/", "data:")) for url in browser.urls)


def test_the_page_follows_every_chunk_across_stages_transfer_and_commit(page, cluster):
    page.shows("#status", "ready")
    assert page.texts("#pipelines h2") == ["prefill-0", "decode-0"]
    assert len(page.texts("#pipelines .stage")) == 3
    cluster.get("/flush_cache")
    slow, later = (cluster.complete(prompt)["id"] for prompt in (list(range(20, 69)), [9, 8, 7]))
    page.shows("#request-id", later)

    link = f"document.querySelector('a[href=\"#{slow}\"]')"
    page.evaluate(f"{link}.focus()")
    newest = cluster.complete([6, 5, 4])["id"]
    page.shows("#request-id", newest)
    page.press("Enter")  # the focus has outlived the refresh
    page.shows("#request-id", slow)
    assert page.texts("#verdict") == [cluster.trace(slow)["verdict"]]
    lanes = page.evaluate(
        "[...document.querySelectorAll('.track')].map((track) =>"
        "[track.previousSibling.textContent, [...track.children].map((bar) => bar.dataset.chunk).join('')])"
    )
    names = ("prefill-0 stage 0", "prefill-0 stage 1", "transfer to decode-0", "decode-0 commits")
    assert lanes[1:] == [[name, "123"] for name in names]

    page.evaluate("location.hash = '.'")
    page.shows("#verdict", "not a request's id")
    page.enter(page.texts(f"a[href='#{later}']")[0], into="#find-id")
    page.shows("#request-id", later)

    page.resize(340, 700)
    assert page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
    colours = set()
    for scheme in ("light", "dark"):
        page.prefer(scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def test_a_chat_streams_and_its_timeline_is_shown(page, cluster):
    page.enter("Hello", into="#message")
    # Random weights may end the answer before it has any text.
    page.until("document.querySelector('.assistant').textContent || !document.querySelector('[aria-busy=true]')")
    request_id = page.evaluate("location.hash.slice(1)")
    page.shows("#request-id", request_id)
    page.evaluate("document.getElementById('clear').click()")
    cluster.assert_clean()
    assert cluster.trace(request_id)["completion_tokens"] > 0
    assert page.texts("#messages") == [""]
