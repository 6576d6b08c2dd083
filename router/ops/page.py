"""The page at / and its assets."""

from importlib.resources import files

from fastapi import FastAPI, HTTPException, Response

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # Trusted types with no policy make the browser refuse any string as markup, so users' text stays text.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page(app: FastAPI) -> None:
    folder = files("baton.router.ops") / "assets"
    index = folder.joinpath("page.html").read_bytes()
    assets: dict[str, tuple[bytes, str]] = {}
    for file in folder.iterdir():
        extension = file.name.rpartition(".")[2]
        if extension in _MEDIA_TYPES:
            assets[file.name] = file.read_bytes(), _MEDIA_TYPES[extension]

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return Response(index, headers=_HEADERS, media_type="text/html")

    @app.get("/static/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        content, media_type = assets[name]
        return Response(content, headers=_HEADERS, media_type=media_type)
