import json
import shutil
import threading
from unittest.mock import Mock

import jsonschema
import psutil
import pytest
import sentencepiece
import torch
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from baton.common.grammar.protocol import Source
from baton.common.messages import Sample
from baton.decode.sampling import grammar as grammar_module
from baton.decode.sampling.arrays import HostArrays
from baton.decode.sampling.sampler import NOTHING_LEFT
from benchmarks.harness.cluster import wait_for
from tests.support.grammars import fork_servers

PADDED = 300
END = 0


def regex(text):
    return Source("regex", text).encode()


def generate(driver, tokenizer, logits, stops=(END,)):
    tokens = []
    while not tokens or tokens[-1] not in stops:
        sample = driver.one(logits)
        assert sample.error is None
        assert len(tokens) < 200
        tokens.append(sample.token)
    return tokenizer.decode(tokens[:-1], skip_special_tokens=False)


def favouring(*tokens, size=PADDED):
    return torch.zeros(size).index_fill_(0, torch.tensor(tokens), 50.0)


@pytest.mark.parametrize("size", [250, 257, PADDED], ids=["fewer than the tokenizer", "as many", "padded"])
def test_output_obeys_a_json_schema_whatever_the_size_of_the_vocabulary(driver, tokenizer, size):
    properties = {"ok": {"type": "boolean"}, "name": {"type": "string", "maxLength": 4}}
    schema = {"type": "object", "properties": properties, "required": ["ok", "name"], "additionalProperties": False}
    layout = {"x-guidance": {"whitespace_flexible": False}}
    grammar = Source("lark", f"start: %json {json.dumps(schema | layout)}").encode()
    driver = driver(size)
    for seed in range(3):
        driver.begin(grammar=grammar, seed=seed, stop_token_ids=(END,))
        jsonschema.validate(json.loads(generate(driver, tokenizer, torch.zeros(size))), schema)


def test_padding_and_special_tokens_are_never_chosen(driver, tokenizer):
    driver = driver(PADDED)
    driver.begin(grammar=regex("(?s:.*)"))
    assert all(0 < driver.one(favouring(END, *range(257, PADDED))).token < 257 for _ in range(20))


@pytest.mark.parametrize("stop", ["<|end|>", "z"])
@pytest.mark.parametrize(("min_tokens", "text"), [(0, "aa"), (3, "aaa"), (50, "aaaa")])
def test_stop_tokens_wait_for_the_grammar_and_for_min_tokens_while_it_can_go_on(
    driver, tokenizer, stop, min_tokens, text
):
    stops = (tokenizer.token_to_id(stop),)
    driver = driver(PADDED)
    driver.begin(grammar=regex("z?a{2,4}" if stop == "z" else "a{2,4}"), stop_token_ids=stops, min_tokens=min_tokens)
    assert generate(driver, tokenizer, favouring(*stops), stops) == text


def test_a_request_begun_afresh_resumes_inside_its_grammar(driver, tokenizer):
    driver = driver(PADDED)
    driver.begin(sent=tokenizer.encode("re").ids, grammar=regex("relay|baton"), stop_token_ids=(END,))
    assert generate(driver, tokenizer, torch.zeros(PADDED)) == "lay"


def test_a_finished_grammar_without_stop_tokens_has_nothing_left(driver):
    driver = driver(PADDED)
    driver.begin(grammar=regex("a"))
    assert [driver.one(torch.zeros(PADDED)).error for _ in range(2)] == [None, NOTHING_LEFT]


@pytest.mark.parametrize(
    "fields", [{"grammar": regex("(")}, {"grammar": Source("lark", "{").encode()}, {"grammar": regex("a"), "sent": [9]}]
)
def test_a_broken_grammar_is_prepared_and_then_fails_alone(driver, tokenizer, fields):
    driver = driver(PADDED)
    driver.begin(0, **fields)
    driver.begin(1, grammar=regex("b"))
    broken, other = driver.draw(torch.zeros(2, PADDED), [0, 1])
    assert broken.error.code == "constraint"
    assert broken.error.message.startswith("The grammar failed: ")
    assert "\n" not in broken.error.message
    assert (other.token, other.error) == (tokenizer.token_to_id("b"), None)


