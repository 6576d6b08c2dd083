"""Teaches SmolLM2-135M to prefer words with an "e", by REINFORCE on a CPU. Baton draws the samples.

baton serve HuggingFaceTB/SmolLM2-135M-Instruct --prefill-replicas 0 &
until curl -sf http://127.0.0.1:8000/ready; do sleep 1; done
python examples/policy_gradient.py http://127.0.0.1:8000
"""

import json
import sys
import tempfile
from typing import Any
from urllib.request import Request, urlopen

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
STEPS, SAMPLES, TOKENS = 10, 24, 6


def post(path: str, **body: object) -> Any:
    with urlopen(Request(URL + path, json.dumps(body).encode(), {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
trained = model.model.layers[-2:].requires_grad_(True)  # so that the backward pass is short
optimizer = torch.optim.Adam(trained.parameters(), lr=2e-3)
prompt = tokenizer.encode("Once upon a time")

for step in range(STEPS):
    sampling = {"n": SAMPLES, "max_new_tokens": TOKENS, "temperature": 1, "ignore_eos": True, "sampling_seed": step}
    replies = post("/generate", input_ids=prompt, sampling_params=sampling)
    answers = torch.tensor([reply["output_ids"] for reply in replies])
    rewards = torch.tensor([[float("e" in tokenizer.decode(token)) for token in answer] for answer in answers])
    version = replies[0]["meta_info"]["weight_version"]
    print(f"step {step:2}  reward {rewards.mean():.2f}  weight_version {version}", flush=True)

    tokens = torch.cat([torch.tensor(prompt).expand(SAMPLES, -1), answers[:, :-1]], dim=1)
    logits = model(tokens, logits_to_keep=TOKENS).logits
    logprobs = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
    loss = -((rewards - rewards.mean(0)) * logprobs).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict={name: each.bfloat16() for name, each in model.named_parameters()})
        post("/pause_generation")
        post("/update_weights_from_disk", model_path=folder, weight_version=str(step + 1))
        post("/continue_generation")
