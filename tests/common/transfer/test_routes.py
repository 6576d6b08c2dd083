import itertools
from collections import Counter

import pytest

from baton.common import messages as m
from baton.common.transfer.routes import routes

HEADS = 2


def layout(cuts, tp=1):
    heads = [(rank * HEADS // tp, max(rank * HEADS // tp + 1, (rank + 1) * HEADS // tp)) for rank in range(tp)]
    parts = itertools.product(itertools.pairwise(cuts), heads)
    return m.Layout("", 1, tp, tuple(m.Shard(str(index), "", *part) for index, part in enumerate(parts)))


def all_routes(source, target):
    return [(index, *route) for index in range(len(source.shards)) for route in routes(source, index, target)]


def test_three_stages_feed_two():
    found = [
        (index, to.name, layers) for index, to, layers, _ in all_routes(layout([0, 10, 20, 30]), layout([0, 15, 30]))
    ]
    assert found == [(0, "0", (0, 10)), (1, "0", (10, 15)), (1, "1", (15, 20)), (2, "1", (20, 30))]


@pytest.mark.parametrize(("source_tp", "target_tp"), list(itertools.product((1, 2, 4), repeat=2)))
def test_every_receiver_gets_each_of_its_layers_and_heads_once(source_tp, target_tp):
    target = layout([0, 1, 4, 5], target_tp)

    def cells(shard, layers, heads):
        return itertools.product([shard.name], range(*layers), range(*heads))

    sent = Counter(cell for _, *route in all_routes(layout([0, 2, 5], source_tp), target) for cell in cells(*route))
    assert sent == Counter(cell for shard in target.shards for cell in cells(shard, shard.layers, shard.heads))
