from types import SimpleNamespace as Fake

import pytest

from baton.common.errors import UserError
from baton.deploy.cluster.failures import ReplacementFailures
from baton.deploy.cluster.shares import NoRoomError
from baton.router.membership import PipelineInfo

TIMEOUT = 300
FULL = UserError("The disk is full; free some space.")


class World:
    def __init__(self, local_prefill_tokens=16):
        self.now = 0
        self.pipeline_infos = {name: PipelineInfo(name, name[:-2]) for name in ("prefill-0", "decode-0", "decode-1")}
        cluster = Fake(pipeline_infos=self.pipeline_infos, options=Fake(local_prefill_tokens=local_prefill_tokens))
        self.failures = ReplacementFailures(cluster, TIMEOUT, lambda: self.now)

    def fail(self, now, *pipelines, error=FULL):
        """Returns the reason if the server has given up by then."""
        self.now = now
        for pipeline in pipelines:
            self.failures.note(self.pipeline_infos[pipeline], error)
        return self.failures.fatal


def test_the_server_gives_up_once_every_decode_pipeline_has_failed_for_the_timeout():
    world = World()
    assert not world.fail(0, "decode-0")
    assert not world.fail(1000, "decode-0"), "the other one serves, or is starting"
    assert not world.fail(1000, "decode-1")
    assert not world.fail(999 + TIMEOUT, "decode-0", "decode-1")
    assert world.fail(1000 + TIMEOUT, "decode-1").endswith(f"decode-1 cannot be replaced: {FULL}")


@pytest.mark.parametrize(("local_prefill_tokens", "gives_up"), [(16, False), (0, True)])
def test_lost_prefill_ends_the_server_only_if_decode_may_not_read_prompts(local_prefill_tokens, gives_up):
    world = World(local_prefill_tokens)
    world.fail(0, "prefill-0")
    assert bool(world.fail(TIMEOUT, "prefill-0")) == gives_up


def test_a_server_that_lacks_only_room_says_so_and_waits_for_ever():
    world = World()
    world.fail(0, "decode-0", "decode-1")
    assert not world.fail(1e6, "decode-0", "decode-1", error=NoRoomError("Ray found no room."))
    assert world.pipeline_infos["decode-0"].problem == "decode-0 cannot be replaced: Ray found no room."
    assert not world.fail(1e6, "decode-0", "decode-1")


def test_slow_placement_between_failed_loads_pauses_the_count_and_does_not_restart_it():
    world, both = World(), ("decode-0", "decode-1")
    world.fail(0, *both)
    for gives_up in (False, False, True):
        assert not world.fail(world.now + 30, *both, error=NoRoomError("Ray found no room."))
        assert bool(world.fail(world.now + TIMEOUT / 3, *both)) == gives_up


def test_finding_room_ends_a_lack_of_room_but_no_other_problem():
    world = World()
    world.fail(0, "decode-0", error=NoRoomError("Ray found no room."))
    world.fail(0, "decode-1")
    for info in world.pipeline_infos.values():
        world.failures.found_room(info)
    assert [name for name, info in world.pipeline_infos.items() if info.problem] == ["decode-1"]


def test_a_pipeline_that_became_ready_has_no_problem_and_starts_its_count_again():
    world = World()
    world.fail(0, "decode-0", "decode-1")
    world.failures.clear(world.pipeline_infos["decode-0"])
    assert world.pipeline_infos["decode-0"].problem is None
    assert not world.fail(TIMEOUT, "decode-0", "decode-1")


def test_a_pipeline_that_takes_the_name_of_a_removed_one_starts_its_own_count():
    world = World()
    world.fail(0, "decode-0", "decode-1")
    world.pipeline_infos["decode-0"] = PipelineInfo("decode-0", "decode")
    world.failures.forget_removed()
    assert not world.fail(TIMEOUT, "decode-0", "decode-1")


def test_a_fault_of_the_router_goes_to_the_log_and_not_to_clients(caplog):
    world = World()
    world.fail(0, "decode-0", error=KeyError("detail"))
    assert (
        world.pipeline_infos["decode-0"].problem == "decode-0 cannot be replaced: KeyError in the router; see its log."
    )
    assert "detail" in caplog.text
