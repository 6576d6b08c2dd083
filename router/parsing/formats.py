"""How each family of models marks its tool calls and its thinking, and how to tell which a model uses.

A format is data. The readers, the grammars and the prompts are all made from it.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from baton.router.parsing.call_bodies import Body, JsonBody, Named
from baton.router.parsing.call_tags import Tagged


@dataclass(frozen=True, slots=True)
class CallFormat:
    """An opener, a body and perhaps a closer. In every format the body may be JSON."""

    openers: tuple[str, ...]
    closer: str = ""
    syntax: Named | Tagged | None = None  # of a body that is not JSON
    unmarked: str = ""  # begins that body even without an opener, so several bodies can share one
    listed: bool = False  # whether the model writes all its calls as one list

    # What else the models of this format need.
    call_id: str = ""  # the form that their template needs; the number counts the conversation's calls
    end_tokens: tuple[str, ...] = ()  # end a turn, though a checkpoint may not list them
    thinking_apart: bool = False  # even where chat does not ask for that; and calls may end the thinking
    thinking_switch: str = ""  # their template's name for `enable_thinking`
    efforts: Mapping[str, str] = field(default_factory=dict)  # the nearest that they know, for each that they do not

    def body(self, first_letter: str) -> Body | None:
        if first_letter in "{[":
            return JsonBody()
        return self.syntax.body() if self.syntax else None

    @property
    def closers(self) -> tuple[str, ...]:
        """What may follow a body, in this order."""
        ends = self.syntax.ends if isinstance(self.syntax, Named) else ()
        return tuple(marker.strip() for marker in (*ends, self.closer) if marker)

    @property
    def markers(self) -> tuple[str, ...]:
        heads = self.syntax.heads if isinstance(self.syntax, Named) else ()
        return (*self.openers, *heads, *self.closers)


@dataclass(frozen=True, slots=True)
class ThinkingFormat:
    opener: str
    closer: str


def _invocations(prefix: str, section: str, thinking_switch: str = "") -> CallFormat:
    """A section of `<invoke name="f">` elements, each with its `<parameter name="key">` elements."""
    tags = Tagged(
        starts=(f"<{section}>", f"<{prefix}invoke name="),
        function=rf"""<{prefix}invoke name=["']?([^<>\s"']{{1,256}})["']? ?>""",
        parameter=rf"""<{prefix}parameter name=["']?([^<>\n]{{1,256}}?)["']?(?: string="(true|false)")? ?>""",
        parameter_end=f"</{prefix}parameter>",
        function_end=f"</{prefix}invoke>",
        call_end=f"</{section}>",
    )
    return CallFormat(
        (f"<{section}>",),
        f"</{section}>",
        tags,
        unmarked=f"<{prefix}invoke name=",
        thinking_apart=True,
        thinking_switch=thinking_switch,
    )


HERMES = CallFormat(("<tool_call>",), "</tool_call>")
LLAMA3 = CallFormat(("<|python_tag|>",))
GRANITE = CallFormat(("<|tool_call|>",), listed=True)
PHI = CallFormat(("<|tool_call|>", "functools"), "<|/tool_call|>", listed=True)
MISTRAL = CallFormat(
    ("[TOOL_CALLS]",),
    syntax=Named("{name}[CALL_ID]{id}[ARGS]", "{name}[CALL_ID]{id}", "{name}[ARGS]", "{name}"),
    listed=True,
)
QWEN3_CODER = CallFormat(
    ("<tool_call>",),
    "</tool_call>",
    Tagged(
        starts=("<tool_call>", "<function="),
        function=r"""<function= ?["']?([^<>\s"']{1,256})["']? ?>""",
        parameter=r"""<parameter= ?["']?([^<>\n]{1,256}?)["']? ?>""",
        parameter_end="</parameter>",
        function_end="</function>",
        call_end="</tool_call>",
        padded=True,
    ),
    unmarked="<function=",
    thinking_apart=True,
)
GLM = CallFormat(
    ("<tool_call>",),
    "</tool_call>",
    Tagged(
        starts=("<tool_call>",),
        function=r"(?:\A|<tool_call>)([^<>\s{\\]{1,256})",
        parameter=r"<arg_key>([^<>\n]{1,256})</arg_key>\s*+<arg_value>",
        parameter_end="</arg_value>",
        function_end="</tool_call>",
        gap="",
    ),
    end_tokens=("<|observation|>", "<|user|>"),
    thinking_apart=True,
)
MINIMAX = _invocations("", "minimax:tool_call")
DEEPSEEK_V32 = _invocations("｜DSML｜", "｜DSML｜function_calls", thinking_switch="thinking")
DEEPSEEK_V31 = CallFormat(
    ("<｜tool▁calls▁begin｜>",),
    "<｜tool▁calls▁end｜>",
    Named("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", ends=("<｜tool▁call▁end｜>",)),
    unmarked="<｜tool▁call▁begin｜>",
    thinking_apart=True,
    thinking_switch="thinking",
)
DEEPSEEK_V3 = CallFormat(
    ("<｜tool▁calls▁begin｜>",),
    "<｜tool▁calls▁end｜>",
    Named("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n", ends=("\n```", "<｜tool▁call▁end｜>")),
    unmarked="<｜tool▁call▁begin｜>",
    thinking_apart=True,
)
KIMI = CallFormat(
    ("<|tool_calls_section_begin|>",),
    "<|tool_calls_section_end|>",
    Named(
        "<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>",
        "<|tool_call_begin|>{name}:{number}<|tool_call_argument_begin|>",
        ends=("<|tool_call_end|>",),
    ),
    unmarked="<|tool_call_begin|>",
    call_id="functions.{name}:{number}",
    end_tokens=("<|im_end|>",),
    thinking_apart=True,
    thinking_switch="thinking",
)
GEMMA4 = CallFormat(
    ("<|tool_call>",),
    "<tool_call|>",
    Named("call:{name}", quote='<|"|>'),
    call_id="{number}",  # a result gets its function's name through the id
    end_tokens=("<|tool_response>", "<turn|>"),
    thinking_apart=True,
)
HARMONY = CallFormat(  # a call is a message with a recipient: see `channels`
    (),
    syntax=Named(
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.{name}<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.{name} json<|message|>",
        "<|channel|>commentary to=functions.{name}<|message|>",
        " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>",
        " to=functions.{name}<|channel|>commentary json<|message|>",
    ),
    unmarked="to=functions.",
    end_tokens=("<|call|>", "<|return|>"),
    thinking_apart=True,
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)

