"""Small random checkpoints written by transformers, and transformers in float32 as their oracle."""

import functools
import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 384
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CORPUS = """The system tells the user what the assistant is. Hello, world! What is the capital of France?
A runner hands the baton to the next runner, and every chunk has exactly one owner at any moment.
The quick brown fox jumps over the lazy dog, then writes a short story about numbers and letters."""

DEFAULTS = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "vocab_size": VOCAB_SIZE,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


@functools.cache
def small_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=SPECIAL_TOKENS[1],
        eos_token=SPECIAL_TOKENS[EOS],
        chat_template=CHAT_TEMPLATE,
    )


def write_checkpoint(folder, family="llama", seed=0, *, dtype=torch.bfloat16, max_shard_size="1GB", **overrides):
    """Write a model and its tokenizer. `overrides` are fields of the transformers config."""
    config = AutoConfig.for_model(family, **DEFAULTS | overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomize(model, seed)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    small_tokenizer().save_pretrained(folder)
    return Path(folder)


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            parameter.data = 1 + 0.2 * noise
        elif name.endswith("A_log"):  # a recurrent layer then remembers for tens or hundreds of tokens
            parameter.data = noise - 4
        elif name.endswith("bias"):
            parameter.data = 0.2 * noise
        else:
            # transformers' own scale leaves attention nearly uniform, which would hide a wrong position or key.
            sharp = ("q_proj", "k_proj", "q_b_proj", "kv_a_proj", "lm_head", "embed_tokens")
            gain = 1.5 if any(part in name for part in sharp) else 0.7
            parameter.data = noise * gain / parameter.shape[-1] ** 0.5
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))


def edit_config(folder, *, without=(), file="config.json", **fields):
    path = Path(folder) / file
    config = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in without}))


def random_prompt(length, seed=0, vocab_size=VOCAB_SIZE):
    """Token ids, none of them special."""
    return random.Random(seed).choices(range(len(SPECIAL_TOKENS), vocab_size), k=length)


@dataclass(frozen=True)
class Expected:
    tokens: list[int]  # greedy, going on past EOS
    logprobs: list[float]  # of `tokens`
    prompt_logprobs: list[float]  # of prompt[1:]


class Oracle:
    """A checkpoint run by transformers in float32."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        embedding = self.model.get_input_embeddings()
        if hasattr(embedding, "embed_scale"):  # Gemma's, which transformers rounds to the type that it runs in
            stored = AutoConfig.from_pretrained(folder).dtype
            embedding.embed_scale.copy_(embedding.embed_scale.to(stored))
        if self.model.config.model_type in ("glm4_moe_lite", "glm_moe_dsa"):  # transformers gives them DeepSeek's eps
            for name, module in self.model.named_modules():
                if name.endswith("_a_layernorm"):
                    module.variance_epsilon = self.model.config.rms_norm_eps

    @torch.inference_mode()
    def distributions(self, tokens):
        """[len(tokens), vocabulary]: row i holds the logprobs of the token after tokens[i]."""
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)

    @torch.inference_mode()
    def greedy(self, prompt, count):
        output = self.model(torch.tensor([prompt]), use_cache=True)
        rows = output.logits[0].log_softmax(-1)
        prompt_logprobs = rows[torch.arange(len(prompt) - 1), list(prompt[1:])].tolist()
        tokens, logprobs = [], []
        while len(tokens) < count:
            if tokens:
                output = self.model(torch.tensor([tokens[-1:]]), cache=output.cache, use_cache=True)
            value, token = output.logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(int(token))
            logprobs.append(float(value))
        return Expected(tokens, logprobs, prompt_logprobs)
