"""Engines driven with no front, as a library would."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import psutil
import pytest

from baton.common.errors import UserError
from baton.deploy.config import Config
from baton.deploy.engine.engine import open_engine
from baton.router.grammars.grammar import from_choice
from baton.router.intake.errors import RequestError
from baton.router.intake.params import GenerationRequest, Params
from benchmarks.harness.cluster import ROOT, is_alive, wait_for


def smallest(model):
    return Config(model=str(model), device="cpu", prefill_replicas=0, max_total_tokens=4096)


@asynccontextmanager
async def submitted(engine, max_tokens, **fields):
    params = Params(max_tokens=max_tokens, temperature=0, ignore_eos=True)
    request = GenerationRequest(prompts=["Hello"], params=params, id_prefix="test", streamed=True, **fields)
    generation = engine.service.prepare(request)
    async with engine.service.admit(generation):
        with generation:
            yield generation


async def read_all(generation):
    deltas = []
    while more := await generation.read():
        deltas += more
    return deltas


async def text_of(engine, max_tokens=8, **fields):
    async with submitted(engine, max_tokens, **fields) as generation:
        return "".join(delta.text for delta in await read_all(generation))


def run_off_the_main_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


@contextmanager
def left_alone():
    """Yields a function that checks this process, and finds the processes that are new. None may stay."""

    def settings():
        return dict(os.environ), [signal.getsignal(number) for number in signal.Signals], os.getcwd()

    def check():
        assert settings() == before
        assert bystander.poll() is None
        new = set(psutil.Process().children()) - others
        return {process for child in new for process in (child, *child.children(recursive=True))}

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        before, others = settings(), set(psutil.Process().children())
        yield check
        assert check() == set()


def test_an_engine_answers_off_the_main_thread_and_leaves_its_process_as_it_was(tiny_model):
    async def use(check):
        async with open_engine(smallest(tiny_model)) as engine:
            await engine.start()
            sides = ["port", "starboard"]
            assert await text_of(engine, 16, grammar=from_choice(sides, "choice")) in sides
            processes = check()
            (head,) = [process for process in processes if process.name() == "gcs_server"]
            home = Path(head.environ()["HOME"])
            assert (home / "ray_bootstrap_config.yaml").is_file(), "that keeps Ray from asking who hosts it"
        assert not any(map(is_alive, processes)) and not home.exists()
        await asyncio.sleep(0.3)
        assert len(asyncio.all_tasks()) == 1

    with left_alone() as check:
        run_off_the_main_thread(use(check))


async def opened(config):
    async with open_engine(config):
        pytest.fail("it should not have opened")


def test_a_refusal_is_raised_and_leaves_no_process():
    with left_alone(), pytest.raises(UserError, match="The model folder '/no/such/model' does not exist"):
        asyncio.run(opened(smallest("/no/such/model")))


def test_a_program_whose_files_were_upgraded_is_told_to_restart(tiny_model, monkeypatch):
    monkeypatch.setattr("baton.deploy.engine.driver._RELEASE", "0.0.1+old")
    with pytest.raises(UserError, match=r"imported Baton 0\.0\.1\+old, but its files are now"):
        asyncio.run(opened(smallest(tiny_model)))


@pytest.mark.slow
def test_if_the_ray_driver_is_killed_each_request_gets_its_ending_and_no_process_stays(tiny_model):
    async def use(check):
        async with open_engine(smallest(tiny_model)) as engine:
            await engine.start()
            processes = check()
            (driver,) = [process for process in processes if "baton.deploy.engine.driver_main" in process.cmdline()]
            (info,) = engine.cluster.pipeline_infos.values()
            psutil.Process(info.stages[0]["pid"]).suspend()
            async with submitted(engine, 8) as generation:
                driver.kill()
                with pytest.raises(RequestError):
                    await read_all(generation)
            with pytest.raises(UserError, match="The process that drives Ray"):
                await engine.failure()
        return processes

    with left_alone() as check:
        processes = run_off_the_main_thread(use(check))
        wait_for(lambda: not any(map(is_alive, processes)), "the sweeper")


def beside_own_ray(model):
    """Its Ray starts through Baton's own code too, and so contacts nobody."""
    from baton.deploy.cluster.ray_session import local_ray

    async def use():
        async with open_engine(smallest(model)) as first:
            async with open_engine(smallest(model)) as second:
                await asyncio.gather(first.start(), second.start())
                text = await text_of(second)
            assert await text_of(first) == text != ""

    with local_ray(1, 0):
        import ray

        @ray.remote
        class Trainer:
            def pid(self):
                return os.getpid()

        trainer = Trainer.remote()
        pid, before = ray.get(trainer.pid.remote()), dict(os.environ)
        asyncio.run(use())
        assert (ray.get(trainer.pid.remote()), dict(os.environ)) == (pid, before)
        assert ray.util.placement_group_table() == {}


@pytest.mark.slow
def test_two_engines_run_at_once_in_a_program_that_has_its_own_ray(tiny_model):
    program = f"import sys; from {__name__} import beside_own_ray; beside_own_ray(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, tiny_model], cwd=ROOT, check=True)
