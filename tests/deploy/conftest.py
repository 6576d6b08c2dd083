import pytest


@pytest.fixture
def echo(tiny_model, monkeypatch):
    """The engine of every `LLM` and batch. Its `prompts` are those that it accepted."""
    from benchmarks.harness.checkpoints import EOS, VOCAB_SIZE
    from benchmarks.harness.echo import EchoEngine
    from tests.router.front.fake import export_once

    class Recording(EchoEngine):
        def submit(self, prompts, listener):
            super().submit(prompts, listener)
            self.prompts += prompts

    engine = Recording(tiny_model, export_once(tiny_model), VOCAB_SIZE, EOS)
    engine.prompts = []
    monkeypatch.setattr("baton.deploy.library.background.open_engine", engine.open)
    monkeypatch.setattr("baton.deploy.command.run_batch.open_engine", engine.open)
    monkeypatch.setattr("baton.deploy.command.run_batch.pin_checkpoint", lambda *_: engine.checkpoint)
    monkeypatch.setattr("baton.deploy.engine.pacing.RETRY_SECONDS", 0.002)
    return engine
