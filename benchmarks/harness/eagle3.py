"""An EAGLE-3 head in plain torch, written from the format's description. It shares no code with Baton's own."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

EPS, THETA = 1e-5, 10000.0


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rotate(x):
    """Of [batch, heads, positions, size]."""
    positions, size = x.shape[-2:]
    angles = torch.arange(positions)[:, None] * THETA ** (-torch.arange(0, size, 2) / size)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


def decoder_layer(inputs, width, heads, kv_heads, head_size, qk_norm):
    attention = {
        "q_proj": linear(inputs, heads * head_size),
        "k_proj": linear(inputs, kv_heads * head_size),
        "v_proj": linear(inputs, kv_heads * head_size),
        "o_proj": linear(heads * head_size, width),
    }
    if qk_norm:
        attention |= {name: nn.RMSNorm(head_size, EPS) for name in ("q_norm", "k_norm")}
    mlp = {"gate_proj": linear(width, 4 * width), "up_proj": linear(width, 4 * width)}
    mlp["down_proj"] = linear(4 * width, width)
    norms = {name: nn.RMSNorm(width, EPS) for name in ("input_layernorm", "post_attention_layernorm")}
    return nn.ModuleDict({"self_attn": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp), **norms})


class Head(nn.Module):
    """For `model`, which is a transformers model. `tokens` are those of the model's that the head can draft.

    `switches` are those of its config's norm_before_fc, fc_norm and norm_output that are true. `windows` has one for
    each of its layers, and 0 is none. Without `tokens` it has no LM head of its own.
    """

    def __init__(
        self,
        model,
        tokens=None,
        taps=None,
        norm_before_residual=False,
        heads=4,
        kv_heads=1,
        head_size=32,
        switches=(),
        qwen3=False,
        windows=(0,),
    ):
        super().__init__()
        self.switches, self.qwen3, self.windows = switches, qwen3, windows
        width, layers = model.config.hidden_size, model.config.num_hidden_layers
        self.of_model = {"layers": model.base_model, "head": model.lm_head}  # in a dict, to stay out of its parameters
        self.embedding = model.get_input_embeddings().weight.detach().clone()
        self.tokens = None if tokens is None else torch.as_tensor(tokens)
        self.stated_taps, self.norm_before_residual = taps, norm_before_residual
        self.taps = taps or [2, layers // 2, layers - 3]
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.fc = linear(len(self.taps) * width, width)
        if "norm_before_fc" in switches:
            self.input_norm = nn.RMSNorm(len(self.taps) * width, EPS)
        if "fc_norm" in switches:
            self.fc_norm = nn.ModuleList(nn.RMSNorm(width, EPS) for _ in self.taps)
        inputs = [2 * width] + [width] * (len(windows) - 1)
        self.layers = nn.ModuleList(decoder_layer(each, width, heads, kv_heads, head_size, qwen3) for each in inputs)
        self.layers[0]["hidden_norm"] = nn.RMSNorm(width, EPS)
        self.norm = nn.RMSNorm(width, EPS)
        self.lm_head = None if tokens is None else linear(width, len(tokens))

    def randomize(self):
        """As in `write_checkpoint`, so that every mistake shows."""
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            values = 1 + 0.2 * noise if "norm" in name else 1.5 * noise / weight.shape[1] ** 0.5
            weight.data = values.bfloat16().float()  # a server rounds them to the model's type
        return self

    def tapped(self, hidden_states):
        """transformers' entry n is the residual stream as it enters layer n."""
        states = [hidden_states[tap] for tap in self.taps]
        if "fc_norm" in self.switches:
            states = [norm(state) for norm, state in zip(self.fc_norm, states, strict=True)]
        joined = torch.cat(states, dim=-1)
        return self.input_norm(joined) if "norm_before_fc" in self.switches else joined

    def forward(self, states, next_tokens):
        """`states` are from `fc`, or are earlier results. Each is paired with the token after it."""
        first, *others = self.layers
        normed = first["hidden_norm"](states)
        both = torch.cat([first["input_layernorm"](self.embedding[next_tokens]), normed], dim=-1)
        stream = self._layer(first, both, normed if self.norm_before_residual else states, self.windows[0])
        for layer, window in zip(others, self.windows[1:], strict=True):
            stream = self._layer(layer, layer["input_layernorm"](stream), stream, window)
        return self.norm(stream) if "norm_output" in self.switches else stream

    def _layer(self, layer, x, stream, window):
        attention, mlp = layer["self_attn"], layer["mlp"]
        queries, keys, values = (
            attention[name](x).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        if self.qwen3:
            queries, keys = attention["q_norm"](queries), attention["k_norm"](keys)
        length = x.shape[1]
        distances = torch.arange(length)[:, None] - torch.arange(length)
        seen = (distances >= 0) & (distances < (window or length))
        attended = functional.scaled_dot_product_attention(rotate(queries), rotate(keys), values, seen, enable_gqa=True)
        stream = stream + attention["o_proj"](attended.transpose(1, 2).flatten(2))
        x = layer["post_attention_layernorm"](stream)
        return stream + mlp["down_proj"](functional.silu(mlp["gate_proj"](x)) * mlp["up_proj"](x))

    def logits(self, results):
        head = self.lm_head or self.of_model["head"]
        return head(results if "norm_output" in self.switches else self.norm(results))

    @torch.inference_mode()
    def states(self, tokens):
        """What the head reads of the model, for each token."""
        output = self.of_model["layers"](torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
        return self.fc(self.tapped(output.hidden_states))[0]

    @torch.inference_mode()
    def draft_logits(self, states, next_tokens, guesses):
        """For the first guess, and for the one after each of `guesses`. Each state goes with one of `next_tokens`."""
        settled = len(states)
        for count in range(len(guesses) + 1):
            results = self(states[None], torch.tensor([[*next_tokens, *guesses[:count]]]))
            states = torch.cat([states, results[0, -1:]])
        return self.logits(states[settled:])

    def save(self, folder, *, speculators=False):
        """The original format leaves the embedding to the model, and that of `speculators` holds a copy."""
        vocab_size, width = self.embedding.shape
        tensors = {name: tensor.detach().contiguous() for name, tensor in self.state_dict().items()}
        if self.tokens is not None:
            tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
            tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, self.tokens, True)
        layer = {
            "model_type": "qwen3" if self.qwen3 else "llama",
            "num_hidden_layers": len(self.layers),
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": vocab_size,
            "max_position_embeddings": 2048,
            "rms_norm_eps": EPS,
            "rope_theta": THETA,
            "sliding_window": max(self.windows) or None,
        }
        if speculators:
            layer["layer_types"] = ["sliding_attention" if window else "full_attention" for window in self.windows]
            tensors["embed_tokens.weight"] = self.embedding
            config = {
                "architectures": ["Eagle3Speculator"],
                "speculators_model_type": "eagle3",
                "transformer_layer_config": layer,
                "norm_before_residual": self.norm_before_residual,
                "eagle_aux_hidden_state_layer_ids": self.stated_taps,
                "target_hidden_size": None,
            }
        else:
            assert not self.norm_before_residual, "the original format has no such key"
            tensors = {name.replace("layers.0", "midlayer"): tensor for name, tensor in tensors.items()}
            config = {"architectures": ["LlamaForCausalLMEagle3"], **layer, "use_sliding_window": any(self.windows)}
            if self.stated_taps:  # as SGLang counts them
                config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.stated_taps]}
        config |= dict.fromkeys(self.switches, True)
        if self.tokens is not None:
            config["draft_vocab_size"] = len(self.tokens)
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        save_file(tensors, folder / "model.safetensors")
        return folder


