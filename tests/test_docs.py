"""The manual's examples run, its links lead somewhere, and it names everything public.

A block marked `python` is run, with those above it on its page. One marked `py` is a fragment.
"""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch

import hoststep
import hoststep.deepspeed
import hoststep.distributed
from tests.optim.catalogue import PUBLIC

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in read(PAGES[0])] == []


def test_the_reference_has_every_public_name_and_argument():
    names = {*hoststep.__all__, *hoststep.deepspeed.__all__, *hoststep.distributed.__all__}
    for optimizer in PUBLIC:
        # The reference leaves a namesake's arguments to torch's manual.
        namesake = getattr(torch.optim, optimizer, lambda: None)
        ours = inspect.signature(getattr(hoststep, optimizer)).parameters
        names |= set(ours) - set(inspect.signature(namesake).parameters)
    assert names <= set(re.findall(r"\w+", read(ROOT / "docs" / "reference.md")))


def test_the_contributors_guide_quotes_the_source():
    source = read(Path(hoststep.__file__).parent / "_optimizers" / "lion.py")
    quoted = blocks(ROOT / "docs" / "contributing.md", "py")
    lines = [line for block in quoted for line in block.splitlines() if line.strip() != "..."]
    assert lines
    assert [line for line in lines if line not in source] == []


@pytest.mark.parametrize("name", [*PUBLIC, "optimizer"])
def test_docstring_examples(name):
    example = doctest.DocTestParser().get_doctest(
        getattr(hoststep, name).__doc__, {}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
