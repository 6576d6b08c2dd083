"""How each family of models marks its tool calls and its thinking, and how to tell which a model uses."""

from collections.abc import Container
from dataclasses import dataclass

from baton.router.parsing.call_bodies import Body, JsonBody, Named, Syntax
from baton.router.parsing.call_tags import Tagged


@dataclass(frozen=True, slots=True)
class CallFormat:
    """An opener, a body and perhaps a closer. In every format the body may be JSON."""

    openers: tuple[str, ...]
    closer: str = ""
    syntax: Syntax | None = None  # of a body that is not JSON
    inner_markers: tuple[str, ...] = ()  # within that body
    unmarked: str = ""  # begins that body even without an opener
    listed: bool = False  # whether the model writes all its calls as one list

    def body(self, first_letter: str) -> Body | None:
        if first_letter in "{[":
            return JsonBody()
        return self.syntax.body() if self.syntax else None


@dataclass(frozen=True, slots=True)
class ThinkingFormat:
    opener: str
    closer: str


_QWEN_TAGS = Tagged(
    starts=("<tool_call>", "<function="),
    function=r"""<function= ?["']?([^<>\s"']{1,256})["']? ?>""",
    parameter=r"""<parameter= ?["']?([^<>\n]{1,256}?)["']? ?>""",
    parameter_end="</parameter>",
    misspelt_parameter_end=r"</param\w{0,8}(?:=\w{1,64})?>?",
    function_end="</function>",
    call_end="</tool_call>",
)
_MISTRAL_HEAD = Named(r"(\S+?)\s*(?:\[CALL_ID\]\s*[\w-]*\s*)?(?:\[ARGS\])?")

HERMES = CallFormat(("<tool_call>",), "</tool_call>")
QWEN3_CODER = CallFormat(("<tool_call>",), "</tool_call>", _QWEN_TAGS, unmarked="<function=")
LLAMA3 = CallFormat(("<|python_tag|>",))
MISTRAL = CallFormat(("[TOOL_CALLS]",), syntax=_MISTRAL_HEAD, inner_markers=("[CALL_ID]", "[ARGS]"), listed=True)
GRANITE = CallFormat(("<|tool_call|>",), listed=True)
PHI = CallFormat(("<|tool_call|>", "functools"), "<|/tool_call|>", listed=True)

THINK = ThinkingFormat("<think>", "</think>")
MISTRAL_THINK = ThinkingFormat("[THINK]", "[/THINK]")
GRANITE_THINK = ThinkingFormat("Here is my thought process:", "Here is my response:")

# The values of --tool-call-parser and --reasoning-parser, with vLLM's and SGLang's names.
CALL_PARSERS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), HERMES),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QWEN3_CODER),
    **dict.fromkeys(("llama3_json", "llama4_json", "llama3"), LLAMA3),
    "mistral": MISTRAL,
    "granite": GRANITE,
    "phi4_mini_json": PHI,
}
REASONING_PARSERS = {
    **dict.fromkeys(("qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1"), THINK),
    "mistral": MISTRAL_THINK,
    "granite": GRANITE_THINK,
}

# The first of these that a template holds decides.
_CALL_SIGNS = {
    "<parameter=": QWEN3_CODER,
    "<tool_call>": HERMES,
    "[TOOL_CALLS]": MISTRAL,
    "<|/tool_call|>": PHI,
    "<|/tool|>": PHI,
    "functools[": PHI,
    "<|tool_call|>": GRANITE,
    "<|python_tag|>": LLAMA3,
    "Environment: ipython": LLAMA3,
}


def find_call_format(parser: str | None, template: str, added_tokens: Container[str]) -> CallFormat:
    """The one that the flag names, or else the template, or else the vocabulary."""
    if parser in CALL_PARSERS:
        return CALL_PARSERS[parser]
    for evidence in (template, added_tokens):
        for sign, call_format in _CALL_SIGNS.items():
            if sign in evidence:
                return call_format
    return HERMES


def find_thinking_format(parser: str | None, template: str) -> ThinkingFormat | None:
    """None, if there is no sign that the model thinks."""
    if parser in REASONING_PARSERS:
        return REASONING_PARSERS[parser]
    for thinking in (THINK, MISTRAL_THINK, GRANITE_THINK):
        if thinking.opener in template or thinking.closer in template:
            return thinking
    return THINK if parser else None
