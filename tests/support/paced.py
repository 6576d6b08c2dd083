"""`baton serve` with a decode stage that crawls while a file exists, so that streams last as long as a test needs."""

import os
import sys
import time

from baton.decode.actor import DecodeActor
from baton.deploy.command.cli import parse_serve_args
from baton.deploy.command.serve import serve
from baton.deploy.engine.engine import ACTORS

STEP_SECONDS = 0.2


class PacedDecodeActor(DecodeActor):
    def make_model(self, *args):
        model = super().make_model(*args)
        forward, brake = model.forward, os.environ["TEST_BRAKE_FILE"]

        def paced(works, hidden):
            if os.path.exists(brake):
                time.sleep(STEP_SECONDS)
            return forward(works, hidden)

        model.forward = paced
        return model


if __name__ == "__main__":
    from tests.support import paced  # stages import the class by its module's name

    one_token_a_step = [*sys.argv[1:], "--speculative-algorithm", "none"]
    serve(parse_serve_args(one_token_a_step), {**ACTORS, "decode": paced.PacedDecodeActor})
