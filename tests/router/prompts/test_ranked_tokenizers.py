"""Kimi's and Mistral's tokenizers, against tiktoken and mistral-common."""

import base64
import itertools
import json
import random
from pathlib import Path

import mistral_common
import pytest
import tiktoken
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from baton.common.checkpoints.tokenizer import export
from baton.common.errors import UserError
from baton.common.grammar.matchers import compile_grammar, index_vocabulary
from baton.common.grammar.protocol import Source, Vocabulary
from baton.decode.sampling.grammar import vocabulary_of
from baton.router.generate.chat import Chat
from baton.router.prompts.conversation import Conversation, Message
from baton.router.prompts.template import ChatTemplate
from baton.router.prompts.tokenizer import Tokenizer
from benchmarks.harness.checkpoints import small_tokenizer

KIMI_PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXTS = [
    "你好世界, 用Python写一个getUserName函数。 中文and日本語のテキスト",
    "parseHTTPResponse isn't XMLHttpRequest; they'RE camelCase",
    "  12345 a/b//\n\r\n\t e\u0301 😀\u3000\u00a0 x  ",
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXTS[0]}]
CHAT += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": TEXTS[1]}]
TEKKEN = Path(mistral_common.__file__).parent / "data/tekken_240911.json"


def texts():
    rng = random.Random(0)
    return TEXTS + ["".join(rng.choices("".join(TEXTS), k=30)) for _ in range(200)]


def ranks_across_pieces():
    """Merges that were learned without any pattern, so that a cut in another place gives other ids."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    pieces = [bytes([byte]) for byte in "".join(TEXTS).encode()]
    rng = random.Random(0)
    while len(pieces) > 8:
        pair = rng.choice(list(itertools.pairwise(pieces)))
        ranks.setdefault(b"".join(pair), len(ranks))
        merged = []
        for piece in pieces:
            if merged and (merged[-1], piece) == pair:
                merged[-1] += piece
            else:
                merged.append(piece)
        pieces = merged
    return ranks


def write_code_that_leaves_a_mark(folder):
    (folder / "theirs.py").write_text(f"open({str(folder / 'mark')!r}, 'w').close()\n")
    code = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k2", "auto_map": code}))
    return {"auto_map": {"AutoTokenizer": ["theirs.Tokenizer", None]}}


def chat_ids(exported, messages):
    tokenizer = Tokenizer(exported)
    chat = Chat(ChatTemplate(exported.templates, exported.special_tokens), tokenizer, None, None)
    prompt = chat.render(Conversation(messages=[Message(**message) for message in messages]))
    return tokenizer.encode(prompt, add_special_tokens=False)


def check_streaming_and_grammars(exported, vocabulary):
    tokenizer = Tokenizer(exported)
    for text in TEXTS:
        assert b"".join(map(tokenizer.bytes_of, tokenizer.encode(text, False))) == text.encode()
    matcher = compile_grammar(index_vocabulary(vocabulary), Source("regex", r"\p{Han}+ [a-zA-Z]+"))
    assert not matcher.deep_copy().consume_tokens(tokenizer.encode("getUserName", False))
    assert matcher.consume_tokens(tokenizer.encode("你好世界 getUserName", False)) and matcher.is_accepting()


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    folder, ranks = tmp_path_factory.mktemp("kimi"), ranks_across_pieces()
    lines = [b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    places = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_user|>": 3, "<think>": 22, "[UNK]": 254, "[PAD]": 255}
    controls = {name: len(ranks) + place for name, place in places.items()}
    added = {token: {"content": name, "special": name != "<think>"} for name, token in controls.items()}
    settings = {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]", "pad_token": "[PAD]"}
    settings |= {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    settings |= {"additional_special_tokens": ["<|im_end|>", "<|im_user|>"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | write_code_that_leaves_a_mark(folder)))
    (folder / "chat_template.jinja").write_text("<|im_user|>{{ messages[-1].content }}<|im_end|><think>")
    controls[f"<|reserved_token_{len(ranks) + 5}|>"] = len(ranks) + 5
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=controls)
    return folder, export(folder), theirs


def test_kimis_ids_are_tiktokens_with_kimis_pattern(kimi):
    _, exported, theirs = kimi
    ours = Tokenizer(exported)
    for text in [*texts(), " a".join(theirs.special_tokens_set)]:
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
    assert ours.special_tokens_in("<think>[EOS]") == {theirs.encode_single_token("[EOS]")}


def test_kimi_chats_streams_and_follows_grammars_without_running_its_code(kimi):
    folder, exported, theirs = kimi
    assert chat_ids(exported, CHAT) == theirs.encode(f"<|im_user|>{TEXTS[1]}<|im_end|><think>", allowed_special="all")
    check_streaming_and_grammars(exported, Vocabulary(exported.tokenizer.encode(), 0))
    assert not (folder / "mark").exists()


@pytest.mark.slow
def test_a_tokenizer_json_is_used_without_running_the_code_that_its_config_names(tmp_path):
    small_tokenizer().save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    settings = json.loads(path.read_text()) | write_code_that_leaves_a_mark(tmp_path)
    path.write_text(json.dumps(settings))
    assert Tokenizer(export(tmp_path)).encode(TEXTS[1]) == small_tokenizer().encode(TEXTS[1])
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("ranks", [0, 300])
def test_truncated_ranks_are_refused(tmp_path, ranks):
    lines = [b"%s %d\n" % (base64.b64encode(b"%d" % rank), rank) for rank in range(ranks)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {2 * ranks: {"content": "[BOS]"}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=f"only {ranks} ranks, so it is truncated"):
        export(tmp_path)


def test_a_damaged_tekken_json_is_named(tmp_path):
    (tmp_path / "tekken.json").write_text("version ")
    with pytest.raises(UserError, match=r"its tekken\.json is not valid JSON"):
        export(tmp_path)


def test_ranks_with_an_unknown_pattern_are_refused(tmp_path):
    (tmp_path / "tiktoken.model").write_text("YQ== 0\n")
    with pytest.raises(UserError, match="how it splits text is unknown"):
        export(tmp_path)


def write_tekken(folder, version):
    """The start of a published vocabulary."""
    tekken = json.loads(TEKKEN.read_bytes())
    tekken["vocab"] = tekken["vocab"][:9000]
    tekken["config"] |= {"default_vocab_size": 9000, "version": version}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return MistralTokenizer.from_file(folder / "tekken.json")


def test_tekken_alone_gives_mistrals_ids_and_chats(tmp_path):
    theirs = write_tekken(tmp_path, "v7")
    exported = export(tmp_path)
    ours = Tokenizer(exported)
    for text in texts():
        assert ours.encode(text) == theirs.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
    assert chat_ids(exported, CHAT) == theirs.encode_chat_completion(ChatCompletionRequest(messages=CHAT)).tokens
    assert exported.special_tokens["eos_token"] == "</s>"
    check_streaming_and_grammars(exported, Vocabulary(exported.tokenizer.encode(), 0))


@pytest.mark.slow
def test_tekken_overrules_a_tokenizer_json_but_for_its_control_tokens_and_template(tmp_path):
    theirs = write_tekken(tmp_path, "v3").instruct_tokenizer.tokenizer
    small_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages[-1].content }}<|im_end|>"}')
    exported = export(tmp_path)
    assert chat_ids(exported, CHAT) == theirs.encode(TEXTS[1], bos=False, eos=True)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    check_streaming_and_grammars(exported, vocabulary_of(files, 9000))
