"""transformers is the oracle for ids, text and rendered chats."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer, LlamaTokenizer

from baton.common.errors import UserError
from baton.router.generate.chat import Chat
from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.prompts.conversation import Conversation, Message
from baton.router.prompts.template import ChatTemplate
from baton.router.prompts.tokenizer import Tokenizer
from benchmarks.harness.checkpoints import EOS
from tests.router.front.fake import export_once, make_service, serving

TEXTS = ["Hello the world", "  a  12 345\n\n\t b ", "é€😀 \ufffd 日本", "<s>a</s> b<|im_end|>c"]
MESSAGES = [{"role": "user", "content": "Hi <é>"}, {"role": "assistant", "content": " a "}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é> & b"}}]
TEMPLATES = {
    "default": """{{ bos_token }}{{ strftime_now('%%') }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
[INST] {{ message | tojson }} [/INST]
    {% endif %}
{% endfor %}""",
    "tool_use": "{{ bos_token }}{{ tools | tojson(indent=2) }}{{ documents }}{{ add_generation_prompt }}",
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A Llama 2 kind of tokenizer: it adds BOS and a space, and falls back to bytes. Its templates are named files."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehlortwH"]
    vocab = {name: token for token, name in enumerate([*names, *map("".join, merges)])}
    folder = tmp_path_factory.mktemp("llama")
    LlamaTokenizer(vocab, merges, add_bos_token=True, chat_template=TEMPLATES).save_pretrained(folder)
    (folder / "generation_config.json").write_text(
        json.dumps({"temperature": 0.6, "top_k": 20, "do_sample": True}), "utf-8-sig"
    )
    return folder


@pytest.fixture
def smollm():
    """transformers drops a step that this model's tokenizer.json lists, which changes the ids of "  1"."""
    path = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    if not isinstance(path, str):
        pytest.skip("the default model has not been downloaded")
    return Path(path).parent


@pytest.mark.parametrize("source", ["folder", "llama", "smollm"])
def test_ids_text_and_chats_equal_those_of_transformers(request, source):
    folder = request.getfixturevalue(source)
    exported, oracle = export_once(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer, template = Tokenizer(exported), ChatTemplate(exported.templates, exported.special_tokens)
    lead = oracle.encode("a", add_special_tokens=False)
    for text in TEXTS:
        ids = oracle.encode(text, add_special_tokens=False)
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        assert tokenizer.encode("b" + text) == oracle.encode("b" + text)
        assert tokenizer.decode(ids) == oracle.decode(ids)
        assert "a" + b"".join(map(tokenizer.bytes_of, ids)).decode() == oracle.decode(lead + ids)
    assert tokenizer.bytes_of(len(oracle) + 5) == b""
    for tools in (None, TOOLS):
        expected = oracle.apply_chat_template(MESSAGES, tools, add_generation_prompt=True, tokenize=False)
        assert template.render(MESSAGES, tools) == expected


def test_a_prompt_has_one_bos_whoever_writes_it(llama):
    with serving(make_service(llama)) as front:
        front.backend.script = [EOS]
        front.post("/v1/chat/completions", messages=MESSAGES)
        front.post("/v1/chat/completions", messages=MESSAGES, add_special_tokens=True)
        front.post("/v1/completions", prompt=["the", "<s>the"])
        assert [(prompt.tokens[0], prompt.tokens.count(1)) for prompt in front.backend.prompts] == [(1, 1)] * 4


def test_a_completion_keeps_the_space_that_joins_it_to_its_prompt(llama):
    with serving(make_service(llama)) as front:
        front.say("the é")
        (choice,) = front.post("/v1/completions", prompt="Hello", echo=True, logprobs=0)["choices"]
        assert choice["text"] == "Hello the é"
        assert choice["logprobs"]["text_offset"][:9] == [0, 0, 0, 1, 2, 3, 4, 5, 9]


def test_the_generation_config_gives_defaults_that_a_request_overrides(llama):
    with serving(make_service(llama)) as front:
        front.post("/v1/completions", prompt="a")
        front.post("/v1/completions", prompt="a", temperature=0, top_k=0)
        assert [(prompt.sampling.temperature, prompt.sampling.top_k) for prompt in front.backend.prompts] == [
            (0.6, 20),
            (0, 0),
        ]


def test_a_generation_config_may_ask_for_greedy_and_short_answers(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6, "max_new_tokens": 7}')
    with serving(make_service(folder)) as front:
        front.post("/v1/chat/completions", messages=MESSAGES[:1])
        front.post("/v1/chat/completions", messages=MESSAGES[:1], temperature=1, max_tokens=9)
        samplings = [prompt.sampling for prompt in front.backend.prompts]
    assert [(each.temperature, each.max_tokens) for each in samplings] == [(0, 7), (1, 9)]


def test_a_generation_config_that_cannot_be_applied_is_refused_unless_its_defaults_are_off(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [5]}')
    with pytest.raises(UserError, match=r"suppress_tokens.*--generation-config vllm"):
        make_service(folder)
    with serving(make_service(folder, model_defaults=False)) as front:
        assert front.post("/v1/completions", prompt="a")["choices"]


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'a' %}"])
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(RequestError, match="refused"):
        ChatTemplate({"default": source}, {}).render(MESSAGES)


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("{{ messages[0].content + 1 }}", 500),
        ("{{ messages[1].content + 1 if messages[1] }}", 400),
        ("{{ raise_exception('Begin with a system message.') }}", 400),
    ],
)
def test_a_template_that_can_render_nothing_is_the_servers_fault(source, status):
    with pytest.raises(RequestError) as caught:
        ChatTemplate({"default": source}, {}).render(MESSAGES)
    assert caught.value.status == status


