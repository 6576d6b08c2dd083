"""The client behind `baton status`, `scale`, `rollout` and `retire`: it calls a running server and prints the reply."""

import http.client
import json
import ssl
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Table

from baton.common.errors import UserError

MAX_REPLY_BYTES = 16 << 20
STATE_TIMEOUT = 60.0


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    api_key: str | None = field(default=None, repr=False)

    def state(self) -> dict[str, Any]:
        return self._call("/admin/state", None, STATE_TIMEOUT)

    def scale(self, prefill: int | None, decode: int | None) -> dict[str, Any]:
        """Returns the new state. There is no timeout here, since the server has its own for placing and draining."""
        return self._call("/admin/scale", {"prefill": prefill, "decode": decode}, None)

    def roll_out(self, model: str, revision: str | None, drain_timeout: float | None) -> dict[str, Any]:
        """Returns the new state, however long the download, the load and the old version's last calls take."""
        return self._call(
            "/admin/rollout", {"model": model, "revision": revision, "drain_timeout": drain_timeout}, None
        )

    def retire(self, pipeline: str) -> dict[str, Any]:
        return self._call("/admin/retire", {"pipeline": pipeline}, None)

    def _call(self, path: str, body: object, timeout: float | None) -> dict[str, Any]:
        base = self._base_url()
        key = (self.api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError("The API key should be visible ASCII characters.")
        try:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(base + path, data, {"Content-Type": "application/json"})
            if key:
                request.add_unredirected_header("Authorization", f"Bearer {key}")
            # A proxy that is set for downloads cannot reach our loopback, and would be shown the key.
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(request, timeout=timeout) as reply:
                state = _json_object(reply.read(MAX_REPLY_BYTES))
        except urllib.error.HTTPError as error:
            with error:
                raise UserError(_refusal(base, error)) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UserError(_no_answer(base, error)) from None
        if not {"pipelines", "requests", "chunks", "page_size"} <= state.keys():
            raise UserError(f"{base} answers, but not as a Baton server; check --url.")
        return state

    def _base_url(self) -> str:
        url = self.url if "://" in self.url else f"http://{self.url}"
        if not url.startswith(("http://", "https://")):
            raise UserError(f"--url should look like http://HOST:PORT, not {self.url!r}.")
        return url.rstrip("/").removesuffix("/v1")  # people paste the base URL of their OpenAI client


def show_state(state: dict[str, Any]) -> None:
    table = Table("pipeline", "state", "epoch", "kernels", box=None, pad_edge=False)
    states = "held", "cached", "free"
    for heading in states:
        table.add_column(f"{heading}\ntokens", justify="right")
    table.add_column("stages", overflow="fold")
    for pipeline in state["pipelines"]:
        # A pipeline that is starting has no pool yet.
        blocks = pipeline["blocks"]
        cells = [pipeline.get(name) for name in ("id", "state", "epoch", "kernels")]
        tokens = pipeline.get("pool_tokens")
        cells += [f"{blocks[name] * tokens // blocks['total']:,}" if tokens else None for name in states]
        stages = "\n".join(_stage(stage) for stage in pipeline.get("stages") or [])
        table.add_row(*("-" if cell is None else str(cell) for cell in cells), stages)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    for name in ("requests", "chunks"):
        counts = ", ".join(f"{count} {what}" for what, count in state[name].items())
        console.print(f"{name}: {counts}")
    for version in state.get("versions", []):
        pipelines = ", ".join(each["id"] for each in state["pipelines"] if each["version"] == version["id"])
        model = version["model"] + (f" at {version['revision']}" if version["revision"] else "")
        serving = "serving" if version["serving"] else "not serving"
        console.print(f"version {version['id']}, {serving}: {model}, on {pipelines or 'no pipeline'}", soft_wrap=True)
    if wanted := state.get("wanted"):
        console.print(_wanted(wanted), soft_wrap=True)
    for wait in state.get("waiting_for", []):
        console.print(f"waiting for {wait}", soft_wrap=True)
    for decision in state.get("decisions", [])[-1:]:
        console.print(f"last autoscaled: {decision['reason']}", soft_wrap=True)
    if len(routers := state.get("routers", [])) > 1:
        for router in routers:
            own = ", ".join(f"{count} {what}" for what, count in (router["requests"] or {}).items())
            console.print(f"router {router['id']} at {router['address']}: {own or 'no answer'}")
    for pipeline in state["pipelines"]:
        if problem := pipeline.get("problem"):
            console.print(problem, soft_wrap=True)


def _wanted(wanted: dict[str, Any]) -> str:
    line = f"wanted: version {wanted['version']} on {wanted['prefill']} prefill and {wanted['decode']} decode pipelines"
    if wanted["retired"]:
        line += f", without {', '.join(wanted['retired'])}"
    return line


def _stage(stage: dict[str, Any]) -> str:
    first, end = stage["layers"]
    return f"[{first},{end}) {stage['host']}"


def _no_answer(base: str, error: Exception) -> str:
    reason = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(reason, ssl.SSLCertVerificationError):
        return (
            f"The certificate of {base} is not trusted ({reason.verify_message.rstrip('.')}); "
            "give --url a host that it names, and put a private authority's certificate in SSL_CERT_FILE."
        )
    cure = "check --url, and that `baton serve` runs"
    if isinstance(reason, ssl.SSLError):
        cure = "if the server has no --ssl-certfile, give --url with http://"
    elif isinstance(reason, ConnectionResetError) and base.startswith("http://"):  # as a TLS server does to plain HTTP
        cure += ". A server with --ssl-certfile needs https://"
    return f"No answer from {base} ({reason}); {cure}."


def _refusal(base: str, error: urllib.error.HTTPError) -> str:
    reply = error.read(MAX_REPLY_BYTES)
    if error.code == 401 and b"admin API key" in reply:
        return f"{base} wants its admin key; give the right one with --admin-api-key or BATON_ADMIN_API_KEY."
    if error.code == 401:
        return f"{base} wants its API key; give the right one with --api-key or BATON_API_KEY."
    match _json_object(reply):
        case {"error": {"message": str(message)}}:
            return message
        case _:
            return f"{base} answered HTTP {error.code}, and not as a Baton server; check --url."


def _json_object(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
