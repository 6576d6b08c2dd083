import pytest

from baton.router.intake.keys import Keys

OPERATORS = [("GET", "/admin/state"), ("GET", "/admin/requests"), ("POST", "/admin/scale"), ("POST", "/flush_cache")]
OPERATORS += [("GET", "/flush_cache"), ("POST", "/admin/rollout"), ("POST", "/update_weights_from_disk")]
OPERATORS += [("POST", "/admin/retire")]
CLIENTS = [("GET", "/v1/models"), ("POST", "/v1/completions"), ("POST", "/generate"), ("GET", "/no-such-route")]


def let_in(front, routes, header):
    """Those of the keys that are not refused, which must be the same on all the routes."""
    front.http.headers.pop("Authorization", None)
    admitted = set()
    for method, path in routes:
        keys = []
        for key in ("client", "admin", "other"):
            headers = {header: f"Bearer {key}" if header == "Authorization" else key}
            if front.http.request(method, path, headers=headers, json={}).status_code != 401:
                keys.append(key)
        admitted.add(" ".join(keys))
    (keys,) = admitted
    return keys


@pytest.mark.parametrize("header", ["Authorization", "x-api-key"])
def test_an_admin_key_closes_the_operators_routes_to_clients_and_opens_every_route(front, header):
    for keys, for_clients, for_operators in (
        (Keys(("client",), ("admin",)), "client admin", "admin"),
        (Keys(("client",)), "client", "client"),
        (Keys(admin=("admin",)), "client admin other", "admin"),
        (Keys(("client", "other"), ("admin",)), "client admin other", "admin"),
        (Keys(("client",), ("other", "admin")), "client admin other", "admin other"),
        (Keys(), "client admin other", "client admin other"),
    ):
        front.service.keys = keys
        assert (let_in(front, CLIENTS, header), let_in(front, OPERATORS, header)) == (for_clients, for_operators)