def test_a_template_that_compares_all_messages_with_each_other_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.01)
    source = "{% for a in messages %}{{ messages | selectattr('role', 'eq', a.role) | list | length }}{% endfor %}"
    with pytest.raises(RequestError, match=r"needs over 0\.01 s"):
        ChatTemplate({"default": source}, {}).render(MESSAGES * 5000)


def test_a_long_text_is_refused_unread_only_if_it_is_too_long(folder):
    tokenizer = Tokenizer(export_once(folder))
    text = "the runner hands the baton " * 20_000
    count = len(tokenizer.encode(text))
    assert not tokenizer.is_far_longer(text, count) and tokenizer.is_far_longer(text, count * 9 // 10)


def test_a_text_with_fewer_bytes_than_the_limit_has_tokens_is_not_read_to_find_that_out(folder, monkeypatch):
    tokenizer = Tokenizer(export_once(folder))
    monkeypatch.setattr(tokenizer, "encode", None)
    assert not tokenizer.is_far_longer("a" * 2**20, 2**21)


def test_a_model_without_a_template_says_how_to_give_one():
    with pytest.raises(RequestError, match="--chat-template"):
        ChatTemplate({}, {}).render(MESSAGES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows_renders_the_same(folder, tmp_path, encoding):
    (tmp_path / "template").write_text("é\r\n{{ messages[0].role }}", encoding)
    chat = make_service(folder, chat_template=tmp_path / "template").chat
    assert chat.render(Conversation(messages=[Message("user", "Hi")])) == "é\nuser"


def test_bad_files_are_each_one_sentence(folder, tmp_path):
    (tmp_path / "template").write_text("\n{% if %}")
    with pytest.raises(UserError, match="line 2"):
        make_service(folder, chat_template=tmp_path / "template")
    with pytest.raises(UserError, match="Cannot read the chat template"):
        make_service(folder, chat_template=tmp_path / "absent")
    shutil.copy(folder / "config.json", tmp_path)
    with pytest.raises(UserError, match="tokenizer") as caught:
        make_service(tmp_path)
    assert "\n" not in str(caught.value)
    (tmp_path / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(UserError, match=r"generation_config\.json.*top_p"):
        make_service(tmp_path)


def test_the_fronts_import_neither_torch_nor_transformers():
    script = "import sys, baton.router.front.app, baton.router.front.grpc_front; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers"} & set(modules)


def test_a_chat_answer_loses_its_first_space_as_in_transformers_but_a_continuation_keeps_it(llama):
    oracle = AutoTokenizer.from_pretrained(llama)
    tokens = oracle.encode("the tea", add_special_tokens=False)
    with serving(make_service(llama)) as front:
        front.backend.script = [*tokens, oracle.eos_token_id]
        chat = front.post("/v1/chat/completions", messages=MESSAGES)
        assert chat["choices"][0]["message"]["content"] == oracle.decode(tokens) == "the tea"
        assert front.post("/v1/completions", prompt="a")["choices"][0]["text"] == " the tea"


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_a_continued_message_that_ends_in_a_space_is_rendered_as_by_transformers(folder, content):
    source = f"{{% for m in messages %}}<{{{{ {content} }}}}>{{% endfor %}}"
    chat = Chat(ChatTemplate({"default": source}, {}), Tokenizer(export_once(folder)), None, None)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "assistant", "content": "Well, "}], chat_template=source, continue_final_message=True, tokenize=False
    )
    assert chat.render(Conversation(messages=[Message("assistant", "Well, ")], continue_final_message=True)) == expected
