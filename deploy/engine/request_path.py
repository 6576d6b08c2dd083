"""Builds a router's `Service` from the config and the model's small files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton.common.checkpoints.tokenizer import Exported, export
from baton.common.models.shard import experts_of_a_token
from baton.deploy.config import Config, SamplingDefaults
from baton.deploy.engine.channel import ClusterAccess
from baton.router.backend import Backend
from baton.router.generate.service import Service
from baton.router.intake.keys import Keys


def make_service(config: Config, backend: Backend, access: ClusterAccess) -> tuple[Service, Exported]:
    """Runs on a thread while stages start, so it must import nothing: two threads importing one package break it."""
    checkpoint = access.checkpoint
    routed_experts = checkpoint.config.layers * experts_of_a_token(checkpoint.config)
    with _small_files(access) as folder:
        exported = access.tokenizer or export(folder)
        service = Service(
            backend,
            folder=folder,
            exported=exported,
            model=config.model,
            served_name=config.served_name,
            model_type=checkpoint.config.model_type,
            routed_experts=routed_experts,
            vocab_size=checkpoint.config.vocab_size,
            eos_token_ids=checkpoint.config.eos_token_ids,
            chat_template=config.chat_template,
            tool_call_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
            keys=Keys(config.api_key or (), config.admin_api_key or ()),
            other_names=(config.served_model_name or ())[1:],
            template_variables=config.default_chat_template_kwargs,
            seed=config.seed,
            model_defaults=config.generation_config == "auto",
            defaults=(config.override_generation_config or SamplingDefaults()).model_dump(exclude_none=True),
        )
    return service, exported


@contextmanager
def _small_files(access: ClusterAccess) -> Iterator[Path]:
    """A folder that holds them. A copy lasts only for the start, so a router that is killed leaves none behind."""
    if access.has_folder:
        yield access.checkpoint.folder
        access.checkpoint.check_unchanged()
        return
    with tempfile.TemporaryDirectory(prefix="baton-router-") as folder:
        for name, content in access.checkpoint.files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        yield Path(folder)
