"""The whole protocol, as frozen msgpack structs.

    router --Command--> scheduler --Relay--> stage 0 --Relay--> ... last stage --StepDone--> scheduler
    router <--Report--- scheduler <--Arrived-- stage <--Piece-- a stage of another pipeline
                        scheduler --Borrow--> the scheduler of another pipeline --Loan--> scheduler

Commands and reports are reliable and ordered while both ends live. Steps are ordered, and a pipeline that loses one
is replaced. Between pipelines, a message may be late, repeated or lost, and a piece may be corrupt.
All ranges are half-open.

A `request` numbers one choice of one prompt. It takes 63 bits, is unique across routers, and a lower one is older.
An `attempt` counts the tries at a request, from 1.
"""

from baton.common.messages.control import *  # noqa: F403
from baton.common.messages.parts import *  # noqa: F403
from baton.common.messages.stages import *  # noqa: F403
