import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from baton.common.checkpoints.config import read_config
from docs import generate
from tests.support.shapes import SHAPES, write_shape

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MANUAL = "".join(page.read_text() for page in PAGES)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_heading_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_configs_to_paste_have_the_shapes_whose_plans_are_shown(tmp_path):
    pasted = dict(re.findall(r"(?ms)cat > (\S+)/config.json <<'END'\n(.*?)^END", MANUAL))
    assert pasted.keys() == set(re.findall(r"(?m)^\$ baton plan (\S+)", MANUAL)) <= SHAPES.keys()
    for name, text in pasted.items():
        folder = write_shape(tmp_path / name, name)
        expected = read_config(folder)
        (folder / "config.json").write_text(text)
        assert read_config(folder) == expected


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\((docs/[^)#]*)", prose(PAGES[0]))}
    assert set(PAGES[1:]) - linked == set()


def test_the_generated_pages_say_what_the_code_does():
    for path, text in generate.pages().items():
        assert path.read_text() == text, "Run python -m docs.generate"


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda page: page.name)
def test_a_guide_opens_with_something_to_paste(page):
    opening, fence, _ = page.read_text().partition("\n```")
    assert fence and len(opening.split()) < 40


def test_every_file_that_the_manual_names_exists():
    folders = "benchmarks|common|decode|deploy|kernels|prefill|router|tests"
    paths = re.findall(rf"`((?:{folders})/[\w./-]*)`", MANUAL)
    modules = re.findall(r"python -m ((?:benchmarks|docs|tests)[\w.]*)", MANUAL)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    assert modules and [name for name in modules if find_spec(name) is None] == []


@pytest.mark.parametrize("kind", ["flags", "environment", "routes", "request_fields", "reply_fields", "bench_fields"])
def test_every_public_name_can_be_found_in_the_manual(kind):
    released = json.loads((ROOT / "tests/surface.json").read_text())[kind]
    # The last part of "serve --port" or "/tokenize count", and a route without its parameter
    names = {re.split(r"[ .]", entry)[-1].partition("{")[0] for entry in released}
    missing = [name for name in names if not re.search(rf"(?<!\w){re.escape(name)}(?!(?<=\w)\w)", MANUAL)]
    assert missing == []


def test_a_query_counts_each_pipeline_once_however_many_routers_report_it():
    queries = "".join(re.findall(r"(?ms)^```promql\n(.*?)^```", MANUAL))
    assert queries.count("max by (pipeline) (baton_pipeline_up") == queries.count("baton_pipeline_up") > 0
