"""A script that prints, as JSON, the tokenizer that transformers builds from a folder.

transformers does not take tokenizer.json as it stands: each tokenizer class rebuilds parts of it, which changes ids.
Asking it is the only way to agree with it, and asking in a short-lived process keeps its memory out of ours.

Kimi and Mistral publish ranks for tiktoken. Their own libraries read those here, and they are exported in the same form
as any other tokenizer, so prompts, streaming and grammars know only that form. They overrule a tokenizer.json beside
them, since those that were converted from them often split text by another pattern.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

TEKKEN = "tekken.json"
TIKTOKEN = "tiktoken.model"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "additional_chat_templates")

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PIECES = (
    r"\p{Han}+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
"""Kimi keeps its pattern and this count in its code, which never runs here."""
_KIMI_CONTROL_TOKENS = 256


class Ranked(NamedTuple):
    """A vocabulary as tiktoken has it. Neighbours merge in the order of the ids that they would make."""

    ids: dict[bytes, int]
    pattern: str  # of the pieces that are encoded apart
    controls: dict[int, str]
    roles: dict[str, str]  # such as eos_token, unless tokenizer_config.json says otherwise
    first_token: int | None = None  # that begins every text


def main(folder: Path) -> None:
    # transformers would import torch if it found it, which takes seconds and is of no use here.
    sys.modules["torch"] = None  # type: ignore[assignment]
    tokenizer = _load(folder)
    if tokenizer.split_special_tokens:  # the exported form has no place for it
        raise ValueError("its config sets split_special_tokens, which Baton does not support")
    templates = tokenizer.chat_template or _template_elsewhere(folder) or {}
    exported = {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": tokenizer.special_tokens_map,
        "templates": {"default": templates} if isinstance(templates, str) else templates,
    }
    print("\n" + json.dumps(exported))


def _load(folder: Path) -> Any:
    if (folder / TEKKEN).is_file():
        return _with_settings(_read_tekken(folder / TEKKEN), folder)
    if (folder / TIKTOKEN).is_file():
        if _read(folder / "tokenizer_config.json").get("tokenizer_class") == "TikTokenTokenizer":
            return _with_settings(_read_kimi(folder / TIKTOKEN), folder)
        if not (folder / "tokenizer.json").is_file():
            raise ValueError(f"its {TIKTOKEN} is not Kimi's TikTokenTokenizer, so how it splits text is unknown")
    # Where it finds this library, transformers chooses other classes for Mistral's models.
    sys.modules["mistral_common"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _read_kimi(path: Path) -> Ranked:
    from tiktoken.load import load_tiktoken_bpe

    ids = load_tiktoken_bpe(str(path))
    controls = {token: f"<|reserved_token_{token}|>" for token in range(len(ids), len(ids) + _KIMI_CONTROL_TOKENS)}
    # Any number of the file's lines can be read. But the named tokens follow the ranks, so they show where those end.
    if len(ids) < 256 or min(_added_tokens(path.parent), default=0) > max(controls):
        raise ValueError(f"its {TIKTOKEN} has only {len(ids)} ranks, so it is truncated; download it again")
    return Ranked(ids, "|".join(_KIMI_PIECES), controls, roles={})


def _read_tekken(path: Path) -> Ranked:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    pattern = _read(path)["config"]["pattern"]
    tekken = Tekkenizer.from_file(path)
    ids = {tekken.id_to_byte_piece(token): token for token in range(tekken.num_special_tokens, tekken.n_words)}
    controls = {token: tekken.id_to_piece(token) for token in range(tekken.num_special_tokens)}
    roles = {"bos_token": controls[tekken.bos_id], "eos_token": controls[tekken.eos_id]}
    return Ranked(ids, pattern, controls, roles, first_token=tekken.bos_id)


def _with_settings(ranked: Ranked, folder: Path) -> Any:
    """transformers reads the folder's templates and special tokens, as it would beside a tokenizer.json."""
    from transformers import PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory(prefix="baton-tokenizer-") as converted:
        _convert(ranked, _added_tokens(folder)).save(f"{converted}/tokenizer.json")
        for name in _SETTINGS:
            if (folder / name).exists():
                Path(converted, name).symlink_to(folder / name)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(converted, local_files_only=True)
    for role, token in ranked.roles.items():
        setattr(tokenizer, role, getattr(tokenizer, role) or token)
    return tokenizer


def _added_tokens(folder: Path) -> dict[int, dict[str, Any]]:
    """The names that Kimi, or a fine-tune, gives to reserved ids and to new ones."""
    added = {each["id"]: each for each in _read(folder / "tokenizer.json").get("added_tokens", ())}
    listed = _read(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    return added | {int(token): each for token, each in listed.items()}


def _convert(ranked: Ranked, added: dict[int, dict[str, Any]]) -> Any:
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()  # type: ignore[no-untyped-call]
    vocabulary = {piece.decode("latin-1").translate(letters): token for piece, token in ranked.ids.items()}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=vocabulary.__getitem__)
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    ordinary = set(ranked.ids.values())
    controls = {token: AddedToken(name, special=True, normalized=False) for token, name in ranked.controls.items()}
    for token in added.keys() - ordinary:
        controls[token] = AddedToken(added[token]["content"], special=added[token].get("special"), normalized=False)
    vocabulary |= {control.content: token for token, control in controls.items()}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(ranked.pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(controls.values()))
    if ranked.first_token is not None:
        first = ("first", ranked.first_token)
        tokenizer.post_processor = processors.TemplateProcessing(single="first $A", special_tokens=[first])
    return tokenizer


def _template_elsewhere(folder: Path) -> str | None:
    """A multimodal model may keep it with its processor. Mistral keeps it in its library."""
    template: str | None = _read(folder / "chat_template.json").get("chat_template")
    if template is None and (folder / TEKKEN).is_file():
        from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template

        return convert_tokenizer_to_chat_template(folder / TEKKEN)
    return template


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"its {path.name} is not valid JSON: {error}") from None


if __name__ == "__main__":
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # tiktoken would keep a copy by the file's path, and miss a change to it
    try:
        main(Path(sys.argv[1]).absolute())
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
