"""The grammars of a chat reply: forced calls, calls that the model may choose, and thinking before either."""

import re
from collections import defaultdict
from collections.abc import Mapping

from baton.common.grammar.protocol import Source
from baton.common.thinking import LONGEST_BLANK
from baton.router.grammars import grammar
from baton.router.grammars.grammar import quote
from baton.router.intake.params import Constraint
from baton.router.parsing.call_bodies import Named
from baton.router.parsing.channels import FINAL, MESSAGE, PREAMBLE
from baton.router.parsing.formats import HARMONY, HARMONY_THINK, CallFormat, ThinkingFormat
from baton.router.parsing.tool_calls import AFTER_NAME, BEFORE_NAME, call_head
from baton.router.parsing.tools import Function

Tokens = Mapping[str, int]
"""The added tokens that markers hold. A grammar matches one only by its id, and a model may also spell it out."""

_ANY_TEXT = "/(?s:.*)/"
_SOME_TEXT = "/(?s:.+)/"
_BLANK = rf"/[ \n]{{1,{LONGEST_BLANK}}}/?"
_FIELDS = {"{number}": "/[0-9]{1,6}/", "{id}": "/[a-zA-Z0-9]{9}/"}  # of a call's head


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
    arguments, rules = _arguments(functions)
    bodies = f'call | "[" call ("," call)* {_BLANK} "]"' if parallel else f'call | "[" call {_BLANK} "]"'
    if isinstance(call_format.syntax, Named):
        rules += _named_call(call_format.syntax, arguments, tokens)
        bodies += " | named_call"
        if parallel and call_format.unmarked:
            bodies += f" ({_BLANK} named_call)*"
    closer = f"({_marker(call_format.closer, tokens)})? {_BLANK}" if call_format.closer else ""
    rules += [
        'more: (opener body | ";" call)*' if parallel else 'more: ""',
        "opener: " + " | ".join(_marker(opener, tokens) for opener in call_format.openers),
        f"body: {_BLANK} ({bodies}) {_BLANK} {closer}",
        *_json_call(arguments, beside_json=answer is not None),
    ]
    if answer:
        rules += ["first_opener: opener", grammar.as_rule(answer, "answer")]
    else:
        rules += [f"answer: {_ANY_TEXT}", *_until("first_opener", call_format.openers, tokens)]
    start = f"start: answer | first_opener body more | call {_BLANK} more"
    return grammar.from_lark("\n".join([start, *rules]), _field(functions, answer))


def channels_grammar(functions: list[Function], tokens: Tokens, answer: Constraint | None) -> Constraint:
    """Harmony's messages: any thinking, and then one call, or else `answer` in the final channel."""
    arguments, rules = _arguments(functions)
    replies = f"{_marker(FINAL + MESSAGE, tokens)} answer"
    if functions:
        assert isinstance(HARMONY.syntax, Named)
        rules += _named_call(HARMONY.syntax, arguments, tokens)
        replies += " | named_call"
    if functions and not answer:
        replies += f" | {_marker(PREAMBLE, tokens)} message named_call"
    rules += _until("message", (HARMONY_THINK.closer,), tokens)
    rules.append(grammar.as_rule(answer, "answer") if answer else f"answer: {_ANY_TEXT}")
    start = f"start: ({_marker(HARMONY_THINK.opener, tokens)} message)? ({replies})"
    return grammar.from_lark("\n".join([start, *rules]), _field(functions, answer))


def _field(functions: list[Function], answer: Constraint | None) -> str:
    """The request's field that an error in the grammar is most likely about."""
    any_strict = any(function.strict is True for function in functions)
    return answer.field if answer and not any_strict else "tools"


def _arguments(functions: list[Function]) -> tuple[list[tuple[str, str]], list[str]]:
    """Each function's name with the name of the rule for its arguments, and those rules."""
    grammar.check_schemas([each.arguments_schema() for each in functions if each.strict is True], "tools")
    arguments = []
    rules = ["any_arguments: " + grammar.json_rule({"type": "object"}, "tools")]
    for index, function in enumerate(functions):
        rule = "any_arguments"
        if function.strict is True:
            rule = f"arguments{index}"
            rules.append(f"{rule}: {grammar.json_rule(function.arguments_schema(), 'tools')}")
        arguments.append((function.name, rule))
    return arguments, rules


