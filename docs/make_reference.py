"""Renders the public docstrings into reference.md: `python docs/make_reference.py`.

The page's markers say which names go where. What lies outside them is left as it is.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax_ops

PAGE = Path(__file__).with_name("reference.md")
MARKED = re.compile(r"(<!-- docstrings: ([\w ]+) -->\n).*?(<!-- end of docstrings -->)", re.DOTALL)
# A title, and the indented or empty lines under it.
_SECTION = re.compile(r"^(\w+):\n((?:  .*\n|\n)+)", re.MULTILINE)
_TABLES = {"Args": "argument", "Attributes": "attribute"}
_WIDTH = 100


def signature(name: str, function: Callable[..., Any]) -> str:
    """Without annotations, whose text differs between releases of Python and JAX."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = name + str(inspect.Signature(parameters)).replace("'", '"')
    text = re.sub(r"(?<=\de-)0", "", text)  # 1e-6, not 1e-06.
    return textwrap.fill(text, _WIDTH, subsequent_indent=" " * (len(name) + 1))


def _table(heading: str, body: str) -> str:
    rows = [f"| {heading} | |", "|---|---|"]
    for entry in re.split(r"\n(?=\S)", body):
        name, meaning = " ".join(entry.split()).replace("|", r"\|").split(": ", 1)
        rows.append(f"| `{name}` | {meaning} |")
    return "\n".join(rows)


def _linked(text: str, own_name: str) -> str:
    others = "|".join(name for name in jax_ops.__all__ if name != own_name)
    return re.sub(rf"`({others})`", lambda name: f"[{name[0]}](#{name[1].lower()})", text)


def _section(title: str, body: str) -> str:
    body = textwrap.dedent(body).strip()
    if title in _TABLES:
        return _table(_TABLES[title], body)
    if title == "Example":
        return f"```pycon\n{body}\n```"
    if title == "Notes":
        return body
    return f"**{title}:** {body}"


def _entry(name: str, value: Any, level: int = 3) -> Iterator[str]:
    """The blocks of Markdown for a function, or for a class and its methods."""
    docstring = inspect.getdoc(value)
    if not docstring:
        raise ValueError(f"{name} has no docstring")
    yield f"{'#' * level} `{name}`"
    if not inspect.isclass(value):
        yield f"```python\n{signature(name, value)}\n```"
    text = _SECTION.sub(lambda found: _section(found[1], found[2]) + "\n\n", docstring + "\n")
    yield _linked(text.strip(), name)
    if inspect.isclass(value):
        for method_name, method in vars(value).items():
            if inspect.isfunction(method) and not method_name.startswith("_"):
                yield from _entry(f"{name}.{method_name}", method, level + 1)


def render(page: str) -> str:
    """`page`, with the present docstrings between its markers."""

    def fill(found: re.Match[str]) -> str:
        entries = (_entry(name, getattr(jax_ops, name)) for name in found[2].split())
        return found[1] + "".join(f"\n{block}\n" for e in entries for block in e) + "\n" + found[3]

    return MARKED.sub(fill, page)


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
