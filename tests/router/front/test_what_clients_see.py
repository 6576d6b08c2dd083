import pytest

from baton.common.messages import Error
from baton.router.backend import UnavailableError
from baton.router.intake.keys import Keys

SECRET = "/srv/weights"
CLIENT, ADMIN = {"x-api-key": "client"}, {"x-api-key": "admin"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
REQUESTS = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi"},
    "/generate": {"text": "Hi"},
}


@pytest.fixture
def keyed(front, monkeypatch):
    async def state():
        return {"pipelines": [{"pid": 7, "problem": SECRET}]}

    monkeypatch.setattr(front.service, "keys", Keys(("client",), ("admin",)))
    monkeypatch.setattr(front.service, "model", SECRET)
    monkeypatch.setattr(front.backend, "state", state)
    return front


def test_only_the_admin_key_shows_the_state_and_the_models_folder(keyed):
    paths = [route.path.replace("{model:path}", "tiny") for route in keyed.app.routes if "GET" in route.methods]

    def telling(headers):
        return {path for path in paths if SECRET in keyed.http.get(path, headers=headers).text}

    assert telling(CLIENT) == set()
    assert telling(ADMIN) >= {"/server_info", "/get_server_info", "/model_info", "/v1/models", "/v1/models/tiny"}
    assert keyed.http.get("/server_info", headers=CLIENT).json()["internal_states"] == [{}]


def test_a_client_still_sees_a_hub_id(keyed):
    keyed.service.model = "org/tiny"
    assert keyed.http.get("/model_info", headers=CLIENT).json()["tokenizer_path"] == "org/tiny"


@pytest.mark.parametrize("path", REQUESTS)
def test_the_cause_of_a_failure_goes_to_the_log_and_not_to_a_client(keyed, path, caplog):
    for code, status in (("internal", 500), ("unavailable", 503)):
        keyed.backend.script = [Error(code, f"Cannot read {SECRET}.")]
        whole = keyed.http.post(path, json=REQUESTS[path], headers=CLIENT)
        stream = keyed.http.post(path, json=REQUESTS[path] | {"stream": True}, headers=CLIENT)
        assert whole.status_code == status and "error" in stream.text
        assert SECRET not in whole.text + stream.text
    assert SECRET in caplog.text
    keyed.backend.refusal = UnavailableError(f"The weights in {SECRET} have changed.")
    refused = keyed.http.post(path, json=REQUESTS[path], headers=CLIENT)
    assert refused.status_code == 503 and SECRET not in refused.text


@pytest.mark.parametrize(("context", "pool", "served"), [(999, 64, 64), (64, 999, 64), (999, 0, 999)])
def test_every_route_and_error_gives_the_length_that_is_served(front, context, pool, served):
    front.backend.context_length, front.backend.pool_tokens = context, pool
    assert front.http.get("/v1/models").json()["data"][0]["max_model_len"] == served
    for path in ("/v1/models/tiny", "/model_info"):
        assert front.http.get(path).json()["max_model_len"] == served
    assert front.http.get("/server_info").json()["context_length"] == served
    assert front.post("/tokenize", prompt="Hi")["max_model_len"] == served
    for prompt in ([5] * 1000, "a" * 10**5):
        error = front.http.post("/v1/completions", json={"prompt": prompt}).json()["error"]
        assert f"maximum context length is {served} tokens" in error["message"]
