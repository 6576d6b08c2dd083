"""The one request path. A front translates its dialect into a `GenerationRequest`, and deltas back into it."""

import codecs
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

import msgspec

from baton.common.checkpoints.files import read_json
from baton.common.checkpoints.generation import GENERATION_CONFIG, check_generation_config, sampling_defaults
from baton.common.checkpoints.tokenizer import Exported, export
from baton.common.errors import UserError
from baton.common.messages import Sampling, ThinkingBudget
from baton.common.models.fields import convert
from baton.router.backend import Backend, OverloadedError, Prompt
from baton.router.generate.chat import Chat
from baton.router.generate.choice_text import answer_stop_tokens
from baton.router.generate.generation import Generation
from baton.router.generate.thinking_budget import budget_for_sampler
from baton.router.grammars.grammar import GrammarChecker
from baton.router.intake import limits
from baton.router.intake.access_log import Refusals
from baton.router.intake.budget import Budget, Lease
from baton.router.intake.errors import PromptTooLongError, RequestError
from baton.router.intake.keys import Keys
from baton.router.intake.params import Constraint, Defaults, GenerationRequest, Params
from baton.router.intake.reply_budget import replying
from baton.router.intake.threads import Threads
from baton.router.prompts.template import ChatTemplate, supplied_templates
from baton.router.prompts.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for completions
_GREEDY_BELOW = 1e-5  # dividing logits by less would overflow
_STRONGEST_BIAS = 100.0
_STRONGEST_PRIORITY = 100
_SAMPLE_CHARACTERS = 2**16  # from which the tokens of a hopelessly long prompt are estimated


