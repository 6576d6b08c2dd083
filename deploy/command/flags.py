"""Turns the config's fields into Typer options, so that a setting is declared once."""

import inspect
import logging
import os
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from baton.common.options import Options
from baton.deploy.command.config_file import read_settings
from baton.deploy.command.launch_line import TAKEN
from baton.deploy.command.logs import start_logging
from baton.deploy.config import Config
from baton.deploy.merging import (
    ALIASES,
    BOTH_ROLES,
    EP_SIZE,
    EP_SIZE_MEANING,
    OPPOSITES,
    build_config,
    environment_settings,
)
from baton.deploy.setting import Setting, plain_name
from baton.deploy.speculative_config import SPECULATIVE_CONFIG

log = logging.getLogger(__name__)

_METAVARS = {int: "N", float: "F", Path: "PATH"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _set_up_process(config: Config, notes: list[str]) -> None:
    start_logging(config)
    for note in notes:
        log.info("%s", note)
    os.environ.update(config.hub_environment())


def with_config_flags(
    command: Callable[..., object],
    set_up: Callable[[Config, list[str]], None] = _set_up_process,
    unused: Collection[str] = (),
) -> Callable[..., object]:
    """Give a `LaunchCommand` every serve flag, beside its own, and call it with the resulting Config first.

    `unused` settings stay out of the Config. If the command has its own flag of that name, the file is its default.
    """
    _config, *declared = inspect.signature(command).parameters.values()
    own = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in declared]
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    own_names = {parameter.name for parameter in own}
    parameters = [context, *own, *(each for each in _config_parameters() if each.name not in own_names)]

    def run(context: typer.Context, model_argument: str | None, config_file: Path | None, **given: Any) -> object:
        own_arguments = {parameter.name: given.pop(parameter.name) for parameter in own}
        from_flags = [Setting(name, str(value), flag(name)) for name, value in given.items() if value is not None]
        if model_argument is not None:
            from_flags.append(Setting("model", model_argument, "MODEL"))
        from_file = read_settings(config_file) if config_file else []
        from_flags += context.meta[TAKEN]
        notes: list[str] = []
        sources = from_file, environment_settings(os.environ), from_flags
        for setting in chain(*sources):
            name = plain_name(setting.name)
            if name in unused and name in own_names:
                own_arguments[name] = own_arguments[name] or setting.text
            elif name in unused:
                notes.append(f"{setting.where} is left out, since `baton {command.__name__}` has no use for it.")
        used = ([each for each in source if plain_name(each.name) not in unused] for source in sources)
        config = build_config(*used, note=notes.append)
        set_up(config, notes)
        return command(config, **own_arguments)

    # Typer reads a command's options from these.
    run.__name__ = command.__name__
    run.__doc__ = command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _config_parameters() -> Iterator[inspect.Parameter]:
    """Values stay text and default to None: the config checks them, and must know which ones were given."""
    model_help = f"A Hugging Face model id, or a folder. Default: {Config.model_fields['model'].default}."
    yield _parameter("model_argument", str, typer.Argument(metavar="MODEL", help=model_help, show_default=False))
    file_help = "A YAML file whose keys are these flags. A flag on the command line overrides the file."
    yield _parameter("config_file", Path, typer.Option("--config", metavar="FILE", help=file_help))

    server_flags_first = sorted(Config.model_fields, key=lambda name: name in Options.model_fields)
    for name in server_flags_first:
        field = Config.model_fields[name]
        if field.annotation is bool:
            yield _switch(name, _help(field), *_spellings(name))
        else:
            yield _option(name, _metavar(field.annotation), _help(field))
    for name, (prefill, decode) in BOTH_ROLES.items():
        yield _option(name, "N", f"Sets both {flag(prefill)} and {flag(decode)}.")
    yield _option(EP_SIZE, "N", EP_SIZE_MEANING)
    yield _option(SPECULATIVE_CONFIG, "JSON", "vLLM's form of the other speculative flags.")
    for name, opposite in OPPOSITES.items():
        yield _switch(name, f"The opposite of {flag(opposite)}.", f"{flag(name)}/{flag('no_' + name)}")


def _spellings(name: str) -> list[str]:
    return [flag(name), *(flag(alias) for alias, target in ALIASES.items() if target == name)]


def _option(name: str, metavar: str, text: str) -> inspect.Parameter:
    return _parameter(name, str, typer.Option(*_spellings(name), help=text, metavar=metavar, show_default=False))


def _switch(name: str, text: str, *spellings: str) -> inspect.Parameter:
    return _parameter(name, bool, typer.Option(*spellings, help=text, show_default=False))


def _parameter(name: str, kind: Any, info: object) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
    )


def _help(field: FieldInfo) -> str:
    sentences = [str(field.description)]
    if get_origin(field.annotation) is Literal:
        sentences.append(f"One of: {', '.join(get_args(field.annotation))}.")
    if has_unstated_default(field):
        sentences.append(f"Default: {field.default}.")
    return " ".join(sentences)


def has_unstated_default(field: FieldInfo) -> bool:
    return field.default is not None and field.annotation is not bool and "Default:" not in str(field.description)


def _metavar(annotation: Any) -> str:
    while get_args(annotation):  # looks inside `X | None` and `Annotated[X, ...]`
        annotation = get_args(annotation)[0]
    return _METAVARS.get(annotation, "TEXT")
