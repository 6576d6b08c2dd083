"""Small chat templates with the demands of each family's real ones, and how that family's models write calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import tokenizers

from baton.router.generate.chat import Chat
from baton.router.parsing import formats
from baton.router.prompts.template import ChatTemplate, supplied_templates

SPECIAL = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|tool_call|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|/tool_call|>"]
SPECIAL += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
SPECIAL += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>", "｜DSML｜"]
SPECIAL += [f"<|tool_{name}|>" for name in ("calls_section_begin", "calls_section_end", "call_argument_begin")]
SPECIAL += ["<|tool_call_begin|>", "<|tool_call_end|>", "<|observation|>", "<arg_key>", "</arg_key>"]
ADDED += [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]
ADDED += ["<arg_value>", "</arg_value>", "<minimax:tool_call>", "</minimax:tool_call>"]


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


def _sections(opener, call, closer, gap=""):
    def write(calls):
        bodies = (call(name, arguments, number) for number, (name, arguments) in enumerate(calls))
        return opener + gap.join(bodies) + closer

    return write


def _plain(value):
    return value if isinstance(value, str) else json.dumps(value)


def _deepseek(call, gap=""):
    def marked(name, arguments, _):
        return f"<｜tool▁call▁begin｜>{call.format(name, json.dumps(arguments))}<｜tool▁call▁end｜>"

    return _sections("<｜tool▁calls▁begin｜>", marked, "<｜tool▁calls▁end｜>", gap)


def _kimi(name, arguments, number):
    head = f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
    return f"{head}{json.dumps(arguments)}<|tool_call_end|>"


def _dsml(name, arguments, _):
    lines = "\n".join(
        f'<｜DSML｜parameter name="{key}" string="{json.dumps(isinstance(value, str))}">{_plain(value)}'
        "</｜DSML｜parameter>"
        for key, value in arguments.items()
    )
    return f'<｜DSML｜invoke name="{name}">\n{lines}\n</｜DSML｜invoke>\n'


def _minimax(name, arguments, _):
    lines = "".join(f'<parameter name="{key}">{_plain(value)}</parameter>\n' for key, value in arguments.items())
    return f'<invoke name="{name}">\n{lines}</invoke>\n'


def _glm(gap):
    def call(name, arguments, _):
        pairs = (f"<arg_key>{k}</arg_key>{gap}<arg_value>{_plain(v)}</arg_value>{gap}" for k, v in arguments.items())
        return f"<tool_call>{name}{gap}{''.join(pairs)}</tool_call>"

    return _sections("", call, "", gap)


def _gemma_value(value):
    """Its strings have no escapes, so one that holds its quote can only be written as JSON."""
    if isinstance(value, dict):
        keys = [key if re.fullmatch(r"\w+", key) else _gemma_value(key) for key in value]
        return "{" + ",".join(map("{}:{}".format, keys, map(_gemma_value, value.values()))) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) and '<|"|>' not in value else json.dumps(value)


def _gemma4(value):
    return _sections("", lambda name, arguments, _: f"<|tool_call>call:{name}{value(arguments)}<tool_call|>", "")


@dataclass(frozen=True)
class Family:
    template: str
    call_format: formats.CallFormat
    write: Callable  # from pairs of a name and arguments to the model's text
    write_checked: Callable | None = None  # the same under a grammar, where arguments can only be JSON
    thinking: str = "<think>\n{}\n</think>\n\n"


def _in_json(opener, closer):
    return lambda calls: "".join(f"{opener}\n{call}\n{closer}" for call in _objects(calls))


_JOINED_CALLS = _calls("{{ '<｜tool▁calls▁begin｜>' + c.function.name + c.function.arguments }}")
_GLM = _each(_THOUGHT + _TURN + _calls("<tool_call>{{ c.function.name }}<arg_key>{{ c.function.arguments }}"), _TOOLS)
_KIMI_TURN = _TURN + "{{ m.tool_call_id }}" + _calls("<|tool_calls_section_begin|>{{ c.id }}{{ c.function.arguments }}")
# It shows only a turn's first call, has its own key for thinking, and cannot do without a description.
HARMONY = _each(
    _refuse("m.tool_calls and m.content and m.thinking", "Not both")
    + "<|start|>{{ m.role }}<|channel|>{{ m.thinking }}{{ m.content }}"
    + "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}",
    "Reasoning: {{ reasoning_effort }}."
    + "{% for t in tools or () %}{{ '// ' + t.function.description }}{% for p in t.function.parameters.properties "
    + "| items if p[1].enum %}{{ ' default: ' + p[1].default }}{% endfor %}{% endfor %}"
    + _TOOLS,
    "<|start|>assistant",
)

FAMILIES = {
    "qwen3": Family(_each(_THOUGHT + _TURN + _HERMES_CALLS, _TOOLS), formats.HERMES, _hermes),
    "qwen3_coder": Family(_each(_TURN + _XML_CALLS, _TOOLS), formats.QWEN3_CODER, _xml, _hermes),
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
    # These two need a call's arguments as a string, and the first takes no tools.
    "deepseek_v3": Family(
        _each(_TURN + _JOINED_CALLS + "{# ```json #}"),
        formats.DEEPSEEK_V3,
        _deepseek("function<｜tool▁sep｜>{}\n```json\n{}\n```", gap="\n"),
    ),
    "deepseek_v31": Family(_each(_TURN + _JOINED_CALLS, _TOOLS), formats.DEEPSEEK_V31, _deepseek("{}<｜tool▁sep｜>{}")),
    "deepseek_v32": Family(
        supplied_templates("deepseek_v32")["default"] + "<assistant>",  # so that a reply may begin with <think>
        formats.DEEPSEEK_V32,
        _sections("<｜DSML｜function_calls>\n", _dsml, "</｜DSML｜function_calls>"),
        _in_json("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    ),
    "kimi": Family(
        _each(_THOUGHT + _KIMI_TURN, _TOOLS),
        formats.KIMI,
        _sections("<|tool_calls_section_begin|>", _kimi, "<|tool_calls_section_end|>"),
    ),
    "glm45": Family(_GLM, formats.GLM, _glm("\n"), _hermes),
    "glm47": Family(_GLM, formats.GLM, _glm(""), _hermes),
    "minimax": Family(
        _each(_THOUGHT + _TURN + _calls("<minimax:tool_call>{{ c.function | tojson }}"), _TOOLS),
        formats.MINIMAX,
        _sections("<minimax:tool_call>\n", _minimax, "</minimax:tool_call>"),
        _in_json("<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    "gemma4": Family(
        _each(_TURN + _calls("<|tool_call>{{ c.function | tojson }}"), _TOOLS),
        formats.GEMMA4,
        _gemma4(_gemma_value),
        _gemma4(json.dumps),
        "<|channel>thought\n{}\n<channel|>",
    ),
}
OPENS_THINKING = _each(_THOUGHT + _TURN + _HERMES_CALLS, _TOOLS, "<assistant><think>\n")


def use_template(front, template, tool_call_parser=None, reasoning_parser=None):
    template = ChatTemplate({"default": template}, {})
    front.service.chat = Chat(template, front.service.tokenizer, tool_call_parser, reasoning_parser)