def test_only_a_grammar_needs_the_tokenizer_and_its_lack_is_the_servers_fault(driver, tmp_path):
    driver = driver(PADDED, tmp_path)
    driver.begin(0)
    driver.begin(1, grammar=regex("a"))
    free, bound = driver.draw(torch.zeros(2, PADDED), [0, 1])
    assert free.error is None
    assert bound.error.code == "internal"
    assert "tokenizer.json" in bound.error.message


@pytest.fixture
def own_folder(folder, tmp_path):
    """A driver on this folder shares its workers with no other test."""
    return shutil.copytree(folder, tmp_path / "tokenizer")


def test_other_requests_draw_while_a_grammar_compiles(driver, own_folder, tokenizer, monkeypatch):
    readable = threading.Event()
    vocabulary_of = grammar_module.vocabulary_of
    monkeypatch.setattr(grammar_module, "vocabulary_of", lambda *given: readable.wait(60) and vocabulary_of(*given))
    driver = driver(PADDED, own_folder)
    driver.begin(1, grammar=regex("a"), wait=False)
    driver.begin(0, temperature=0)
    assert driver.one(favouring(7)).token == 7
    assert driver.prepared[1].empty()
    readable.set()
    driver.prepared[1].get(timeout=60)
    assert driver.one(torch.zeros(PADDED), 1).token == tokenizer.token_to_id("a")


@pytest.mark.parametrize("first", ["vocabulary", OSError("killed")])
def test_ranks_are_converted_before_the_first_grammar_and_again_only_if_that_failed(monkeypatch, first):
    convert, converting = Mock(side_effect=[first, "again"]), threading.Event()
    monkeypatch.setattr(grammar_module, "vocabulary_of", lambda *_: converting.set() or convert())
    vocabulary = grammar_module.prepare_vocabulary({"tekken.json": b"", "tokenizer.json": b""}, PADDED)
    assert converting.wait(60)
    assert vocabulary() == ("again" if isinstance(first, OSError) else first)


def test_a_row_whose_mask_is_late_sits_out_the_step_and_keeps_its_bits(driver, own_folder):
    others = fork_servers()
    driver = driver(PADDED, own_folder)
    fields = {"grammar": regex("[a-c]+"), "seed": 3, "frequency_penalty": 2.0, "logprobs": 1}
    logits = torch.zeros(2, PADDED)
    driver.begin(0, **fields)
    expected = [driver.one(logits[0]) for _ in range(8)]

    [worker] = next(each for each in fork_servers() if each not in others).children()
    worker.suspend()
    wait_for(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to stop")
    driver.begin(0, **fields)
    driver.begin(1, temperature=0)
    first = driver.one(logits[0])  # the first mask is remembered
    late, other = driver.sampler.draw(logits.clone(), [0, 1], [2, 1]).result()
    assert (late, other) == (Sample(token=0, late=True), Sample(token=0))
    assert driver.prepared[0].empty()
    worker.resume()
    driver.prepared[0].get(timeout=60)
    assert [first, *(driver.one(logits[0]) for _ in range(7))] == expected
    assert driver.prepared[0].empty()


def write_sentencepiece(folder):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the relay hands the baton on"] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            minloglevel=2,
        )
    return "LlamaTokenizer"


def write_vocab_and_merges(folder):
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the", "</s>"]
    (folder / "vocab.json").write_text(json.dumps({name: token for token, name in enumerate(names)}))
    (folder / "merges.txt").write_text("#version: 0.2\nt h\nth e\n")
    return "Qwen2Tokenizer"


@pytest.mark.parametrize("write", [write_sentencepiece, write_vocab_and_merges])
def test_a_checkpoint_without_tokenizer_json_obeys_a_grammar(driver_with, tmp_path, write):
    config = {"tokenizer_class": write(tmp_path), "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    stops = (oracle.eos_token_id,)
    driver = driver_with(PADDED, HostArrays(torch.device("cpu")), tmp_path)
    for seed in range(3):
        driver.begin(grammar=regex("the baton, 7€"), seed=seed, stop_token_ids=stops)
        assert generate(driver, oracle, torch.zeros(PADDED), stops) == "the baton, 7€"
