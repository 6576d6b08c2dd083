"""The `baton` command. Each command imports its work when it runs, so that help and mistakes are answered at once."""

import json
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from baton import __version__
from baton.common.errors import UserError
from baton.deploy.bench.command import bench
from baton.deploy.command import sizing
from baton.deploy.command.flags import with_config_flags
from baton.deploy.command.launch_line import LaunchCommand
from baton.deploy.config import AUTOSCALING, Config
from baton.deploy.keys import first_key
from baton.deploy.merging import ENVIRONMENT

DEFAULT_URL = "http://127.0.0.1:8000"
_CONTEXT: dict[str, Any] = {
    "help_option_names": ["-h", "--help"],
    "token_normalize_func": lambda name: name.replace("_", "-"),
}

Url = Annotated[str, typer.Option("--url", help="The server's address.")]
ApiKey = Annotated[
    str | None,
    typer.Option("--api-key", envvar=ENVIRONMENT["api_key"], callback=first_key, help="The server's API key."),
]
AdminKey = Annotated[
    str | None,
    typer.Option(
        "--admin-api-key", envvar=ENVIRONMENT["admin_api_key"], callback=first_key, help="Its admin key, if it has one."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the server's whole reply as JSON.")]

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=_CONTEXT)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"baton {__version__}")
        raise typer.Exit


@app.callback()
def baton(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """An LLM server that reads prompts (prefill) and generates tokens (decode) in separate processes."""


@app.command(cls=LaunchCommand)
@with_config_flags
def serve(config: Config) -> None:
    """Serve a model over HTTP.

    The router takes requests and hands them to pipelines. A pipeline is one copy of the model. A prefill pipeline reads
    prompts and sends their KV cache to a decode pipeline, which generates the tokens.

    A pipeline's layers are divided among its stages. A stage is one process, or with tensor parallelism one process for
    each rank. A step is one forward pass over a batch. Each pipeline keeps KV cache in a pool of fixed-size blocks.

    Other flags of vLLM and SGLang are accepted if Baton does not need them, or refused with what to do instead.
    """
    from baton.deploy.command.serve import serve

    serve(config)


@app.command(cls=LaunchCommand)
@with_config_flags
def plan(
    config: Config,
    device_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The memory of one GPU, such as 24GiB. Default: plan for this host's CPU."),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many GPUs there are. Default: one for each process.")
    ] = None,
    gpus_per_host: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The GPUs of one host, which TP stays within. Default: 8.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON, in bytes and tokens.")] = False,
) -> None:
    """Show how a server would use memory, without starting it.

    It takes the same flags as `baton serve`, whose help defines their words.
    """
    size = None if device_memory is None else parse_size(device_memory)
    from baton.deploy.command.plan import show_plan

    show_plan(config, size, gpus, gpus_per_host, as_json)


@app.command(cls=LaunchCommand)
@with_config_flags
def run_batch(
    config: Config,
    input_file: Annotated[
        Path, typer.Option("-i", "--input-file", metavar="FILE", help="The requests, one JSON object a line.")
    ],
    output_file: Annotated[
        Path, typer.Option("-o", "--output-file", metavar="FILE", help="The results, in the order that they end.")
    ],
) -> None:
    """Answer a file of requests in OpenAI's batch format, with no server.

    A bad line gets an error line, and the others go on. If it is stopped or killed, the same command resumes.

    It takes the same flags as `baton serve`, whose help defines their words.
    """
    from baton.deploy.command.run_batch import run_batch

    run_batch(config, input_file, output_file)


@app.command()
def check(
    device: Annotated[
        Literal["auto", "cpu", "cuda"], typer.Option(help="What to check. auto picks cuda if there is a GPU.")
    ] = "auto",
) -> None:
    """Check this host's GPUs before you serve on them.

    With a small random model, it tries the driver, the kernels, CUDA graphs, NCCL between every pair of cards, tensor
    parallelism and a transfer of KV cache. It reports bandwidths, and a cure for each failure.
    """
    from baton.deploy.check.command import check

    check(device)


