"""`baton run-batch`: an engine, with a file of requests in front of it, until each has its result."""

import logging
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import uvloop
from tqdm import tqdm

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.errors import UserError
from baton.deploy.batch.input_file import InputFile, open_input
from baton.deploy.batch.output_file import OutputFile, open_output
from baton.deploy.batch.run import Batch
from baton.deploy.cluster.tasks import first_of
from baton.deploy.command.signals import Interrupted, Signals
from baton.deploy.config import Config
from baton.deploy.engine.engine import open_engine
from baton.router.collector import collect_as_memory_grows

log = logging.getLogger(__name__)


def run_batch(config: Config, input_path: Path, output_path: Path) -> None:
    """Both files are checked before the model loads, and a batch that is complete starts no engine."""
    with (
        open_input(input_path) as requests,
        open_output(output_path, requests, _model_name(config)) as results,
        redirect_stdout(sys.stderr),  # the results may be going there
    ):
        if requests.unfinished:
            _run_until_signalled(_colocated_by_default(config), requests, results)
        elif requests.requests:  # or the old results would pass for those of a model that was trained again
            results.begin(pin_checkpoint(config.model, config.revision).weights_digest())
    log.info("%s has the results of all %d lines; %d are errors", output_path, requests.requests, results.errors)


def _model_name(config: Config) -> str:
    """Its digest is in each result's id, so its form is part of the output's format."""
    model = os.path.abspath(config.model) if os.path.isdir(config.model) else config.model
    rounding = f" {config.quantization}" if config.quantization else ""
    return f"{model}@{config.revision or 'main'}{rounding}"


def _colocated_by_default(config: Config) -> Config:
    """A prefill pipeline keeps streams smooth, at a cost in throughput, and a batch has no streams."""
    if config.ray_address or config.model_fields_set & {"prefill_replicas", "prefill_pp", "prefill_tp"}:
        return config
    return config.model_copy(update={"prefill_replicas": 0})


def _run_until_signalled(config: Config, requests: InputFile, results: OutputFile) -> None:
    signals = Signals()
    unfinished_before = requests.unfinished

    async def run() -> None:
        await first_of(_run(config, requests, results), signals.interrupt())

    try:
        uvloop.run(run())
    except (Interrupted, UserError) as error:
        if not signals.received and requests.unfinished == unfinished_before:
            raise
        cause = "Stopped by a signal." if signals.received else error
        if requests.unfinished:
            raise UserError(f"{cause} {requests.unfinished} lines are left, and the same command resumes.") from None
    finally:
        signals.ignore()


async def _run(config: Config, requests: InputFile, results: OutputFile) -> None:
    async with open_engine(config) as engine:
        results.begin(engine.checkpoint.weights_digest())
        await engine.start()
        log.info("Running %d of %d lines", requests.unfinished, requests.requests)
        began = time.monotonic()
        finished = requests.requests - requests.unfinished
        with tqdm(total=requests.requests, initial=finished, unit="line", disable=None) as bar:
            batch = Batch(config, engine.service, results, bar.update)
            await first_of(batch.run(requests), engine.failure(), collect_as_memory_grows())
        log.info(
            "Read %d prompt tokens, of which %d were cached, and generated %d in %.1f s",
            batch.prompt_tokens,
            batch.cached_tokens,
            batch.completion_tokens,
            time.monotonic() - began,
        )
