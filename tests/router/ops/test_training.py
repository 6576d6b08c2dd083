import pytest

from baton.router import controls
from tests.router.ops.test_rollout import front_on

GROUP = {"master_address": "[::1]", "master_port": 5, "rank_offset": 1, "world_size": 3, "group_name": "g"}
BUCKET = {"names": ["a"], "dtypes": ["bfloat16"], "shapes": [[2, 3]], "group_name": "g", "flush_cache": False}
BOTH = frozenset({"weights", "kv_cache"})
AS_SLIME_CALLS = [
    ("/pause_generation", {}, controls.Pause(aborts=True)),
    ("/pause_generation", {"mode": "in_place"}, controls.Pause(aborts=False)),
    ("/continue_generation", {}, controls.Continue()),
    ("/update_weights_from_disk", {"model_path": "/m", "weight_version": "3"}, controls.LoadFolder("/m", "3")),
    ("/init_weights_update_group", GROUP | {"backend": "gloo"}, controls.JoinGroup("g", "::1", 5, 1, 3, "gloo")),
    ("/update_weights_from_distributed", BUCKET, controls.ReceiveBucket("g", (("a", "BF16", (2, 3)),), None)),
    ("/destroy_weights_update_group", {"group_name": "g"}, controls.LeaveGroup("g")),
    ("/release_memory_occupation", {}, controls.Release(BOTH)),
    ("/resume_memory_occupation", {"tags": None}, controls.Resume(BOTH)),
    ("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]}, controls.Resume(frozenset({"kv_cache"}))),
]


@pytest.fixture(scope="module")
def local(tiny_model):
    with front_on(tiny_model, "127.0.0.1") as front:
        yield front


def statuses(front, **headers):
    calls = [(path, body) for path, body, _ in AS_SLIME_CALLS] + [("/abort_request", {"abort_all": True})]
    return {front.http.post(path, json=body, headers=headers).status_code for path, body in calls}


def test_each_of_slimes_calls_reaches_the_supervisor(local):
    for path, body, wish in AS_SLIME_CALLS:
        assert local.post(path, **body)["success"]
        assert (type(local.asked[-1]), local.asked[-1]) == (type(wish), wish)


def test_an_idle_server_says_so_in_the_words_that_slime_reads(local):
    (load,) = local.http.get("/v1/loads?include=core").json()["loads"]
    assert load == {"num_running_reqs": 0, "num_waiting_reqs": 0}


def test_a_bucket_may_name_thousands_of_experts(local):
    names = [f"model.layers.10.mlp.experts.{number}.gate_proj.weight" for number in range(5000)]
    local.post("/update_weights_from_distributed", names=names, dtypes=["float32"] * 5000, shapes=[[4, 4]] * 5000)
    assert len(local.asked[-1].tensors) == 5000


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/pause_generation", {"mode": "later"}, "mode"),
        ("/abort_request", {}, "rid or abort_all"),
        ("/init_weights_update_group", GROUP | {"rank_offset": 3}, "less than world_size"),
        ("/init_weights_update_group", GROUP | {"backend": "mpi"}, "backend"),
        ("/update_weights_from_distributed", BUCKET | {"names": []}, "same length"),
        ("/update_weights_from_distributed", BUCKET | {"dtypes": ["object"]}, "dtypes"),
        ("/update_weights_from_distributed", BUCKET | {"shapes": [[-1]]}, "shapes"),
        ("/update_weights_from_distributed", BUCKET | {"load_format": "flattened_bucket"}, "load_format"),
        ("/release_memory_occupation", {"tags": ["all"]}, "tags"),
        ("/destroy_weights_update_group", {"group_name": "bad"}, "It is lost."),
    ],
)
def test_a_refusal_names_its_cause_in_sglangs_shape(local, path, body, words):
    local.asked.clear()
    reply = local.http.post(path, json=body)
    assert (reply.status_code, reply.json()["success"], local.asked) == (400, False, [])
    assert words in reply.json()["message"]


def test_they_are_guarded_as_rollouts_are(local, tiny_model):
    assert statuses(local, Host="other.invalid") == statuses(local, Origin="http://other.invalid") == {403}
    assert statuses(local, **{"Content-Type": "text/plain"}) == {415}
    with front_on(tiny_model, "0.0.0.0") as front:
        assert statuses(front) == {403}
    with front_on(tiny_model, "0.0.0.0", "admin") as front:
        assert statuses(front) == {401}
        assert statuses(front, Authorization="Bearer admin") == {200}