def _json_call(arguments: list[tuple[str, str]], beside_json: bool) -> list[str]:
    """The rules for `call`, a JSON object with a name and arguments."""
    rules = [
        "call: " + " | ".join(f"call{index}" for index in range(len(arguments))),
        'arguments_key: "\\"arguments\\"" | "\\"parameters\\""',
        f"BEFORE_NAME: /{BEFORE_NAME}/",
        f"AFTER_NAME: /{AFTER_NAME}/",
    ]
    for index, (function, rule) in enumerate(arguments):
        name = quote(f'"{function}"')
        if beside_json:  # cut where JSON is, or the lexer would follow this and lose a JSON answer that starts alike
            rules.append(f'head{index}: " "? "\\n"? "{{" "\\"name\\"" ": " {name} ", " arguments_key ": "')
        else:  # lazy, so that it wins over free text
            rules.append(f"head{index}[lazy]: BEFORE_NAME {name} AFTER_NAME")
        rules.append(f'call{index}: head{index} " "? {rule} {_BLANK} "}}"')
    return rules


def _named_call(syntax: Named, arguments: list[tuple[str, str]], tokens: Tokens) -> list[str]:
    """The rules for `named_call`."""
    after_names = defaultdict(list)  # by the text before the name
    for head in syntax.heads:
        before, _, after = head.partition("{name}")
        after_names[before].append(_marker(after, tokens))
    rules, forms = [], []
    for index, (before, afters) in enumerate(after_names.items()):
        rules.append(f"after_name{index}: " + " | ".join(afters))
        calls = " | ".join(f"{quote(name)} after_name{index} {rule}" for name, rule in arguments)
        forms.append(f"{_marker(before, tokens)} ({calls})")
    return [*rules, f"named_call: ({' | '.join(forms)}) {_marker(''.join(syntax.ends), tokens)}"]


def after_thinking(constraint: Constraint, markers: ThinkingFormat, tokens: Tokens, opened: bool) -> Constraint:
    """Any thinking, and then what the constraint allows. `opened`: the prompt has begun the thinking."""
    start = r"start: thought /\n{1,2}/? reply"
    rules = [*_until("thought", (markers.closer,), tokens), grammar.as_rule(constraint, "reply")]
    if not opened:
        start = r"start: (thought_opener thought /\n{1,2}/?)? reply"
        rules += _until("thought_opener", (markers.opener,), tokens, before=_BLANK)
    fallback = constraint.fallback and after_thinking(constraint.fallback, markers, tokens, opened)
    return Constraint(Source("lark", "\n".join([start, *rules])), constraint.field, fallback)


def _pieces(text: str, tokens: Tokens) -> list[str]:
    """Plain text, which may be empty, in turn with a token or a field."""
    longest_first = sorted([*tokens, *_FIELDS], key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, longest_first))})", text)


def _marker(text: str, tokens: Tokens) -> str:
    symbols = []
    for piece in filter(None, _pieces(text, tokens)):
        if piece in tokens:
            symbols.append(f"(<[{tokens[piece]}]> | {quote(piece)})")
        else:
            symbols.append(_FIELDS.get(piece) or quote(piece))
    return " ".join(symbols) or '""'


def _until(name: str, markers: tuple[str, ...], tokens: Tokens, before: str = f"{_SOME_TEXT}?") -> list[str]:
    """The rules for text that ends with the first of the markers to appear. A marker's first token commits to it."""
    rules, alternatives = [], []
    for index, marker in enumerate(markers):
        lead, token = [*_pieces(marker, tokens), ""][:2]
        spelled = f"{name}_spelled{index}"
        rules.append(f"{spelled}[lazy]: {before} {quote(lead + token)}")
        starts = [spelled]
        if token and lead:  # one lexeme, or the text before would take the lead too
            rules.append(f"{spelled.upper()}_LEAD: {before} {quote(lead)}")
            starts.append(f"{spelled.upper()}_LEAD <[{tokens[token]}]>")
        elif token:
            starts.append(f"{before} <[{tokens[token]}]>")
        alternatives.append(f"({' | '.join(starts)}) {_marker(marker.removeprefix(lead + token), tokens)}")
    return [f"{name}: " + " | ".join(alternatives), *rules]
