import random

import msgspec

from baton.common import messages as m
from baton.common.tokens import SharedPrompt, Tokens, pack, unpack
from tests.support.schedulers import layout


def over_the_wire(commands):
    return unpack(msgspec.msgpack.decode(msgspec.msgpack.encode(pack(commands)), type=list[m.Command]))


def test_tokens_read_like_the_list_of_a_prompt_and_its_answer():
    rng, plain = random.Random(0), list(range(100, 109))
    tokens = Tokens(SharedPrompt(plain[:5]), [105, 106, m.FEED])
    tokens.put(7, 107)
    tokens.put(8, 108)
    assert list(tokens) == plain == [tokens[index] for index in range(-9, 0)]
    for _ in range(500):
        where = slice(*rng.choices([None, *range(-11, 12)], k=2))
        assert tokens[where] == plain[where]


def test_commands_keep_their_own_tokens_on_the_wire_and_share_equal_prompts_across_messages():
    one, other = SharedPrompt([1, 2, 2**31 - 1]), SharedPrompt([1, 2, 4])
    sent = [
        m.Abort(9),
        m.Open(1, 1, Tokens(one, [7]), 3, m.Sampling(4)),
        m.Open(2, 1, Tokens(other), 3, m.Sampling(4)),
        m.Read(3, 1, Tokens(one, [8, 9]), 0, layout("decode-0")),
    ]
    abort, *received = over_the_wire(sent)
    assert abort == sent[0]
    assert [list(each.tokens) for each in received] == [list(each.tokens) for each in sent[1:]]
    (later,) = over_the_wire(sent[3:])
    assert received[0].tokens.prompt is received[2].tokens.prompt is later.tokens.prompt
