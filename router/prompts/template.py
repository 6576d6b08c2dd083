"""Chat templates, rendered in a sandbox with the names that transformers gives them."""

import json
import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from importlib import resources
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.common.errors import UserError
from baton.router.intake import limits
from baton.router.intake.errors import TOO_LONG, RequestError
from baton.router.prompts import typescript

_GREETING = {"messages": [{"role": "user", "content": "Hello"}], "tools": None, "add_generation_prompt": True}

Turn = dict[str, Any]  # a message, as a template gets it


class TemplateInput(NamedTuple):
    """One way to put a conversation to a template."""

    turns: list[Turn]
    tools: list[dict[str, Any]] | None = None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Refusal(Exception):
    """The template has rejected the messages on purpose."""


def _raise_exception(message: str) -> NoReturn:
    raise _Refusal(message)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _mentions_tools(tree: jinja2.nodes.Template) -> bool:
    return any(variable.name == "tools" for variable in tree.find_all(jinja2.nodes.Name))


def supplied_templates(model_type: str) -> dict[str, str]:
    """For a family whose authors publish a program in place of a template."""
    file = resources.files("baton.router.prompts") / f"{model_type}.jinja"
    return {"default": file.read_text(encoding="utf-8")} if file.is_file() else {}


class ChatTemplate:
    """A model's templates by name: `default`, and perhaps `tool_use` for requests with tools."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            trees = {name: environment.parse(sources[name]) for name in ("default", "tool_use") if name in sources}
            self.knows_tools = any(map(_mentions_tools, trees.values()))
            self._templates = {name: environment.from_string(tree) for name, tree in trees.items()}
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template has an error on line {error.lineno}: {error.message}") from None
        self.source = "\n".join(sources[name] for name in trees)
        self._takes_typescript = typescript.VARIABLE in self.source
        self._constants = {"documents": None, **special_tokens}

    def render(self, turns: list[Turn], tools: list[dict[str, Any]] | None = None) -> str:
        return self.render_first([TemplateInput(turns, tools)])

    def render_first(
        self,
        template_inputs: Iterable[TemplateInput],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The first input that the template accepts. If it accepts none, its answer to the first."""
        variables = variables or {}
        deadline = time.thread_time() + limits.TEMPLATE_SECONDS
        failures = []
        for turns, tools in template_inputs:
            fixed: dict[str, object] = {"messages": turns, "tools": tools}
            fixed["add_generation_prompt"] = add_generation_prompt
            if taken := sorted(fixed.keys() & variables.keys()):
                raise RequestError(f"chat_template_kwargs cannot set {taken[0]}.", "chat_template_kwargs")
            if tools and self._takes_typescript:
                fixed[typescript.VARIABLE] = typescript.declarations(tools)
            try:
                return _render_within_limits(self._choose(tools), {**self._constants, **variables, **fixed}, deadline)
            except (RequestError, MemoryError):
                raise
            except Exception as error:  # a template is a program, and may fail in any way on messages that it dislikes
                failures.append((isinstance(error, _Refusal), str(error)))
        on_purpose, cause = failures[0]
        if on_purpose or self._can_render_a_greeting():
            raise RequestError(f"The chat template refused the messages: {cause}", "messages")
        message = f"The server's chat template is broken, and has refused even a plain greeting: {cause}"
        raise RequestError(message, status=500)

    def _choose(self, tools: object) -> jinja2.Template:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            message = "This model has no chat template; use /v1/completions, or start the server with --chat-template."
            raise RequestError(message, "messages")
        return self._templates[name]

    def _can_render_a_greeting(self) -> bool:
        """If it cannot, a failure is not the client's fault."""
        try:
            self._templates.get("default", next(iter(self._templates.values()))).render(self._constants | _GREETING)
        except _Refusal:
            return True  # it works, and wants something else, such as a system message
        except Exception:
            return False
        return True


def _render_within_limits(template: jinja2.Template, variables: Mapping[str, Any], deadline: float) -> str:
    """A template may repeat the tools for each message, or compare each message with every other."""
    pieces = []
    length = 0
    for piece in template.generate(variables):
        pieces.append(piece)
        length += len(piece)
        if length > limits.TEXT_CHARACTERS:
            message = f"messages has more than {limits.TEXT_CHARACTERS} characters."
            raise RequestError(message, "messages", code=TOO_LONG)
        if time.thread_time() > deadline:
            raise RequestError(f"The chat template needs over {limits.TEMPLATE_SECONDS} s for messages.", "messages")
    return "".join(pieces)
