import shutil

import pytest

from baton.common.checkpoints.tokenizer import export
from baton.common.errors import UserError
from benchmarks.harness.checkpoints import edit_config


def test_a_setting_that_the_exported_tokenizer_would_lose_is_refused_by_name(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_config(folder, file="tokenizer_config.json", split_special_tokens=True)
    with pytest.raises(UserError, match="split_special_tokens"):
        export(folder)
