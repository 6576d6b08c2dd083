"""Checkpoints that are spelled like published ones, against transformers with the same values in float32."""

import pytest

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.tensors import check_index
from benchmarks.harness.checkpoints import random_prompt
from tests.support.pipelines import LocalPipeline, assert_close
from tests.support.published import SPELLINGS, write_published

PROMPT = random_prompt(70)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_published_spelling_loads_and_matches_transformers(tmp_path, tmp_path_factory, name):
    oracle = write_published(tmp_path, tmp_path_factory.mktemp("reference"), SPELLINGS[name])
    check_index(tmp_path, read_config(tmp_path))
    pipeline = LocalPipeline(tmp_path, pp=2, cpu_arithmetic="float32")
    assert_close(pipeline.greedy(PROMPT, 3), oracle.greedy(PROMPT, 3))
