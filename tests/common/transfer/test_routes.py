import itertools
from collections import Counter

import pytest

from baton.common import messages as m
from baton.common.models.state import State
from baton.common.retention import Retention
from baton.common.transfer.routes import routes

HEADS = 8


def layout(cuts, tp=1):
    heads = [(rank * HEADS // tp, (rank + 1) * HEADS // tp) for rank in range(tp)]
    parts = itertools.product(itertools.pairwise(cuts), heads)
    return m.Layout("", 1, tp, tuple(m.Shard(str(index), "", *part) for index, part in enumerate(parts)))


def all_routes(source, target):
    return [(index, *route) for index in range(len(source.shards)) for route in routes(source, index, target)]


def test_three_stages_feed_two():
    found = [
        (index, to.name, each.layers) for index, to, each in all_routes(layout([0, 10, 20, 30]), layout([0, 15, 30]))
    ]
    assert found == [(0, "0", (0, 10)), (1, "0", (10, 15)), (1, "1", (15, 20)), (2, "1", (20, 30))]


@pytest.mark.parametrize(("heads", "on_first_rank"), [(1, False), (2, False), (8, False), (24, False), (3, True)])
@pytest.mark.parametrize(("source_tp", "target_tp"), list(itertools.product((1, 2, 4, 8), repeat=2)))
def test_every_receiver_gets_each_of_its_layers_and_heads_once(source_tp, target_tp, heads, on_first_rank):
    source, target = layout([0, 2, 5], source_tp), layout([0, 1, 4, 5], target_tp)
    state = State("", 0, Retention(), heads, 1, on_first_rank=on_first_rank)

    def cells(shard, layers, queries, with_shared=True):
        own = state.heads_for(queries, HEADS, with_shared=with_shared)
        return set(itertools.product([shard.name], range(*layers), range(*own)))

    sent = Counter()
    for index, receiver, overlap in all_routes(source, target):
        sender = source.shards[index]
        assert cells(sender, *overlap) <= cells(sender, sender.layers, sender.heads)
        sent.update(cells(receiver, *overlap))
    assert sent == Counter(cell for shard in target.shards for cell in cells(shard, shard.layers, shard.heads))
