"""The manual against itself and the source: links, page names, presets and quoted error messages."""

import ast
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
SOURCES = [file for name in ("quantrt", "engine_builder", "service") for file in (ROOT / name).rglob("*.py")]


def read(file):
    return file.read_text(encoding="utf-8")


def parse(page):
    return MarkdownIt().enable("table").parse(read(page))


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    tokens = parse(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    inline = [child for token in parse(page) for child in token.children or []]
    return [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]


def broken_links(page):
    broken = []
    for link in links(page):
        if link.startswith(("http:", "https:")):
            continue
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def section(page, heading):
    return read(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    assert broken_links(page) == []


def test_missing_files_and_anchors_are_reported(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`, c\n\n```sh\n# comment\n```\n\n[1](#a-b-c) [2](page.md#comment) [3](gone.md) ![4](gone.jpg)"
    )

    assert broken_links(page) == ["page.md#comment", "gone.md", "gone.jpg"]


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in PAGES} - set(links(README)) == set()


def test_pages_named_in_the_source_exist():
    files = [
        *SOURCES,
        *(ROOT / "benchmarks").rglob("*.py"),
        ROOT / "action.yml",
        ROOT / ".gitlab/quantrt.yml",
    ]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", read(file))}

    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()


@pytest.mark.parametrize(
    ("page", "heading"), [("README.md", "Supported models"), ("docs/specs.md", "Presets")]
)
def test_every_preset_is_listed(page, heading):
    presets = {file.stem for file in (ROOT / "quantrt/spec/presets").glob("*.toml")}

    assert presets
    assert presets - set(re.findall(r"`(.*?)`", section(ROOT / page, heading))) == set()


def test_troubleshooting_quotes_messages_that_the_source_has():
    page = ROOT / "docs/troubleshooting.md"
    tables = section(page, "Build errors") + section(page, "Engine and server errors")
    quoted = re.findall(r"^\| `(.*?)`", tables, re.MULTILINE)
    nodes = [node for file in SOURCES for node in ast.walk(ast.parse(read(file)))]
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))

    assert quoted
    assert [message for message in quoted if message not in strings] == []
