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


class Head(nn.Module):
    """For `model`, which is a transformers model. `tokens` are those of the model's that the head can draft.

    `switches` are those of its config's norm_before_fc, fc_norm and norm_output that are true.
    """

    def __init__(
        self, model, tokens, taps=None, norm_before_residual=False, heads=4, kv_heads=1, head_size=32, switches=()
    ):
        super().__init__()
        self.switches = switches
        width, layers = model.config.hidden_size, model.config.num_hidden_layers
        self.embedding = model.get_input_embeddings().weight.detach().clone()
        self.tokens, self.stated_taps, self.norm_before_residual = torch.as_tensor(tokens), taps, norm_before_residual
        self.taps = taps or [2, layers // 2, layers - 3]
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.fc = linear(len(self.taps) * width, width)
        if "norm_before_fc" in switches:
            self.input_norm = nn.RMSNorm(len(self.taps) * width, EPS)
        if "fc_norm" in switches:
            self.fc_norm = nn.ModuleList(nn.RMSNorm(width, EPS) for _ in self.taps)
        attention = {
            "q_proj": linear(2 * width, heads * head_size),
            "k_proj": linear(2 * width, kv_heads * head_size),
            "v_proj": linear(2 * width, kv_heads * head_size),
            "o_proj": linear(heads * head_size, width),
        }
        mlp = {"gate_proj": linear(width, 4 * width), "up_proj": linear(width, 4 * width)}
        mlp["down_proj"] = linear(4 * width, width)
        norms = {
            name: nn.RMSNorm(width, EPS) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        }
        self.midlayer = nn.ModuleDict({"self_attn": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp), **norms})
        self.norm = nn.RMSNorm(width, EPS)
        self.lm_head = linear(width, len(tokens))

    def tapped(self, hidden_states):
        """transformers' entry n is the residual stream as it enters layer n."""
        states = [hidden_states[tap] for tap in self.taps]
        if "fc_norm" in self.switches:
            states = [norm(state) for norm, state in zip(self.fc_norm, states, strict=True)]
        joined = torch.cat(states, dim=-1)
        return self.input_norm(joined) if "norm_before_fc" in self.switches else joined

    def forward(self, states, next_tokens):
        """`states` are from `fc`, or are earlier results. Each is paired with the token after it."""
        layer, attention, mlp = self.midlayer, self.midlayer["self_attn"], self.midlayer["mlp"]
        normed = layer["hidden_norm"](states)
        both = torch.cat([layer["input_layernorm"](self.embedding[next_tokens]), normed], dim=-1)
        queries, keys, values = (
            attention[name](both).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        attended = functional.scaled_dot_product_attention(
            rotate(queries), rotate(keys), values, is_causal=True, enable_gqa=True
        )
        stream = normed if self.norm_before_residual else states
        stream = stream + attention["o_proj"](attended.transpose(1, 2).flatten(2))
        x = layer["post_attention_layernorm"](stream)
        stream = stream + mlp["down_proj"](functional.silu(mlp["gate_proj"](x)) * mlp["up_proj"](x))
        return self.norm(stream) if "norm_output" in self.switches else stream

    def logits(self, results):
        return self.lm_head(results if "norm_output" in self.switches else self.norm(results))

    def save(self, folder, *, speculators=False):
        """The original format leaves the embedding to the model, and that of `speculators` holds a copy."""
        vocab_size, width = self.embedding.shape
        tensors = {name: tensor.detach().contiguous() for name, tensor in self.state_dict().items()}
        tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
        tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, self.tokens, True)
        layer = {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": vocab_size,
            "max_position_embeddings": 2048,
            "rms_norm_eps": EPS,
            "rope_theta": THETA,
        }
        if speculators:
            tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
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
            config = {"architectures": ["LlamaForCausalLMEagle3"], **layer}
            if self.stated_taps:  # as SGLang counts them
                config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.stated_taps]}
        config |= dict.fromkeys(self.switches, True)
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(self.tokens)}, indent=2))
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