@app.command()
def status(url: Url = DEFAULT_URL, api_key: ApiKey = None, admin_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Show the pipelines of a running server, what is wanted of it, and what it waits for.

    A pipeline is one copy of the model, and its epoch goes up by one each time that it is replaced. The columns held,
    cached and free count tokens of its KV pool: in use by requests, kept for prefixes that may return, and empty.
    """
    from baton.deploy.command.remote import Server

    _show(Server(url, admin_key or api_key).state(), as_json)


@app.command()
def scale(
    prefill: Annotated[int | None, typer.Option(min=0, metavar="N", help="Pipelines that read prompts.")] = None,
    decode: Annotated[int | None, typer.Option(min=1, metavar="M", help="Pipelines that generate tokens.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Change the number of pipelines of a running server.

    A pipeline is one copy of the model. A number that you leave out stays as it is.
    """
    if prefill is None and decode is None:
        raise UserError("Say what to scale to, with --prefill N, --decode M or both.")
    from baton.deploy.command.remote import Server

    _show(Server(url, admin_key or api_key).scale(prefill, decode), as_json)


@app.command()
def rollout(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face model id, or a folder on the server's hosts.")
    ],
    revision: Annotated[str | None, typer.Option(help="The model's branch, tag or commit on Hugging Face.")] = None,
    drain_timeout: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="How long calls may stay on the old weights. Default: until they have kept new ones waiting for 60 s.",
        ),
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Move a running server to other weights of the same architecture and tokenizer.

    It returns once the new weights serve. If they cannot be loaded, the old ones go on serving. To cancel a rollout,
    roll out the old weights.
    """
    if drain_timeout == math.inf:  # JSON cannot carry it
        raise UserError("--drain-timeout should be a finite number of seconds.")
    from baton.deploy.command.remote import Server

    if os.path.isdir(model):  # the server has another working directory
        model = os.path.abspath(model)
    _show(Server(url, admin_key or api_key).roll_out(model, revision, drain_timeout), as_json)


@app.command()
def retire(
    pipeline: Annotated[str, typer.Argument(metavar="PIPELINE", help="Its name in `baton status`, such as decode-0.")],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Replace a pipeline of a running server under another name, for the upkeep of its host.

    Its streams move, and none fails. The replacement goes to another host if one has room.
    """
    from baton.deploy.command.remote import Server

    _show(Server(url, admin_key or api_key).retire(pipeline), as_json)


@app.command(cls=LaunchCommand)
@with_config_flags
def stop(config: Config) -> None:
    """Remove a named cluster: its pipelines, its supervisor and its routers. Running requests fail.

    It needs --ray-address and --cluster-name. It takes the other flags of `baton serve` too, and ignores them.
    """
    if not (config.ray_address and config.cluster_name):
        raise UserError("Say which cluster to stop, with --ray-address and --cluster-name.")
    from baton.deploy.cluster.ray_session import joined_ray

    with joined_ray(config.ray_address, config.cluster_name):
        from baton.deploy.cluster.named import stop_cluster

        if not stop_cluster(config.cluster_name):
            raise UserError(f"There is no cluster {config.cluster_name} on the Ray at {config.ray_address}.")
    print(f"The cluster {config.cluster_name} is stopped.")


app.command()(bench)
app.command(cls=LaunchCommand)(with_config_flags(sizing.profile))
app.command(cls=LaunchCommand)(with_config_flags(sizing.size, unused=AUTOSCALING))


def _show(state: dict[str, Any], as_json: bool) -> None:
    from baton.deploy.command.remote import show_state

    if as_json:
        print(json.dumps(state, indent=2))
    else:
        show_state(state)


def parse_size(text: str) -> int:
    """Bytes in a size such as 24GiB or 80GB. A bare number is refused, since it could mean either bytes or GiB."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([kmgt])(i?)b?", text.strip().lower())
    size = 0
    if match:
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        power = "kmgt".index(prefix) + 1
        size = int(float(number) * base**power)
    if not size:
        raise UserError(f"--device-memory should be a size with its unit, such as 24GiB or 80GB, not {text!r}.")
    return size


def parse_serve_args(args: Sequence[str]) -> Config:
    """The config that `baton serve ARGS` would run with. Raises UserError as the command would."""
    parser = typer.Typer(add_completion=False)
    command = with_config_flags(lambda config: config, set_up=lambda *_: None)
    parser.command(cls=LaunchCommand, context_settings=_CONTEXT)(command)
    config = _run(parser, args)
    if not isinstance(config, Config):  # --help
        raise SystemExit(config)
    return config


def _run(commands: typer.Typer, args: Sequence[str]) -> object:
    try:
        return typer.main.get_command(commands).main(list(args), "baton", standalone_mode=False)
    except typer.TyperException as error:
        raise UserError(error.format_message()) from None


def main(args: Sequence[str] | None = None) -> None:
    if args is None:
        args = sys.argv[1:]
    try:
        code = _run(app, args or ["--help"])
    except UserError as error:
        sys.exit(f"baton: {error}")
    sys.exit(code if isinstance(code, int) else 0)


if __name__ == "__main__":
    main()
