"""The grammars of a chat reply: forced calls, calls that the model may choose, and thinking before either."""

from collections.abc import Mapping

from baton.common.grammar.protocol import Source
from baton.common.thinking import LONGEST_BLANK
from baton.router.grammars import grammar
from baton.router.grammars.grammar import quote
from baton.router.intake.params import Constraint
from baton.router.parsing.call_bodies import Named
from baton.router.parsing.formats import CallFormat, ThinkingFormat
from baton.router.parsing.tool_calls import AFTER_NAME, BEFORE_NAME, call_head
from baton.router.parsing.tools import Function

Tokens = Mapping[str, int]
"""The vocabulary's added tokens. A grammar matches one only by its id, and a model may also spell it out."""

_ANY_TEXT = "/(?s:.*)/"
_SOME_TEXT = "/(?s:.+)/"
_BLANK = rf"/[ \n]{{1,{LONGEST_BLANK}}}/?"


def forcing_grammar(functions: list[Function], named: bool, parallel: bool) -> Constraint:
    """A named function's arguments alone, or else a JSON list of calls."""
    schemas = [function.arguments_schema() for function in functions]
    if named:
        return grammar.from_schema(schemas[0], "tools")
    grammar.check_schemas(schemas, "tools")
    heads = [quote(call_head(function.name)) for function in functions]
    rules = [
        'start: "[" call (", " call)* "]"' if parallel else 'start: "[" call "]"',
        "call: " + " | ".join(f'{head} arguments{index} "}}"' for index, head in enumerate(heads)),
        *(f"arguments{index}: {grammar.json_rule(schema, 'tools')}" for index, schema in enumerate(schemas)),
    ]
    return grammar.from_lark("\n".join(rules), "tools")


def guarding_grammar(
    functions: list[Function], call_format: CallFormat, tokens: Tokens, answer: Constraint | None, parallel: bool
) -> Constraint:
    """Calls, in which a strict function's arguments fit its schema. Or else `answer`; without one, any text.

    Only more calls can follow a call. Their bodies are JSON even in a format that has XML, which no schema describes.
    """
    strict = [function for function in functions if function.strict is True]
    grammar.check_schemas([function.arguments_schema() for function in strict], "tools")
    openers = " | ".join(_marker(opener, tokens) for opener in call_format.openers)
    closer = f"({_marker(call_format.closer, tokens)})? {_BLANK}" if call_format.closer else ""
    bodies = f'call | "[" call ("," call)* {_BLANK} "]"' if parallel else f'call | "[" call {_BLANK} "]"'
    if isinstance(call_format.syntax, Named):
        bodies += " | named_call"
    rules = [
        f"start: answer | first_opener body more | call {_BLANK} more",
        'more: (opener body | ";" call)*' if parallel else 'more: ""',
        f"opener: {openers}",
        f"body: {_BLANK} ({bodies}) {_BLANK} {closer}",
        "call: " + " | ".join(f"call{index}" for index in range(len(functions))),
        "any_arguments: " + grammar.json_rule({"type": "object"}, "tools"),
    ]
    if answer:
        rules += ["first_opener: opener", grammar.as_rule(answer, "answer")]
    else:
        rules += [f"answer: {_ANY_TEXT}", *_until("first_opener", call_format.openers, tokens)]

    named_calls = []
    for index, function in enumerate(functions):
        arguments = "any_arguments"
        if function.strict is True:
            arguments = f"arguments{index}"
            rules.append(f"{arguments}: {grammar.json_rule(function.arguments_schema(), 'tools')}")
        name = quote(f'"{function.name}"')
        if answer:  # cut where JSON is, or the lexer would follow this and lose a JSON answer that starts alike
            rules.append(f'head{index}: " "? "\\n"? "{{" "\\"name\\"" ": " {name} ", " arguments_key ": "')
        else:  # lazy, so that it wins over free text
            rules.append(f"head{index}[lazy]: BEFORE_NAME {name} AFTER_NAME")
        rules.append(f'call{index}: head{index} " "? {arguments} {_BLANK} "}}"')
        named_calls.append(f"{quote(function.name)} after_name {arguments}")
    rules += [
        'arguments_key: "\\"arguments\\"" | "\\"parameters\\""',
        f"BEFORE_NAME: /{BEFORE_NAME}/",
        f"AFTER_NAME: /{AFTER_NAME}/",
    ]
    if isinstance(call_format.syntax, Named):
        call_id, args = (_marker(marker, tokens) for marker in call_format.inner_markers)
        rules.append("named_call: " + " | ".join(named_calls))
        rules.append(f"after_name: (({call_id}) /[a-zA-Z0-9]{{9}}/)? ({args})?")
    return grammar.from_lark("\n".join(rules), answer.field if answer and not strict else "tools")


def after_thinking(constraint: Constraint, markers: ThinkingFormat, tokens: Tokens, opened: bool) -> Constraint:
    """Any thinking, and then what the constraint allows. `opened`: the prompt has begun the thinking."""
    start = r"start: thought /\n{1,2}/? reply"
    rules = [*_until("thought", (markers.closer,), tokens), grammar.as_rule(constraint, "reply")]
    if not opened:
        start = r"start: (thought_opener thought /\n{1,2}/?)? reply"
        rules += _until("thought_opener", (markers.opener,), tokens, before=_BLANK)
    fallback = constraint.fallback and after_thinking(constraint.fallback, markers, tokens, opened)
    return Constraint(Source("lark", "\n".join([start, *rules])), constraint.field, fallback)


def _marker(text: str, tokens: Tokens) -> str:
    return f"<[{tokens[text]}]> | {quote(text)}" if text in tokens else quote(text)


def _until(name: str, markers: tuple[str, ...], tokens: Tokens, before: str = f"{_SOME_TEXT}?") -> list[str]:
    """The rules for text that ends with the first of the markers to appear."""
    alternatives = [f"{name}_spelled", *(f"{before} <[{tokens[text]}]>" for text in markers if text in tokens)]
    return [
        f"{name}: " + " | ".join(alternatives),
        f"{name}_spelled[lazy]: {before} ({' | '.join(map(quote, markers))})",
    ]
