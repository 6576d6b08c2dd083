import random

from baton.router.parsing import text as text_module
from baton.router.parsing.text import StopFinder, StopStrings, utf8_decoder
from benchmarks.harness.parsers import cut


def test_bytes_decode_the_same_however_they_are_cut():
    rng = random.Random(0)
    for _ in range(2000):
        raw = bytes(rng.choices("aé€😀".encode() + b"\xff\xed", k=rng.randint(0, 9)))
        decoder = utf8_decoder()
        text = "".join(map(decoder.decode, cut(raw, rng))) + decoder.decode(b"", final=True)
        assert text == raw.decode(errors="replace")


def test_text_ends_before_the_first_stop_string_however_it_is_cut_and_nothing_else_is_held():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=12))
        stops = sorted({"".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(3)})
        hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        finder, seen, sent = StopFinder(StopStrings(stops)), "", ""
        for piece in cut(text, rng):
            seen, sent = seen + piece, sent + finder.feed(piece)
            if finder.matched:
                break
            assert any(stop.startswith(seen[len(sent) :]) for stop in stops)
        else:
            sent += finder.feed("", final=True)
        assert sent == (text[: min(hits)[1]] if hits else text)


def test_each_character_costs_a_few_searches_however_many_stop_strings_nearly_match(monkeypatch):
    searches = []
    for name in ("bisect_left", "bisect_right"):
        search = getattr(text_module, name)
        monkeypatch.setattr(text_module, name, lambda *given, search=search: searches.append(1) or search(*given))
    finder = StopFinder(StopStrings(["a" * length + "ba" for length in range(1000)]))
    text = ("a" * 1500 + "c") * 2
    assert "".join(map(finder.feed, text)) == text
    assert len(text) <= len(searches) <= 3 * len(text)  # with one for each token, on the text that stays held
