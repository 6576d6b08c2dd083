import pytest

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.plan.resolve import resolve
from baton.deploy.cluster.modes import Plain
from baton.deploy.config import Config
from baton.deploy.engine.joining import first_state


@pytest.fixture
def state(tiny_model, tmp_path):
    """Of a colocated cluster that has no pipeline yet."""
    config, checkpoint = Config(model=str(tiny_model), prefill_replicas=0), pin_checkpoint(str(tiny_model))
    return first_state(
        Plain(), config, {"decode": None}, checkpoint, resolve(config.options(), checkpoint.config, gpus=0), tmp_path, 0
    )


@pytest.fixture(autouse=True)
def ray_never_starts(monkeypatch):
    """Many of Ray's functions start a cluster if there is none, and that one would contact the outside."""
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("this test would have started Ray"))
