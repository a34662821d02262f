"""`help()` and the API page are whole with the wheel alone."""

import inspect
import re
from pathlib import Path

import pytest

import headrace
from headrace import connectors, testing
from headrace.stream import StreamOptions
from headrace.workers.config import WorkerOptions

PUBLIC = {f"{module.__name__}.{name}": module for module in (headrace, connectors, testing) for name in module.__all__}


def with_members(path):
    """The object, and each public method and property that Headrace gives it."""
    thing = getattr(PUBLIC[path], path.rpartition(".")[2])
    yield path, thing
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("headrace")]
        for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
            member = getattr(thing, name)
            if isinstance(member, property) or inspect.isroutine(member):
                yield f"{path}.{name}", member


@pytest.mark.parametrize("path", PUBLIC)
def test_a_public_name_has_docstrings_that_need_no_other_file(path):
    texts = {name: inspect.getdoc(thing) or "" for name, thing in with_members(path)}
    assert sorted(name for name, text in texts.items() if not text or ".md" in text) == []


def test_the_api_page_has_every_public_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    assert sorted(re.findall(r"^::: (\S+)", page, re.MULTILINE)) == sorted(PUBLIC)


def test_help_names_every_option_and_statistic():
    assert [name for name in StreamOptions.__annotations__ if name not in headrace.sample_stream.__doc__] == []
    assert [name for name in WorkerOptions.__annotations__ if f"`{name}`" not in headrace.RolloutWorker.__doc__] == []
    with headrace.sample_stream("CartPole-v1", num_workers=0) as stream:
        assert [name for name in stream.stats() if name not in stream.stats.__doc__] == []
