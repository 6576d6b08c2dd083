"""Each published request field is honoured, refused by name, or listed here as unable to change the answer."""

import msgspec
import pytest
from openai.types import chat, completion_create_params

from tests.router.front.families import FAMILIES, use_template

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
HI = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("ls", "cat")]
SCHEMA = {"type": "integer"}
ASKS = {CHAT: {"messages": [HI], "tools": TOOLS}, COMPLETIONS: {"prompt": "Hi"}, GENERATE: {"text": "Hi"}}

# vLLM's and SGLang's fields, as their protocol files list them.
OF_BOTH_ROUTES = """use_beam_search top_k min_p repetition_penalty watermarking length_penalty stop_token_ids
    include_stop_str_in_output ignore_eos min_tokens skip_special_tokens spaces_between_special_tokens
    truncate_prompt_tokens truncation_side prompt_logprobs logprob_token_ids allowed_token_ids bad_words
    add_special_tokens structured_outputs priority request_id session_id return_tokens_as_token_ids return_token_ids
    cache_salt kv_transfer_params vllm_xargs repetition_detection stream_interval thinking_token_budget response_format
    return_hidden_states return_routed_experts regex ebnf stop_regex no_stop_trim lora_path session_params
    custom_params custom_logit_processor watermark rid extra_key bootstrap_host routed_dp_rank json_schema
    guided_json guided_regex guided_choice guided_grammar enable_thinking max_completion_tokens max_new_tokens"""
OF_CHAT = """include_reasoning echo add_generation_prompt continue_final_message documents chat_template
    chat_template_kwargs mm_processor_kwargs return_prompt_text return_prompt_token_ids return_meta_info
    return_sampling_mask task reasoning separate_reasoning stream_reasoning input_ids thinking"""
OF_GENERATE = """rid session_id input_ids input_embeds image_data video_data audio_data return_logprob
    token_ids_logprob return_sampling_mask return_flat_raw_top_logprobs log_metrics return_hidden_states
    return_routed_experts return_indexer_topk session_params lora_path lora_id custom_logit_processor
    positional_embed_overrides bootstrap_host routed_dp_rank require_reasoning max_thinking_tokens priority extra_key
    no_logs custom_labels return_entropy return_prompt_token_ids multi_item_delimiter_indices cache_salt"""
SAMPLING_PARAMS = """max_new_tokens min_new_tokens stop stop_token_ids stop_regex temperature top_p top_k min_p
    frequency_penalty presence_penalty repetition_penalty n json_schema regex ebnf structural_tag ignore_eos
    skip_special_tokens spaces_between_special_tokens no_stop_trim custom_params stream_interval logit_bias
    sampling_seed"""
WITHOUT_EFFECT = {
    "Labels and accounts": "user metadata safety_identifier service_tier store request_id rid session_id",
    "Logs": "log_metrics no_logs custom_labels",
    "Speed and placement": "prediction prompt_cache_key prompt_cache_options prompt_cache_retention bootstrap_host "
    "routed_dp_rank",
    "The pace of a stream": "stream_interval stream_reasoning",
    "Only with a field that is refused": "truncation_side mm_processor_kwargs",
    "Only for tokenizers written in Python": "spaces_between_special_tokens",
}
TESTED_APART = {"model", "messages", "prompt", "stream_options", "add_special_tokens"}
# A value that would have an effect. For a field that is not here, that is true.
VALUES = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"), 0.5),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_new_tokens", "min_tokens", "min_new_tokens"), 2),
    **dict.fromkeys(("n", "best_of", "top_k", "seed", "sampling_seed", "priority", "top_logprobs"), 2),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "prompt_logprobs", "thinking_token_budget"), 2),
    **dict.fromkeys(("stop", "regex", "guided_regex", "cache_salt", "extra_key", "reasoning_effort"), "e"),
    **dict.fromkeys(("skip_special_tokens", "enable_thinking", "include_reasoning", "thinking"), False),
    **dict.fromkeys(("parallel_tool_calls", "add_generation_prompt"), False),
    **dict.fromkeys(("json_schema", "guided_json"), SCHEMA),
    **dict.fromkeys(("stop_token_ids", "input_ids"), (5,)),
    "logit_bias": {"5": 1},
    "guided_choice": ["a"],
    "structured_outputs": {"regex": "a"},
    "response_format": {"type": "json_object"},
    "chat_template_kwargs": {"enable_thinking": False},
    "reasoning": {"effort": "low"},
    "tools": TOOLS[:1],
    "tool_choice": "required",
}
OF_ONE_ROUTE = {(COMPLETIONS, "logprobs"): 2, (GENERATE, "rid"): "mine"}
COMPANIONS = {  # without which a field has nothing to act on
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), "stop"),
    "ignore_eos": "max_tokens",
    "return_tokens_as_token_ids": "logprobs",
}


@pytest.fixture
def front(marked_front):
    use_template(
        marked_front,
        "{{ reasoning_effort }} {{ enable_thinking }} {{ add_generation_prompt }}" + FAMILIES["qwen3"].template,
    )
    marked_front.say("<think>Hm.</think>[ARGS]" + FAMILIES["qwen3"].write([("ls", {}), ("cat", {})]))
    return marked_front