class Service:
    def __init__(
        self,
        backend: Backend,
        *,
        folder: Path,
        model: str,
        served_name: str,
        vocab_size: int,
        eos_token_ids: Sequence[int],
        chat_template: Path | None,
        keys: Keys,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        exported: Exported | None = None,
        model_type: str = "",
        routed_experts: int = 0,
        other_names: Sequence[str] = (),
        template_variables: Mapping[str, object] | None = None,
        seed: int | None = None,
        model_defaults: bool = True,
        defaults: Mapping[str, float] | None = None,
    ) -> None:
        """`defaults` are sampling parameters. They go before the model's own, which `model_defaults` turns on.

        `routed_experts` is the model's layers times the experts of a token.
        """
        self._routed_row_bytes = 2 * routed_experts
        self.backend = backend
        self.model = model
        self.served_name = served_name
        self.served_names = [served_name, *other_names]
        self.vocab_size = vocab_size
        self.started = int(time.time())
        self.keys = keys
        own = _read_defaults(folder / GENERATION_CONFIG) if model_defaults else Defaults()
        self.defaults = msgspec.structs.replace(own, **(defaults or {}))
        self._seeds = random.Random(seed)
        self.refusals = Refusals()
        exported = exported or export(folder)
        templates = {"default": _read_template(chat_template)} if chat_template else exported.templates
        templates = templates or supplied_templates(model_type)
        self.tokenizer = Tokenizer(exported)
        template = ChatTemplate(templates, {**exported.special_tokens, **(template_variables or {})})
        self.chat = Chat(template, self.tokenizer, tool_call_parser, reasoning_parser)
        # Chat models often name the end of a turn only in their tokenizer's config.
        self._eos = set(eos_token_ids)
        tokenizer_eos = self.tokenizer.encode(exported.special_tokens.get("eos_token", ""), add_special_tokens=False)
        if len(tokenizer_eos) == 1 and tokenizer_eos[0] < vocab_size:
            self._eos.update(tokenizer_eos)
        self._token_ids = list(range(vocab_size))
        self._grammars = GrammarChecker()
        self.threads = Threads()
        self.bodies = Budget(limits.BODY_BUDGET, small=2**16)
        self.prompts = Budget(limits.PROMPT_BUDGET, small=2**18)
        self.replies = Budget(limits.REPLY_BUDGET, small=2**18)

    @property
    def served_length(self) -> int:
        """The most tokens in a prompt and its answer. The pool's size is 0 until a pipeline has been planned."""
        context = self.backend.context_length
        return min(context, self.backend.pool_tokens or context)

    def close(self) -> None:
        """End its processes. Its threads end with their executors."""
        self._grammars.close()

    @asynccontextmanager
    async def admit(self, generation: Generation) -> AsyncIterator[None]:
        """Reserve a prepared request's memory, until its reply has been sent, and check its grammar."""
        with Lease(self.prompts) as lease, replying(self.replies):
            size, most = generation.held_bytes, self.prompts.largest_lease
            if size > most:
                raise RequestError(f"The prompts and their logprobs would need {size} bytes; the limit is {most}.")
            if not lease.fits(size):
                raise OverloadedError("The server has no room for more long prompts; try again shortly.")
            lease.add(size)
            checked: dict[Constraint, tuple[str, int]] = {}
            for prompt, constraint in zip(generation.prompts, generation.constraints, strict=True):
                if constraint:
                    if constraint not in checked:
                        checked[constraint] = await self._check_grammar(constraint, generation.id)
                    grammar, tier = checked[constraint]
                    prompt.sampling = msgspec.structs.replace(prompt.sampling, grammar=grammar, grammar_tier=tier)
            yield

    async def _check_grammar(self, constraint: Constraint, call_id: str) -> tuple[str, int]:
        """The grammar that will serve the request, and its tier."""
        try:
            return constraint.source.encode(), await self._grammars.check(constraint)
        except RequestError as refusal:
            if refusal.status == 500 and self.keys.admin:  # the cause may name the server's files
                log.warning("%s: %s", call_id, refusal.message)
                raise RequestError("The server cannot run grammars; its log has the details.", status=500) from None
            if constraint.fallback is None or refusal.status != 400:
                raise
        log.info("%s: a strict tool's schema cannot be compiled, so no call's arguments are checked", call_id)
        return await self._check_grammar(constraint.fallback, call_id)

    def check_model(self, name: str | None) -> None:
        if name and name not in (*self.served_names, self.model, self.backend.model, "default"):
            message = f"The model {name[:200]!r} is not served here; use {self.served_name!r}."
            raise RequestError(message, "model", status=404, code="model_not_found")

    def check_tokens(self, tokens: Sequence[int], field: str) -> None:
        vocab_size = self.vocab_size
        if not all(0 <= token < vocab_size for token in tokens):  # unlike min and max, a loop lets other threads run
            raise RequestError(f"{field} has a token id outside the vocabulary, 0 to {vocab_size - 1}.", field)

    def encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        if len(text) > limits.TEXT_CHARACTERS:
            raise RequestError(f"{field} has more than {limits.TEXT_CHARACTERS} characters.", field)
        if self.tokenizer.is_far_longer(text, limits.TEXT_TOKENS):
            raise RequestError(f"{field} has more than {limits.TEXT_TOKENS} tokens.", field)
        return self.tokenizer.encode(text, add_special_tokens)

    def decode(self, prompts: Sequence[list[int]], field: str) -> list[str]:
        size = sum(len(self.tokenizer.bytes_of(token)) for tokens in prompts for token in tokens)
        if size > limits.DECODED_BYTES:
            raise RequestError(f"The text of {field} is longer than {limits.DECODED_BYTES} bytes.", field)
        return [self.tokenizer.decode(tokens) for tokens in prompts]

    def prepare(self, request: GenerationRequest) -> Generation:
        """Tokenize a request and check it against the model. Call it on one of `threads`, then `admit` the result."""
        field = request.prompt_field
        if not request.prompts or not all(request.prompts):
            raise RequestError(f"{field} must not be empty.", field)
        if len(request.prompts) * request.params.n > limits.CHOICES:
            raise RequestError(f"The number of prompts times n must be at most {limits.CHOICES}.", field)
        if request.routed_experts and not self._routed_row_bytes:
            raise RequestError("This model has no experts to return.", "return_routed_experts")
        context, limit = self.backend.context_length, self.served_length
        samplings = [self._sampling(own) for own in request.variants]
        call_id = f"{request.id_prefix}-{uuid4().hex}"
        prompts = []
        total_tokens = 0
        for index, given in enumerate(request.prompts):
            own = request.of_prompt(index)
            params, sampling = own.params, samplings[index if request.per_prompt else 0]
            tokens = self._tokens(given, request, limit)
            total_tokens += len(tokens)
            _check_total(total_tokens, request)
            max_tokens = _max_tokens(len(tokens), own, self.defaults, context, limit)
            if params.min_tokens > max_tokens:
                raise RequestError(f"min_tokens must be at most max_tokens, which is {max_tokens}.", "min_tokens")
            seed = self._seeds.getrandbits(63) if params.seed in (None, -1) else params.seed  # -1: as in vLLM
            budget = self._thinking_budget(own, max_tokens)
            prompt = Prompt(
                call_id,
                tokens=[self._token_ids[token] for token in tokens],  # shared objects: 8 bytes a token, not 40
                sampling=msgspec.structs.replace(
                    sampling, max_tokens=max(max_tokens, 1), seed=seed, thinking_budget=budget
                ),
                index=index,
                n=params.n,
                top_logprobs=request.prompt_logprobs,
                priority=_priority(params),
                cache_salt=params.salt(),
            )
            prompts.append(prompt)
        hides_causes = bool(self.keys.admin)  # without that key, every client is an operator
        row_bytes = self._routed_row_bytes if request.routed_experts else 0
        return Generation(
            self.backend, self.tokenizer, request, prompts, hides_causes=hides_causes, routed_row_bytes=row_bytes
        )

    def _tokens(self, prompt: str | list[int], request: GenerationRequest, context: int) -> list[int]:
        field = request.prompt_field
        if isinstance(prompt, str):
            if self.tokenizer.is_far_longer(prompt, context):  # hopeless, so spare the work
                message = (
                    f"This model's maximum context length is {context} tokens; {field} has {len(prompt)} characters."
                )
                sample = prompt[:_SAMPLE_CHARACTERS]
                estimate = len(self.tokenizer.encode(sample, add_special_tokens=False)) * len(prompt) // len(sample)
                raise PromptTooLongError(message, field, tokens=max(estimate, context + 1), limit=context)
            prompt = self.encode(prompt, field, request.add_special_tokens)
            if not prompt:
                raise RequestError(f"{field} has no tokens.", field)
        self.check_tokens(prompt, field)
        return prompt

    def _sampling(self, request: GenerationRequest) -> Sampling:
        params = request.params

        def setting(name: str, neutral: float) -> float:
            values = (getattr(params, name), getattr(self.defaults, name), neutral)
            return next(value for value in values if value is not None)

        self.check_tokens(params.stop_token_ids or (), "stop_token_ids")
        stops = set(params.stop_token_ids or ()) - answer_stop_tokens(self.tokenizer, request)
        if request.grammar is not None or not params.ignore_eos:  # a finished grammar allows nothing but EOS
            stops |= self._eos | {token for token in request.end_tokens if token < self.vocab_size}
        if request.grammar is not None and not stops:
            raise RequestError("Structured output needs stop_token_ids, as this model has no EOS.", "stop_token_ids")
        if params.min_tokens and len(stops) >= self.vocab_size:
            raise RequestError("stop_token_ids leaves no token with which to reach min_tokens.", "stop_token_ids")
        temperature, top_p = setting("temperature", 1.0), setting("top_p", 1.0)
        return Sampling(
            max_tokens=1,
            temperature=0.0 if temperature < _GREEDY_BELOW or top_p == 0 else temperature,
            top_p=top_p or 1.0,
            top_k=int(min(max(setting("top_k", 0), 0), self.vocab_size)),
            min_p=setting("min_p", 0.0),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=setting("repetition_penalty", 1.0),
            logit_bias=self._bias(params),
            min_tokens=params.min_tokens,
            stop_token_ids=tuple(sorted(stops)),
            logprobs=request.logprobs,
            processed_logprobs=request.processed_logprobs,
            routed_experts=request.routed_experts,
            grammar=request.grammar.source.encode() if request.grammar else None,
        )

    def _thinking_budget(self, request: GenerationRequest, max_tokens: int) -> ThinkingBudget | None:
        """None if it cannot be reached, since a budget costs the sampler time at every token."""
        tokens = request.thinking_budget
        if request.thinking is None or tokens is None or not 0 <= tokens < max_tokens:
            return None
        return budget_for_sampler(self.tokenizer, request.thinking, tokens, self.vocab_size)

    def _bias(self, params: Params) -> tuple[tuple[int, float], ...]:
        try:
            bias = {int(token): value for token, value in (params.logit_bias or {}).items()}
        except ValueError:
            raise RequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
        self.check_tokens(list(bias), "logit_bias")
        if any(map(math.isnan, bias.values())):
            raise RequestError("The values of logit_bias must be numbers.", "logit_bias")
        return tuple((token, min(max(bias[token], -_STRONGEST_BIAS), _STRONGEST_BIAS)) for token in sorted(bias))


