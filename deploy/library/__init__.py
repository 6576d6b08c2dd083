"""The Python API, a front on the engine. Users import these names from `baton`. Start with `llm.py`."""

from baton.deploy.library.inputs import SamplingParams, StructuredOutputsParams, TokensPrompt
from baton.deploy.library.llm import LLM, AsyncLLM
from baton.deploy.library.outputs import CompletionOutput, Logprob, RequestOutput

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TokensPrompt",
]
