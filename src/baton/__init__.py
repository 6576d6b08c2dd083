"""Baton, a pipeline-parallel LLM server that splits prefill from decode.

In a checkout, the subpackages beside this file are links to the top-level folders. This file makes `baton` a regular
package, which Python prefers to any mere folder of that name on its path, such as a checkout at ~/baton.

Every stage and every command imports this file, so the public names load on first use. `__init__.pyi` has their types.
"""

from importlib import import_module

__version__ = "0.3.0"
__all__ = [  # noqa: F822
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TokensPrompt",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(import_module("baton.deploy.library"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
