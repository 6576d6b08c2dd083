"""Small chat templates with the demands of each family's real ones, and how that family's models write calls."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import tokenizers

from baton.router.generate.chat import Chat
from baton.router.parsing import formats
from baton.router.prompts.template import ChatTemplate

SPECIAL = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|tool_call|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|/tool_call|>"]


def with_markers(exported):
    """One vocabulary for all the families."""
    tokenizer = tokenizers.Tokenizer.from_str(exported.tokenizer)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(ADDED)
    return msgspec.structs.replace(exported, tokenizer=tokenizer.to_str())


def _each(body, before="", after="<assistant>"):
    return f"{before}{{% for m in messages %}}{body}{{% endfor %}}{after}"


def _refuse(condition, why):
    return f"{{% if {condition} %}}{{{{ raise_exception('{why}') }}}}{{% endif %}}"


def _calls(body):
    return f"{{% for c in m.tool_calls %}}{body}{{% endfor %}}"


_TURN = "<{{ m.role }}>{{ m.content }}"
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_HERMES_CALLS = _calls("<tool_call>{{ c.function | tojson }}</tool_call>")
_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_XML_CALLS = _calls(
    "<function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}<parameter={{ k }}>{{ v }}"
    "{% endfor %}"
)
_MISTRAL_RULES = (
    _refuse("m.role == 'tool' and (m.tool_call_id | length != 9 or not m.tool_call_id.isalnum())", "Bad id")
    + _calls(_refuse("c.id | length != 9 or not c.id.isalnum()", "Bad id"))
    + _refuse("m.role == 'assistant' and not m.content and not m.tool_calls", "Empty answer")
    + _refuse("m.role == 'system' and not loop.first", "Late system message")
    + _refuse("m.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool')", "Wrong order")
)
_MISTRAL = _each(_MISTRAL_RULES + _TURN + _calls("[TOOL_CALLS]{{ c.id }}{{ c.function | tojson }}"), _TOOLS)
_ONE_CALL = _refuse("m.tool_calls | length > 1", "One call a turn")
_ALTERNATE = _refuse("m.role != ('user', 'assistant')[loop.index0 % 2]", "Only user and assistant, in turn")


def _objects(calls, key="arguments"):
    return [json.dumps({"name": name, key: arguments}, ensure_ascii=False) for name, arguments in calls]


def _hermes(calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _objects(calls))


def _xml(calls):
    def parameter(key, value):
        return f"<parameter={key}>\n{json.dumps(value) if isinstance(value, list | dict) else value}\n</parameter>\n"

    bodies = [(name, "".join(parameter(*pair) for pair in arguments.items())) for name, arguments in calls]
    return "\n".join(f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>" for name, body in bodies)


def _listed(opener, closer=""):
    return lambda calls: f"{opener}[{', '.join(_objects(calls))}]{closer}"


def _named(calls):
    return "".join(f"[TOOL_CALLS]{name}[CALL_ID]abcDEF123[ARGS]{json.dumps(arguments)}" for name, arguments in calls)


@dataclass(frozen=True)
class Family:
    template: str
    call_format: formats.CallFormat
    write: Callable  # from pairs of a name and arguments to the model's text


FAMILIES = {
    "qwen3": Family(_each(_THOUGHT + _TURN + _HERMES_CALLS, _TOOLS), formats.HERMES, _hermes),
    "qwen3_coder": Family(_each(_TURN + _XML_CALLS, _TOOLS), formats.QWEN3_CODER, _xml),
    "llama3": Family(
        _each(_ONE_CALL + _TURN + _calls("<|python_tag|>{{ c.function | tojson }}"), _TOOLS),
        formats.LLAMA3,
        lambda calls: "<|python_tag|>" + "; ".join(_objects(calls, "parameters")),
    ),
    "mistral": Family(_MISTRAL, formats.MISTRAL, _listed("[TOOL_CALLS] ")),
    "mistral_named": Family(_MISTRAL, formats.MISTRAL, _named),
    # It lists the tools, but drops past calls.
    "granite": Family(_each(_TURN, "Use <|tool_call|>." + _TOOLS), formats.GRANITE, _listed("<|tool_call|>")),
    # It takes the tools in the system message, and drops their results.
    "phi": Family(
        _each("{% if m.role != 'tool' %}" + _TURN + "{% endif %}{% if m.tools %}{{ m.tools }}<|/tool|>{% endif %}"),
        formats.PHI,
        _listed("<|tool_call|>", "<|/tool_call|>"),
    ),
    "phi_functools": Family(_each(_TURN, "Use functools[…]." + _TOOLS), formats.PHI, _listed("functools")),
    "gemma": Family(_each(_ALTERNATE + _TURN, "{# no <tool_call> #}"), formats.HERMES, _hermes),
}
OPENS_THINKING = _each(_THOUGHT + _TURN + _HERMES_CALLS, _TOOLS, "<assistant><think>\n")


def use_template(front, template, tool_call_parser=None, reasoning_parser=None):
    template = ChatTemplate({"default": template}, {})
    front.service.chat = Chat(template, front.service.tokenizer, tool_call_parser, reasoning_parser)
