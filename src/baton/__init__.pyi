from baton.deploy.library import LLM as LLM
from baton.deploy.library import AsyncLLM as AsyncLLM
from baton.deploy.library import CompletionOutput as CompletionOutput
from baton.deploy.library import Logprob as Logprob
from baton.deploy.library import RequestOutput as RequestOutput
from baton.deploy.library import SamplingParams as SamplingParams
from baton.deploy.library import StructuredOutputsParams as StructuredOutputsParams
from baton.deploy.library import TokensPrompt as TokensPrompt

__version__: str
