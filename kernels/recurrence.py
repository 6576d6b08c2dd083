"""The recurrence of Gated DeltaNet and Mamba 2, and how its snapshot is laid out. Importing this needs no torch.

Each head has a float32 state of [key features, value features]. A token does this to it:

    update = rate * (value - decay * key @ state)   # with the delta rule
    update = rate * value                           # without it
    state = decay * state + outer(key, update)
    result = query @ state + skip * value

With step = softplus(a + bias), the decay is exp(step * slope). With the delta rule, the rate is sigmoid(b), a key has
length 1, and a query 1 / sqrt(key features). Without it, the rate is the step.

Every kernel set goes token by token, so a state depends only on the tokens before it, however they were divided into
steps. A tentative token does not change the stored state. Its key, update and decay are kept beside it, and are folded
in by the same arithmetic when a later step starts after that token.
"""

import math
from dataclasses import dataclass

KEY_NORM_EPS = 1e-6
VALUE_GRAIN = 16
"""The widest vector of any kernel set. A value's features must fill whole ones."""


@dataclass(frozen=True)
class Recurrence:
    """The shape of one group of heads, which share their queries and keys."""

    heads: int
    key_size: int
    value_size: int
    delta_rule: bool

    @property
    def values(self) -> int:
        return self.heads * self.value_size

    @property
    def inputs(self) -> int:
        """A token's query, its key, and each head's value."""
        return 2 * self.key_size + self.values

    @property
    def controls(self) -> int:
        """With the delta rule, each head's b. Then each head's a."""
        return self.heads * (1 + self.delta_rule)

    @property
    def strip_width(self) -> int:
        """A state's columns never meet, so it is computed in strips, which fit a core's nearest cache."""
        return math.gcd(self.value_size, 2 * VALUE_GRAIN)

    @property
    def strips(self) -> int:
        return self.values // self.strip_width

    @property
    def tile_height(self) -> int:
        """A strip is cut across into tiles of at most 4 KiB. Each is a row of the snapshot, and must fit a page."""
        return math.gcd(self.key_size, 32)

    @property
    def tiles(self) -> int:
        return self.strips * self.key_size // self.tile_height

    @property
    def tile_floats(self) -> int:
        return self.tile_height * self.strip_width

    @property
    def pending_floats(self) -> int:
        """Of a tentative token: its key, each head's update, each head's decay, and then room for an int32.

        In the first such row, that is the position which the stored state has reached.
        """
        return self.key_size + self.values + self.heads + 1

    @property
    def prepared_floats(self) -> int:
        """Of scratch for each token: its query and key as they are used, each head's decay, and each head's rate."""
        return 2 * (self.key_size + self.heads)