def _check_total(tokens: int, request: GenerationRequest) -> None:
    field = request.prompt_field
    if tokens > limits.BATCH_TOKENS:
        raise RequestError(f"The prompts have more than {limits.BATCH_TOKENS} tokens; send fewer.", field)
    if request.prompt_logprobs is not None:
        logprobs = tokens * request.params.n * (1 + request.prompt_logprobs)
        if logprobs > limits.PROMPT_LOGPROBS:
            message = f"The prompts would need more than {limits.PROMPT_LOGPROBS} logprobs; send fewer."
            raise RequestError(message, field)


def _priority(params: Params) -> int:
    if type(params.priority) is not int:
        return 0
    return min(max(params.priority, -_STRONGEST_PRIORITY), _STRONGEST_PRIORITY)


def _max_tokens(length: int, request: GenerationRequest, defaults: Defaults, context: int, limit: int) -> int:
    """The request's max_tokens. One that it gave must fit; a default shrinks to the room that is left."""
    wanted = request.params.max_tokens
    if length + (1 if wanted is None else wanted) > limit:
        cause = f", since the KV pool holds {limit}" if limit < context else ""
        answer = "needs room for an answer" if wanted is None else f"max_tokens is {wanted}"
        # Clients such as LiteLLM and LangChain know this error by its first words.
        message = f"This model's maximum context length is {limit} tokens{cause}. "
        message += f"The prompt has {length} tokens and {answer}."
        raise PromptTooLongError(message, request.prompt_field, tokens=length, limit=limit)
    if wanted is not None:
        return wanted
    room = limit - length
    default = request.default_max_tokens or defaults.max_tokens or room
    return min(room, max(default, request.params.min_tokens))


def _read_defaults(path: Path) -> Defaults:
    stated = read_json(path) if path.exists() else {}
    check_generation_config(stated)
    return convert(sampling_defaults(stated), Defaults, GENERATION_CONFIG)


def _read_template(path: Path) -> str:
    try:
        # Editors on Windows add a byte order mark, which would otherwise begin every prompt.
        is_utf16 = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read the chat template {path}: {error}.") from None
