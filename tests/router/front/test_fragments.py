import json
import random

from baton.router.front.fragments import PART_BYTES, GrowingFields, encode_in_parts
from baton.router.intake.budget import Budget
from baton.router.intake.reply_budget import replying


def test_fields_that_grow_and_fork_encode_as_plain_ones_do_and_shared_bytes_count_once():
    rng, replies = random.Random(0), Budget(2**30, small=0)
    texts = ["", "a", '"\\\0', "é\u2028", "x" * PART_BYTES]
    fields, expected = GrowingFields(), {"text": "", "items": []}
    forks = []
    with replying(replies):
        for _ in range(100):
            items = [None, 1.5, {"a": ["\0"]}]
            more = {"text": rng.choice(texts), "items": rng.choices(items, k=rng.randint(0, 2))}
            fields.extend(more)
            expected = {name: expected[name] + more[name] for name in more}
            if rng.random() < 0.1:
                forks.append((fields.fork(), expected))
        values = len(fields) * (1 + len(forks))
        for_objects = replies.used - sum(map(len, encode_in_parts(fields)))
    assert 1024 * values - 2 * 256 - 30 < for_objects <= 1024 * values
    for fork, plain in [*forks, (fields, expected)]:
        assert json.loads(b"".join(encode_in_parts([1, {**fork, "last": "\0"}]))) == [1, plain | {"last": "\0"}]
