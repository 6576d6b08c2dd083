"""The flags of vLLM and SGLang that are not settings of Baton, and what becomes of each.

A flag is accepted only if leaving it out changes no answer. Any other is refused, with what to do instead.
"""

import math
import re
from dataclasses import dataclass

from baton.deploy.speculative_config import is_speculative_config

_ANY = ".*"
_OFF = "false|no|off|0"


@dataclass(frozen=True)
class Rule:
    """In `flags`, `name` is a switch, `name=` takes a value, and `name=...` takes several."""

    flags: str
    fact: str  # what Baton does
    instead: str = ""  # what to do about a refusal. A rule without it refuses nothing.
    only: str = "(?!)"  # a regex of the values that are accepted all the same

    def accepts(self, name: str, value: str) -> bool:
        """A switch that is off asks for nothing."""
        pattern = self.only if self.instead else _ANY
        if name in SWITCHES:
            pattern += f"|{_OFF}"
        return bool(re.fullmatch(pattern, value, re.IGNORECASE | re.DOTALL))


RULES = (
    # Already true, or without effect on an answer
    Rule("enable-auto-tool-choice", "tool calls are always recognised"),
    Rule("enable-reasoning", "--reasoning-parser alone turns the splitting of thinking on"),
    Rule(
        "enable-chunked-prefill enable-mixed-chunk enable-dynamic-chunking max-prefill-tokens= "
        "long-prefill-token-threshold= max-num-partial-prefills= max-long-partial-prefills=",
        "prompts are always computed in chunks of at most --chunked-prefill-size tokens",
    ),
    Rule(
        "enable-metrics disable-log-stats collect-tokens-histogram enable-server-load-tracking decode-log-interval=",
        "/metrics is always served, and no statistics are logged",
    ),
    Rule(
        "enable-log-requests disable-log-requests log-requests log-requests-level= max-log-len= uvicorn-log-level= "
        "log-level-http= disable-uvicorn-access-log enable-request-time-stats-logging show-time-cost",
        "each request logs one line without its text, and --log-level warning turns that off",
    ),
    Rule("enable-prompt-tokens-details enable-cache-report", "usage always reports the cached tokens"),
    Rule("enable-return-routed-experts", "a mixture always keeps each token's experts"),
    Rule("enable-sleep-mode enable-memory-saver", "/release_memory_occupation is always served"),
    Rule("enable-request-id-headers", "every generated reply has an X-Request-Id header"),
    Rule("disable-fastapi-docs", "there is no /docs page"),
    Rule(
        "trust-remote-code code-revision= model-impl=",
        "Baton runs only its own model code, and never any from a checkpoint",
    ),
    Rule(
        "limit-mm-per-prompt= mm-processor-kwargs= mm-processor-cache-gb= disable-mm-preprocessor-cache "
        "language-model-only mm-processor-cache-type= enable-multimodal "
        "skip-mm-profiling mm-encoder-tp-mode= mm-attention-backend=",
        "only text is served",
    ),
    Rule("swap-space= preemption-mode=", "a preempted request is computed again, never swapped out"),
    Rule(
        "scheduling-policy= schedule-policy= schedule-conservativeness= enable-priority-scheduling",
        "requests go by their priority, and callers take turns",
    ),
    Rule(
        "async-scheduling disable-overlap-schedule num-scheduler-steps= num-continuous-decode-steps= "
        "disable-async-output-proc use-v2-block-manager sleep-on-idle",
        "the scheduler has one mode",
    ),
    Rule(
        "hicache-write-policy= hicache-io-backend= hicache-mem-layout= hicache-storage-prefetch-policy=",
        "every cached block is written to the tiers, in one way, and loaded when that beats computing",
    ),
    Rule("stream-interval=", "each token is streamed as soon as it is sampled"),
    Rule("prefix-caching-hash-algo= radix-eviction-policy=", "the prefix cache has one hash and one eviction policy"),
    Rule(
        "attention-backend= prefill-attention-backend= decode-attention-backend= sampling-backend= "
        "moe-runner-backend= disable-cascade-attn disable-flashinfer",
        "Baton has its own kernels, which --kernels chooses among",
    ),
    Rule(
        "compilation-config= cc= optimization-level= O= O0 O1 O2 O3 enable-torch-compile torch-compile-max-bs= "
        "cuda-graph-max-bs= cuda-graph-bs=... cuda-graph-sizes=... cudagraph-capture-sizes=... "
        "max-cudagraph-capture-size= max-seq-len-to-capture= disable-cuda-graph-padding disable-piecewise-cuda-graph",
        "torch.compile is not used, and CUDA graphs follow --max-running-requests and --chunked-prefill-size",
    ),
    Rule(
        "safetensors-load-strategy= model-loader-extra-config= use-tqdm-on-load weight-loader-disable-mmap",
        "Baton has one loader, with no settings",
    ),
    Rule("skip-server-warmup", "each stage always warms up before it is ready"),
    Rule(
        "guided-decoding-backend= grammar-backend= structured-outputs-config.backend=",
        "llguidance enforces every grammar",
    ),
    Rule(
        "distributed-executor-backend= worker-use-ray disable-custom-all-reduce enable-p2p-check nccl-port= "
        "dist-timeout= max-parallel-loading-workers= load-balance-method= "
        "data-parallel-backend= enable-nccl-nvls enable-symm-mem",
        "Ray starts every rank, and Baton connects them and balances their load",
    ),
    Rule(
        "api-server-count= tokenizer-worker-num= tokenizer-pool-size= disable-frontend-multiprocessing",
        "one router process serves the port, and tokenizes on threads",
    ),
    Rule(
        "enable-dp-attention enable-dp-lm-head enable-eplb all2all-backend= moe-a2a-backend= moe-dense-tp-size= "
        "deepep-mode=",
        "--tp-size divides attention, the experts and the LM head among the ranks",
    ),
    Rule(
        "speculative-num-steps= speculative-eagle-topk=",
        "a draft is one chain of at most --speculative-num-draft-tokens, whose length adapts",
    ),
    Rule(
        "speculative-attention-mode= speculative-draft-attention-backend= speculative-moe-runner-backend= "
        "speculative-moe-a2a-backend= speculative-draft-model-quantization=",
        "a drafter runs on the model's kernels, in its checkpoint's format or under --quantization",
    ),
    # Accepted with the values that Baton uses anyway
    Rule(
        "load-format=",
        "Baton reads safetensors checkpoints with its own loader",
        "save the model as safetensors",
        only="auto|hf|mistral|safetensors|fastsafetensors|runai_streamer",
    ),
    Rule(
        "tokenizer-mode= config-format=",
        "config.json describes the model, and a tekken.json is used wherever there is one",
        "serve a checkpoint in the Hugging Face format",
        only="auto|hf|mistral|deepseek_v32",  # the last is vLLM's way to a chat template that Baton supplies
    ),
    Rule(
        "task= runner= convert= is-embedding",
        "Baton only generates text",
        "use another server for embeddings and scores",
        only="auto|generate|none",
    ),
    Rule(
        "max-logprobs=",
        "a request may ask for up to 64 alternatives",
        "ask for fewer",
        only=r"[1-5]?\d|6[0-4]",
    ),
    Rule(
        "logprobs-mode=",
        "logprobs are the model's own, before penalties and temperature",
        "apply those in the client",
        only="raw_logprobs",
    ),
    Rule(
        "chat-template-content-format=",
        "a message's parts reach the template as one string",
        "give a --chat-template that takes strings",
        only="auto|string",
    ),
    Rule("response-role=", "a reply's role is assistant", "rename it in the client", only="assistant"),
    Rule(
        "allowed-methods= allowed-headers=",
        "--allowed-origins admits every method and header",
        "narrow them at a proxy",
        only=r"""\[?["']?\*["']?\]?""",
    ),
    Rule(
        "ssl-cert-reqs= ssl-ca-certs= enable-ssl-refresh",
        "the certificate is read once, and clients are asked for none",
        "use --api-key, or end TLS at a proxy",
        only="0",
    ),
    Rule("nnodes=", "Ray joins the hosts", "start Ray on each, and give --ray-address once", only="1"),
    Rule(
        "node-rank= dist-init-addr= master-addr= master-port= headless data-parallel-address= "
        "data-parallel-rpc-port= data-parallel-size-local= data-parallel-start-rank=",
        "one command starts the ranks on every host",
        "start Ray on each, and give --ray-address once",
        only="0",
    ),
    Rule("base-gpu-id=", "Baton uses every GPU that it sees", "set CUDA_VISIBLE_DEVICES", only="0"),
    Rule(
        "cpu-offload-gb=",
        "weights stay on their device",
        "raise --tp-size or --pp-size, or give --quantization",
        only=r"0(\.0*)?",
    ),
    # Refused
    Rule(
        "disaggregation-mode= disaggregation-transfer-backend= disaggregation-bootstrap-port= "
        "disaggregation-ib-device= kv-transfer-config=",
        "one Baton server runs both prefill and decode",
        "start it once, with --prefill-replicas and --decode-replicas",
    ),
    Rule(
        "enable-lora lora-modules=... lora-paths=... max-loras= max-lora-rank= max-cpu-loras= max-loras-per-batch= "
        "lora-backend= lora-target-modules=...",
        "Baton has no LoRA",
        "merge the adapter into the weights, and serve that folder",
    ),
    Rule(
        "hf-overrides= json-model-override-args= rope-scaling= rope-theta= hf-config-path= disable-sliding-window",
        "the model's config is used as it is",
        "copy the model to a folder, and edit its config.json",
    ),
    Rule(
        "tokenizer-revision=",
        "the tokenizer comes from the model's own revision",
        "give --revision",
    ),
    Rule(
        "skip-tokenizer-init",
        "the tokenizer is always loaded",
        "leave it out, and send token ids with return_token_ids",
    ),
    Rule("hf-token=", "other users can read a command line", "set HF_TOKEN"),
    Rule(
        "num-gpu-blocks-override= kv-cache-memory-bytes=",
        "the KV pool is sized in tokens",
        "give --max-total-tokens",
    ),
    Rule(
        "calculate-kv-scales quantization-param-path=",
        "an FP8 KV cache is stored without scales",
        "give --kv-cache-dtype fp8 alone",
    ),
    Rule("torchao-config=", "Baton does not use torchao", "give --quantization int8, int4 or fp8"),
    Rule(
        "enable-lmcache kv-offloading-backend= hicache-storage-backend= hicache-storage-backend-extra-config=",
        "Baton has its own tiers, in host memory and in a folder",
        "give --kv-offloading-size or --kv-cache-dir alone",
        only="native",
    ),
    Rule("allow-auto-truncate", "a prompt that is too long gets a 400", "shorten it in the client"),
    Rule(
        "return-tokens-as-token-ids enable-force-include-usage",
        "each request chooses the form of its reply",
        "send return_tokens_as_token_ids or stream_options.include_usage",
    ),
    Rule(
        "structured-outputs-config= guided-decoding-disable-any-whitespace constrained-json-whitespace-pattern= "
        "constrained-json-disable-any-whitespace",
        "grammars have no server-wide settings",
        "leave it out, and give any reasoning parser as --reasoning-parser",
    ),
    Rule(
        "logits-processors=... logits-processor-pattern= enable-custom-logit-processor tool-parser-plugin= "
        "reasoning-parser-plugin= worker-extension-cls= tool-server=",
        "Baton loads no plugins",
        "use logit_bias, a grammar or one of Baton's parsers",
    ),
    Rule(
        "root-path= middleware= uds= ssl-keyfile-password=",
        "the router serves plain routes on a TCP port, with a key that is not encrypted",
        "put a proxy in front",
    ),
    Rule(
        "kv-events-config=", "Baton publishes no cache events", "leave it out, since the router places by prefix itself"
    ),
    Rule(
        "otlp-traces-endpoint= collect-detailed-traces=... enable-trace",
        "Baton exports no traces",
        "read /admin/requests, or the log with --log-format json",
    ),
)

_ENTRIES = [(flag.lower().replace("-", "_").partition("="), rule) for rule in RULES for flag in rule.flags.split()]
_RULES = {name: rule for (name, _, _), rule in _ENTRIES}
SWITCHES = {name for (name, equals, _), _ in _ENTRIES if not equals}
_LISTS = {name for (name, _, dots), _ in _ENTRIES if dots}


def rule_of(name: str) -> Rule | None:
    """vLLM writes one key of a JSON flag after a dot, as in --compilation-config.mode."""
    return _RULES.get(name) or _RULES.get(name.partition(".")[0])


def most_values(name: str) -> float:
    """How many of the words after a flag may belong to it. All of them do if it is unknown, and so an error anyway."""
    if name in SWITCHES or name.startswith("no_"):
        return 0
    if is_speculative_config(name):
        return 1
    return 1 if rule_of(name) and name not in _LISTS else math.inf
