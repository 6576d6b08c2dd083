import pytest

from baton.router.intake.keys import Keys

CHANGES = {"/flush_cache", "/reset_prefix_cache", "/update_weights_from_disk", "/admin/scale", "/admin/rollout"}
CHANGES |= {"/admin/retire"}
# The routes that take more than GET and yet leave the server as it is.
ONLY_ANSWER = ("/v1/", "/generate", "/tokenize", "/detokenize", "/ping")
FROM_ANOTHER_SITE = {
    "a form": {"Origin": "http://shop.example"},
    "a sandboxed frame": {"Origin": "null"},
    "another port": {"Origin": "http://127.0.0.1:1"},
    "an image": {"Sec-Fetch-Site": "cross-site"},
    "an image of a sister site": {"Sec-Fetch-Site": "same-site"},
    "an image over plain HTTP": {"Referer": "http://shop.example/"},
    "a name that now points here": {"Origin": "http://shop.example", "Host": "shop.example"},
    "no URL": {"Origin": "http://["},
}


@pytest.mark.parametrize("headers", FROM_ANOTHER_SITE.values(), ids=FROM_ANOTHER_SITE)
def test_another_site_can_use_no_route_that_changes_the_server(front, headers):
    front.service.keys = Keys()
    routes = {(method, route.path) for route in front.app.routes for method in route.methods}
    writes = {path for method, path in routes if method not in ("GET", "HEAD") and not path.startswith(ONLY_ANSWER)}
    assert writes >= CHANGES
    refused = set()
    for method, path in routes:
        response = front.http.request(method, path, headers=headers, json={})
        if response.status_code == 403 and response.json()["error"]["code"] == "foreign_origin":
            refused.add((method, path))
    assert refused == {(method, path) for method, path in routes if path in writes and _acts(method, path)}
    assert front.backend.flushes == 0


def _acts(method, path):
    return method not in ("GET", "HEAD") or not path.startswith("/admin/")


def test_programs_and_the_servers_own_page_may_change_it(front):
    behind_a_proxy = {"Origin": "https://llm.example", "Host": "llm.example"}
    assert front.http.post("/flush_cache", headers=behind_a_proxy).is_success
    front.service.keys = Keys()
    for headers in ({}, {"Sec-Fetch-Site": "none"}, {"Origin": front.url, "Sec-Fetch-Site": "same-origin"}):
        assert front.http.get("/flush_cache", headers=headers).is_success
