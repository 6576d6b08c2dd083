"""`baton profile`. Its path for GPUs has not been run on one."""

import gc
import platform
import sys
import time
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.shard import tp_obstacle
from baton.common.options import Options, ResolvedOptions
from baton.common.plan import host
from baton.common.plan.resolve import resolve, wants_gpu
from baton.common.plan.search import with_flags
from baton.common.runtime.gpu import describe_gpu
from baton.common.runtime.heap import keep_large_buffers_off_the_heap
from baton.common.stage.kernels import kernels_for
from baton.common.stage.runner import release_garbage
from baton.deploy.check.command import visible_gpus
from baton.deploy.config import Config
from baton.deploy.fitting import read_configs
from baton.deploy.output_files import check_writable, writing
from baton.deploy.profiling.links import time_links
from baton.deploy.profiling.python_speed import Yardstick
from baton.deploy.profiling.steps import time_rank
from baton.deploy.sizing import profile as p
from baton.deploy.sizing.deployment import USUAL_WIDTHS

_BUSY_SHARE = 0.15


def write_profile(launch: Config, output: Path) -> None:
    check_writable(output)
    began, others_before = time.monotonic(), _seconds_of_others()
    profile = measure(launch)
    busy_cores = (_seconds_of_others() - others_before) / (time.monotonic() - began)
    if profile.device.kind == "cpu" and busy_cores > _BUSY_SHARE * (psutil.cpu_count() or 1):
        print(f"Other programs kept {busy_cores:.1f} cores busy, so these times may be too long.", file=sys.stderr)
    with writing(output):
        output.write_bytes(p.encode(profile))
    widths = ", ".join(str(times.tp) for times in profile.ranks)
    print(f"Wrote {output}: {launch.model} on {profile.device.name}, at TP {widths}.")


def measure(launch: Config) -> p.Profile:
    config, given = read_configs(launch), launch.options()
    gpus = visible_gpus()
    if not wants_gpu(given, len(gpus)):
        gpus = []
    widths = _widths(given, config, len(gpus))
    lone = with_flags(given, prefill_replicas=0, decode_replicas=1, decode_pp=1, speculative_algorithm="none")
    config = replace(config, draft=None)
    all_options = [resolve(with_flags(lone, decode_tp=tp), config, gpus=len(gpus)) for tp in widths]
    device = _describe_device(all_options[0])

    keep_large_buffers_off_the_heap()
    gc.freeze()  # as a stage does
    yardstick, ranks = Yardstick(), []
    # It is drawn only between timings.
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("Timing links", total=1 + sum(tp > 1 for tp in widths))
        link, sums = time_links(gpus, widths, lambda: progress.update(task, advance=1, refresh=True))
        for options in all_options:
            kernels = kernels_for(config, options, threads=device.cores)
            try:
                times = time_rank(config, options, kernels, device.cores, yardstick, progress)
            except (MemoryError, torch.OutOfMemoryError):
                raise UserError("One layer of each kind does not fit this device; raise --tp-size.") from None
            ranks.append(msgspec.structs.replace(times, sums=sums.get(times.tp)))
            release_garbage(kernels.device)
    settings = p.settings_of(all_options[0])
    return p.Profile(p.VERSION, launch.model, p.ModelShape.of(config), settings, device, ranks, link, yardstick.speed())


def _seconds_of_others() -> float:
    """The processor time of all but this process and its children that have ended."""
    machine, own = psutil.cpu_times(), psutil.Process().cpu_times()
    return (
        machine.user + machine.nice + machine.system - own.user - own.system - own.children_user - own.children_system
    )


def _widths(given: Options, config: ModelConfig, gpus: int) -> list[int]:
    """Those that the flags name, or else the usual ones that this host's GPUs allow."""
    if not given.model_fields_set & {"prefill_tp", "decode_tp"}:
        return [tp for tp in USUAL_WIDTHS if tp <= max(gpus, 1) and not tp_obstacle(config, tp)]
    widths = sorted({given.prefill_tp, given.decode_tp})
    if 0 < gpus < widths[-1]:
        raise UserError(f"To time the sums over {widths[-1]} ranks, this host needs as many GPUs, and it has {gpus}.")
    return widths


def _describe_device(options: ResolvedOptions) -> p.Device:
    cores = host.cpu_count()
    if options.device == "cuda":
        _, nbytes = describe_gpu()
        return p.Device("cuda", torch.cuda.get_device_name(), nbytes, cores)
    return p.Device("cpu", f"{cores} {platform.machine()} cores", host.memory_bytes(), cores)