def without_ids(value):
    if isinstance(value, dict):
        return {key: without_ids(inner) for key, inner in value.items() if key not in ("id", "created")}
    return [without_ids(inner) for inner in value] if isinstance(value, list) else value


def outcome(front, route, fields):
    """The message of a refusal; or else what the backend was asked, and the reply."""
    front.service._seeds.seed(0)
    response = front.http.post(route, json=ASKS[route] | fields)
    if response.status_code == 400:
        return response.json()["error"]["message"]
    prompt = front.backend.prompts[-1]
    sampling = msgspec.structs.asdict(prompt.sampling)
    return prompt.tokens, sampling, prompt.cache_salt, prompt.priority, without_ids(response.json())


def published(kind):
    return " ".join(kind.__annotations__)


@pytest.mark.parametrize(
    ("route", "inside", "names"),
    [
        (
            CHAT,
            None,
            f"{published(chat.completion_create_params.CompletionCreateParamsBase)} {OF_BOTH_ROUTES} {OF_CHAT}",
        ),
        (COMPLETIONS, None, f"{published(completion_create_params.CompletionCreateParamsBase)} {OF_BOTH_ROUTES} tools"),
        (GENERATE, None, f"{OF_GENERATE} {SAMPLING_PARAMS} max_tokens seed response_format"),
        (GENERATE, "sampling_params", f"{SAMPLING_PARAMS} guided_json response_format return_logprob bad_words"),
    ],
    ids=["chat", "completions", "generate", "sampling_params"],
)
def test_each_field_is_honoured_or_refused_by_name_or_cannot_change_the_answer(front, route, inside, names):
    def with_fields(names):
        fields = {name: OF_ONE_ROUTE.get((route, name), VALUES.get(name, True)) for name in names}
        return outcome(front, route, {inside: fields} if inside else fields)

    harmless = set(" ".join(WITHOUT_EFFECT.values()).split())
    plain = with_fields([])
    wrong = []
    for name in sorted(set(names.split()) - TESTED_APART):
        companion = [COMPANIONS[name]] if name in COMPANIONS else []
        before, after = with_fields(companion) if companion else plain, with_fields([name, *companion])
        is_noticed = name in after if isinstance(after, str) else after != before
        if is_noticed == (name in harmless):
            wrong.append(name)
    assert wrong == []


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [HI, {"role": "assistant", "audio": {"id": "a"}}]}, "messages.audio"),
        ({"messages": [HI, {"role": "assistant", "content": "Well", "prefix": True}]}, "messages.prefix"),
        ({"messages": [{"role": "system", "content": "", "tools": TOOLS}, HI]}, "messages.tools"),
    ],
)
def test_a_nested_field_is_refused_by_its_path(front, fields, named):
    for route in (CHAT, "/tokenize"):
        response = front.http.post(route, json=ASKS[CHAT] | fields)
        assert (response.status_code, response.json()["error"]["message"]) == (400, f"{named} is not supported.")


def test_a_deferred_tool_is_shown_as_on_the_agents_routes(front):
    deferred = [tool | {"defer_loading": True} for tool in TOOLS]
    assert outcome(front, CHAT, {"tools": deferred}) == outcome(front, CHAT, {})


@pytest.mark.parametrize(
    ("thinking", "thinks"), [(True, True), (False, False), ({"type": "enabled"}, True), ({"type": "disabled"}, False)]
)
def test_chat_honours_thinking_as_other_servers_spell_it(front, thinking, thinks):
    tokens, *_ = outcome(front, CHAT, {"thinking": thinking})
    assert tokens == outcome(front, CHAT, {"enable_thinking": thinks})[0] != outcome(front, CHAT, {})[0]
    assert front.post("/tokenize", **ASKS[CHAT], thinking=thinking)["tokens"] == tokens


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_one_value_may_come_under_several_servers_names(route, front):
    usual = {"max_tokens": 5, "stop": ["x"], "seed": 3}
    others = {"max_new_tokens": 5, "n_predict": 5, "stop_sequences": ["x"], "sampling_seed": 3}
    assert outcome(front, route, usual | others) == outcome(front, route, usual)
    assert outcome(front, route, usual | others | {"n_predict": 6}) == "n_predict is not supported."


def test_a_message_may_be_sent_back_as_the_sdk_dumps_it(front):
    message = front.openai.chat.completions.create(model="tiny", messages=[HI]).choices[0].message.model_dump()
    assert {"audio", "function_call", "refusal"} <= message.keys()
    front.post(CHAT, messages=[HI, message, HI])


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_schema_directly_in_response_format_is_enforced(front, kind):
    nested = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    direct = {"type": kind, "schema": SCHEMA}
    assert outcome(front, CHAT, {"response_format": direct}) == outcome(front, CHAT, {"response_format": nested})


def test_tokenize_follows_tool_choice_as_chat_does(front):
    body = ASKS[CHAT] | {"tool_choice": "none", "temperature": 0.5, "thinking_token_budget": 3}
    front.post(CHAT, **body)
    assert front.post("/tokenize", **body)["tokens"] == front.backend.prompts[-1].tokens
