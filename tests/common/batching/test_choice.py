import pytest
import torch

from baton.common.batching.choice import with_choice
from baton.common.models.families.deepseek import GlmMoeDsa
from baton.kernels.program import Program
from benchmarks.harness import synthetic

# Among these are the bits of every 16-bit NaN and subnormal.
POSITIONS = torch.arange(2**17, dtype=torch.int32).mul(16383).view(2, -1)
CONFIG = synthetic.config(
    2, 1, 16, 8, 8, windows=(0, 0), family=GlmMoeDsa(index_topk=2**16, indexer_types=("full", "shared"))
)


class Choosing(Program):
    def run(self, hidden, batches, keep=None):
        batches[0].chosen.copy_(POSITIONS)
        return hidden


class Sharing(Program):
    def run(self, hidden, batches, keep=None):
        self.chosen = batches[0].chosen
        return hidden


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_choice_crosses_a_stages_edge_exactly(dtype):
    hidden, sharing = torch.randn(2, 8).to(dtype), Sharing()
    batches = [synthetic.batch([(2, 2)], [[0]], 4, "cpu")]
    sent = with_choice(Choosing(), CONFIG, (0, 1)).run(hidden, batches)
    assert (sent.shape, sent.dtype) == ((2, CONFIG.activation_width(1)), dtype)
    assert torch.equal(with_choice(sharing, CONFIG, (1, 2)).run(sent, batches), hidden)
    assert torch.equal(sharing.chosen, POSITIONS)