def own_output(model, count, length, prompt_length=8, seed=0):
    """[count, length] tokens: random prompts, and the model's greedy answers."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, model.config.vocab_size, (count, prompt_length), generator=generator)
    with torch.no_grad():
        return model.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_length=length, do_sample=False, eos_token_id=None
        )


def train(model, texts, steps, draft_vocab_size, taps=None, batch=16, report=lambda step, loss: None):
    """Teaches a head the model's greedy choices, from the model's hidden states and then from its own results."""
    torch.manual_seed(0)
    commonest = texts.flatten().bincount(minlength=model.config.vocab_size).topk(draft_vocab_size).indices
    head = Head(model, commonest.sort().values, taps)
    with torch.no_grad():
        tapped, choices = [], []
        for part in texts.split(64):
            output = model(part, output_hidden_states=True, use_cache=False)
            tapped.append(head.tapped(output.hidden_states))
            choices.append(output.logits[..., head.tokens].argmax(dim=-1))
        tapped, choices = torch.cat(tapped), torch.cat(choices)
    optimizer = torch.optim.AdamW(head.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for step in range(steps):
        rows = torch.randint(len(texts), (batch,))
        states, loss = head.fc(tapped[rows]), 0
        for ahead in (1, 2):
            states = head(states[:, :-1], texts[rows, ahead:])
            loss += functional.cross_entropy(head.logits(states).transpose(1, 2), choices[rows, ahead:]) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        report(step, loss.item())
    return head
