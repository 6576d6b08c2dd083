"""Requests that must get a 400, each with a word that its message must hold."""

import json

from baton.router.intake import limits

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f"}}


def _completion(**fields):
    return COMPLETIONS, json.dumps({"prompt": "Hi", **fields})


def _chat(content="Hi", **fields):
    return CHAT, json.dumps({"messages": [{"role": "user", "content": content}], **fields})


def _generate(**params):
    return "/generate", json.dumps({"text": "Hi", "sampling_params": params})


def _everywhere(word, **fields):
    return [(*make(**fields), word) for make in (_completion, _chat, _generate)]


def _nested(depth):
    return [_nested(depth - 1)] if depth else 0


BAD_REQUESTS = [
    *[(*_completion(prompt=prompt), "prompt") for prompt in ("", [], [""], [[]], ["a", ""], None, [1, "a"], [1.5], 7)],
    *[
        case
        for token in (-1, 10**6, 10**30)
        for case in (
            (*_completion(prompt=[1, token]), "prompt"),
            (*_completion(prompt=[[1], [token]]), "prompt"),
            ("/generate", json.dumps({"input_ids": [token]}), "input_ids"),
            ("/detokenize", json.dumps({"tokens": [token]}), "tokens"),
            *_everywhere("stop_token_ids", stop_token_ids=[token]),
            *_everywhere("logit_bias", logit_bias={token: 1}),
        )
    ],
    *_everywhere("JSON", temperature=float("nan")),
    (COMPLETIONS, '{"prompt": "Hi", "temperature": 1e999}', "out of range"),
    *[
        case
        for field, values in {
            "temperature": (-1, "hot", 10**400),
            "top_p": (-0.1, 1.5),
            "top_k": (-2, 0.5),
            "min_p": (2,),
            "repetition_penalty": (0, 1e300),
            "presence_penalty": (3,),
            "seed": (2**63, -(2**63) - 1),
            "n": (0, True, limits.N + 1),
            "max_tokens": (-1, 1.5, 2**62, 10**30),
            "min_tokens": (10**7,),
            "logit_bias": ({"a": 1}, {"1": None}),
            "stop": ("", [""], ["a"] * (limits.STOP_STRINGS + 1), "a" * (limits.STOP_CHARACTERS + 1)),
            "stop_token_ids": ([1] * (limits.TOKEN_LIST + 1),),
            "regex": ("(", "a" * (limits.GRAMMAR_BYTES + 1), r"[^\s\S]"),
            "json_schema": ("{", "[]", {"type": "thing"}, {"$ref": "#/nowhere"}, {"enum": []}),
            "cache_salt": (7, "a" * (limits.CACHE_SALT_CHARACTERS + 1)),
            "use_beam_search": (True,),
            "beam_width": (4,),
            "watermark": ({"key": 1},),
            "length_penalty": (2,),
            "bad_words": (["a"],),
        }.items()
        for value in values
        for case in _everywhere(field, **{field: value})
    ],
    (*_completion(suffix="x"), "suffix"),
    (*_completion(best_of=3), "best_of"),
    (*_completion(prompt_logprobs=-1), "prompt_logprobs"),
    (*_generate(prompt_logprobs=0), "prompt_logprobs"),
    ("/generate", json.dumps({"text": ["a", "b"], "sampling_params": [{}]}), "each prompt"),
    ("/generate", json.dumps({"text": ["a", "b"], "sampling_params": [{}, {"n": 2}]}), "same n"),
    ("/generate", json.dumps({"text": ["a"], "sampling_params": [{"ebnf": "a"}]}), "ebnf"),
    (*_completion(logprobs=limits.LOGPROBS + 1), "logprobs"),
    (*_completion(prompt=[[1]] * (limits.CHOICES + 1)), str(limits.CHOICES)),
    (*_completion(prompt="word " * 10**5), "context length"),
    (*_completion(regex="a", guided_choice=["a"]), "together"),
    (*_completion(guided_choice=[]), "guided_choice"),
    (*_completion(structured_outputs={"grammar": "root ::= x"}), "grammar"),
    (*_completion(structured_outputs={"regex": "a", "disable_any_whitespace": True}), "disable_any_whitespace"),
    (*_completion(structured_outputs={"regexp": "a"}), "regexp"),
    (*_completion(response_format={"type": "json_schema"}), "response_format"),
    (*_completion(metadata=_nested(limits.NESTING)), "nested"),
    (*_completion(metadata=[[]] * limits.JSON_CONTAINERS), "arrays"),
    (*_completion(prompt="\ud800"), "JSON"),
    (*_chat("\ud800", stream=True), "JSON"),
    (*_chat("a\udc00", stream=True), "JSON"),
    (*_chat(None), "content"),
    (*_chat([{"type": "image_url", "image_url": {"url": "data:,"}}]), "image_url"),
    (*_chat(messages=[]), "messages"),
    (*_chat(messages=[{"role": "user", "content": ""}] * (limits.MESSAGES + 1)), str(limits.MESSAGES)),
    (*_chat(metadata=[0] * (limits.JSON_VALUES + 1)), "values"),
    (*_chat(messages=[{"role": "wizard", "content": "Hi"}]), "role"),
    (*_chat(max_tokens=0), "max_tokens"),
    (*_chat(echo=True), "echo"),
    (*_chat(input_ids=[5]), "input_ids"),
    (*_chat(top_logprobs=2), "top_logprobs"),
    (*_chat(chat_template="{{ 1 }}"), "chat_template"),
    (*_chat(chat_template_kwargs={"messages": []}), "chat_template_kwargs"),
    (*_chat(tool_choice="required"), "tool_choice"),
    (*_chat(tools=[TOOL], tool_choice={"type": "function", "function": {"name": "g"}}), "tool_choice"),
    (*_chat(tools=[{"function": {"name": "f\n"}}]), "name"),
    (*_chat(tools=[TOOL] * (limits.TOOLS + 1)), "tools"),
    ("/generate", "{}", "input_ids"),
    ("/generate", '{"text": "Hi", "lora_path": "a"}', "lora_path"),
    ("/tokenize", "{}", "prompt"),
    *[(COMPLETIONS, body, "JSON") for body in ("", "{", "[]", "null", b'{"prompt": "\xff"}')],
    (COMPLETIONS, "[" * 10**5, "nested"),
]


def wrongly_answered(post):
    """The requests that did not get a well-formed 400 with their word. `post(path, content)` sends one."""
    wrong = []
    for path, body, word in BAD_REQUESTS:
        response = post(path, content=body)
        error = response.json().get("error", {}) if response.status_code == 400 else {}
        if error.keys() != {"message", "type", "param", "code"} or word not in error["message"]:
            wrong.append((path, body[:120], response.status_code, response.text[:200]))
    return wrong
