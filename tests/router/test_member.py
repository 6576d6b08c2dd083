import asyncio
from unittest.mock import AsyncMock, Mock

from baton.router.member import Member
from baton.router.membership import Question, StoppedError


def test_while_the_cluster_is_being_stopped_the_other_routers_just_give_no_answer():
    cluster = Mock()
    Member(cluster, Mock(ask=AsyncMock(side_effect=StoppedError("It was stopped."))), Mock())
    assert asyncio.run(cluster.ask(Question("counts", ()))) == {}
