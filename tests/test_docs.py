"""Runs the examples. A page's `python` blocks make one script; a `py` block is a fragment."""

import os
import re
from pathlib import Path

import pytest

from headrace.stream import OutputOptions, StreamOptions, sample_stream
from tests.support import run_script

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path):
    assert run_script(tmp_path, "\n".join([*examples(page), "print('the end')"])).count("the end") == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not os.path.exists(page.parent / target)] == []


def test_every_option_statistic_and_page_is_listed():
    with sample_stream("CartPole-v1", num_workers=0) as stream:
        names = [*StreamOptions.__annotations__.keys() - OutputOptions.__annotations__.keys(), *stream.stats()]
    reference, readme = (ROOT / "docs" / "options.md").read_text(), PAGES[0].read_text()
    assert [name for name in names if f"`{name}`" not in reference] == []
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