THINK = ThinkingFormat("<think>", "</think>")
MISTRAL_THINK = ThinkingFormat("[THINK]", "[/THINK]")
GRANITE_THINK = ThinkingFormat("Here is my thought process:", "Here is my response:")
GEMMA4_THINK = ThinkingFormat("<|channel>thought", "<channel|>")
HARMONY_THINK = ThinkingFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")

# The values of --tool-call-parser and --reasoning-parser, with vLLM's and SGLang's names.
CALL_PARSERS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), HERMES),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QWEN3_CODER),
    **dict.fromkeys(("llama3_json", "llama4_json", "llama3"), LLAMA3),
    "mistral": MISTRAL,
    "granite": GRANITE,
    "phi4_mini_json": PHI,
    **dict.fromkeys(("deepseek_v3", "deepseekv3"), DEEPSEEK_V3),
    **dict.fromkeys(("deepseek_v31", "deepseekv31"), DEEPSEEK_V31),
    **dict.fromkeys(("deepseek_v32", "deepseekv32"), DEEPSEEK_V32),
    "kimi_k2": KIMI,
    **dict.fromkeys(("glm", "glm45", "glm47"), GLM),
    **dict.fromkeys(("minimax_m2", "minimax-m2"), MINIMAX),
    "gemma4": GEMMA4,
    **dict.fromkeys(("openai", "gpt-oss"), HARMONY),
}
REASONING_PARSERS = {
    **dict.fromkeys(("qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "deepseek_v3", "deepseek-v3"), THINK),
    **dict.fromkeys(("kimi_k2", "glm45", "glm47", "nemotron_v3", "nemotron_3", "nano_v3"), THINK),
    **dict.fromkeys(("minimax_m2", "minimax", "minimax_m2_append_think", "minimax-append-think"), THINK),
    "mistral": MISTRAL_THINK,
    "granite": GRANITE_THINK,
    "gemma4": GEMMA4_THINK,
    **dict.fromkeys(("openai_gptoss", "gpt-oss"), HARMONY_THINK),
}

# The first row decides whose signs are all there.
_CALL_SIGNS: list[tuple[tuple[str, ...], CallFormat]] = [
    (("<parameter=",), QWEN3_CODER),
    (("<arg_key>",), GLM),
    (("<minimax:tool_call>",), MINIMAX),
    (("<tool_call>",), HERMES),
    (("｜DSML｜",), DEEPSEEK_V32),
    (("<｜tool▁calls▁begin｜>", "```json"), DEEPSEEK_V3),
    (("<｜tool▁calls▁begin｜>",), DEEPSEEK_V31),
    (("<|tool_calls_section_begin|>",), KIMI),
    (("<|tool_call>",), GEMMA4),
    (("<|channel|>",), HARMONY),
    (("[TOOL_CALLS]",), MISTRAL),
    (("<|/tool_call|>",), PHI),
    (("<|/tool|>",), PHI),
    (("functools[",), PHI),
    (("<|tool_call|>",), GRANITE),
    (("<|python_tag|>",), LLAMA3),
    (("Environment: ipython",), LLAMA3),
]


def find_call_format(parser: str | None, template: str, added_tokens: Container[str]) -> CallFormat:
    """The one that the flag names, or else the template, or else the vocabulary."""
    if parser in CALL_PARSERS:
        return CALL_PARSERS[parser]
    # R1's distillations have its template and its turns' tokens, but not those of its calls.
    is_distilled = "<｜User｜>" in added_tokens and DEEPSEEK_V3.openers[0] not in added_tokens
    for evidence in (template, added_tokens):
        for signs, call_format in _CALL_SIGNS:
            if is_distilled and call_format in (DEEPSEEK_V3, DEEPSEEK_V31):
                continue
            if all(sign in evidence for sign in signs):
                return call_format
    return HERMES


def find_thinking_format(parser: str | None, template: str, call_format: CallFormat) -> ThinkingFormat | None:
    """None, if there is no sign that the model thinks."""
    if call_format is HARMONY:
        return HARMONY_THINK
    if parser in REASONING_PARSERS:
        return REASONING_PARSERS[parser]
    if call_format is GEMMA4:
        return GEMMA4_THINK
    for thinking in (THINK, MISTRAL_THINK, GRANITE_THINK, GEMMA4_THINK):
        if thinking.opener in template or thinking.closer in template:
            return thinking
    return THINK if parser else None
