import subprocess
import sys

IMPORTS_OF_THE_THREAD = """
import sys
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.plan.resolve import resolve
from baton.deploy.config import Config
from baton.deploy.engine import channel, engine

config = Config(model=sys.argv[1])
checkpoint = pin_checkpoint(config.model)
cluster = engine.Cluster(resolve(config.options(), checkpoint.config, gpus=0), 1)
before = set(sys.modules)
engine.make_service(config, cluster, channel.ClusterAccess(0, cluster.options, None, checkpoint, has_folder=True))
# Codecs load on first use, and import nothing further.
print([name for name in set(sys.modules) - before if not name.startswith("encodings.")])
"""


def test_the_thread_that_loads_the_tokenizer_imports_nothing(tiny_model):
    """A package that two threads import at once can end in a KeyError."""
    assert subprocess.check_output([sys.executable, "-c", IMPORTS_OF_THE_THREAD, tiny_model], text=True) == "[]\n"
