"""Schedulers with no model, driven by hand."""

from baton.common import messages as m
from baton.common.options import ResolvedOptions
from baton.common.retention import Paging
from baton.common.scheduler.limits import Limits


def layout(name, stages=1):
    shards = [m.Shard(f"{name}/{stage}", "", (stage, stage + 1), (0, 1)) for stage in range(stages)]
    return m.Layout(name, 1, 1, tuple(shards))


def limits(page_size=16, **changes):
    """A token is one byte, and a block one page."""
    usual = {"pages": 64, "paging": Paging(page_size), "chunk_tokens": 16, "max_running": 64}
    usual |= {"sending_bytes": 1 << 20, "staging_bytes": 1024}
    return Limits(**usual | {"transfer_timeout": 30, "attention_knee": 1e9} | changes)


def next_step(scheduler, now=0.0, silent=()):
    """Every receiver lends what it is asked for at once, and repays nothing, except the `silent` ones."""
    while True:
        step = scheduler.next_step(now)
        borrows = [each for _, each in scheduler.take_mail() if each.lender[0] not in silent]
        for borrow in borrows:
            scheduler.message(m.Loan(scheduler.layout.identity, borrow.link, 1, lent=borrow.wanted), now)
        if step or not borrows:
            return step


def steps(scheduler, now=0.0, silent=()):
    """All that the scheduler will issue before it hears anything."""
    return list(iter(lambda: next_step(scheduler, now, silent), None))


def finish(scheduler, step, error=None, now=0.0):
    samples = tuple(m.Sample(7) for work in step.works if work.sample)
    scheduler.message(m.StepDone(step.number, 0, error, (), 0, samples), now)


def run(scheduler, silent=()):
    """Finish steps until there are none, and return their works."""
    works = []
    while step := next_step(scheduler, silent=silent):
        works += step.works
        finish(scheduler, step)
    return works


def events(scheduler, kind):
    return [event for event in scheduler.take_events() if isinstance(event, kind)]


def resolved(**changes):
    """Options as they are on a CPU, for tests that have no model to resolve them against."""
    usual = {"prefill_pp": 2, "chunked_prefill_size": 256, "context_length": 2048, "kv_transport": "zmq"}
    usual["kernels"] = "native"
    return ResolvedOptions(**usual | {"dtype": "float32", "kv_cache_dtype": "float16", "device": "cpu"} | changes)
