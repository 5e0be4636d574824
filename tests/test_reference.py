"""docs/reference.md is what the docstrings say."""

import runpy
from pathlib import Path

import pytest

import jax_ops

pytestmark = pytest.mark.host
SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "docs" / "make_reference.py"))
PAGE = SCRIPT["PAGE"].read_text(encoding="utf-8")


def test_the_page_is_not_stale():
    rendered = SCRIPT["render"](PAGE)
    assert rendered.splitlines() == PAGE.splitlines(), "run `python docs/make_reference.py`"


def test_the_page_has_every_public_name_once():
    names = [name for found in SCRIPT["MARKED"].finditer(PAGE) for name in found[2].split()]
    assert sorted(names) == sorted(set(jax_ops.__all__) - {"reference"})


def test_a_changed_docstring_reaches_the_page(monkeypatch):
    docstring = """Changed.

    Args:
      x: as for `reduce`: its |x|,
        on two lines.
    """
    monkeypatch.setattr(jax_ops.softmax, "__doc__", docstring)
    row = r"| `x` | as for [`reduce`](#reduce): its \|x\|, on two lines. |"
    assert row in SCRIPT["render"](PAGE).splitlines()
