"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import re
import sys
from pathlib import Path

import pytest

import layoutbridge as lb
from layoutbridge.calls.options import Options
from tests.test_package import python

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
FENCED = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page, device):
    """A page's blocks, padded to their own lines. A GPU block follows all blocks before it."""
    text = read(page)
    found = [x for x in FENCED.finditer(text) if x[1] in ("python", "python gpu")]
    if device == "cpu":
        found = [x for x in found if x[1] == "python"]
    while device == "cuda" and found and found[-1][1] == "python":
        found.pop()
    return ["\n" * text.count("\n", 0, x.start(2)) + x[2] for x in found]


@pytest.mark.parametrize(
    ("page", "device"),
    [
        pytest.param(page, device, marks=[pytest.mark.gpu] * (device == "cuda"))
        for page in PAGES
        for device in ("cpu", "cuda")
        if examples(page, device)
    ],
)
def test_examples_run(page, device, monkeypatch):
    # A reader's process has JAX's defaults, and not those of this suite.
    monkeypatch.delenv("JAX_ENABLE_X64")
    assert python("-m", __name__, page, device).endswith("all examples ran\n")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_public_name_and_option_is_documented():
    for page, names in (
        ("docs/api.md", [*lb.__all__, *lb._LAZY, *lb.testing.__all__]),
        ("docs/matmul-einsum.md", Options.__annotations__),
    ):
        assert [name for name in names if not re.search(rf"`{name}\b", read(page))] == []


if __name__ == "__main__":
    namespace = {"__name__": "__main__"}
    for source in examples(*sys.argv[1:]):
        exec(compile(source, sys.argv[1], "exec"), namespace)
    print("all examples ran")
