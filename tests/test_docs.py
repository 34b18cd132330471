"""The manual's code runs, its links lead somewhere, and it covers the public names."""

import dataclasses
import doctest
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jipu
from jipu.api.jit import Jitted
from tests.frameworks.available import nnx

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
PUBLIC = [
    *jipu.__all__,
    *(
        f"{module}.{name}"
        for module in (("nnx", "equinox", "orbax") if nnx else ("equinox", "orbax"))
        for name in getattr(jipu, module).__all__
    ),
]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.mark.parametrize("page", list(filter(code_of, [README, *PAGES])), ids=lambda p: p.name)
def test_a_pages_code_runs_alone_and_prints_what_it_says(page, tmp_path):
    code = code_of(page)
    if "nnx" in code:
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    (tmp_path / "page.py").write_text(code, "utf-8")
    unset = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}

    output = subprocess.check_output(
        [sys.executable, "-X", "utf8", "page.py"],
        cwd=tmp_path,
        env=unset | {"PYTHONPATH": str(ROOT)},
        encoding="utf-8",
        timeout=600,
    )

    lines = iter(output.splitlines())  # an iterator, so that they must come in order
    assert [said for said in re.findall(r"# prints: (.*)", code) if said not in lines] == [], output


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstrings_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "jipu": jipu}
    value, runner = operator.attrgetter(name)(jipu), doctest.DocTestRunner(verbose=False)
    assert "Examples:" in value.__doc__

    for owner in (value, Jitted) if name == "jit" else (value,):
        for examples in doctest.DocTestFinder().find(owner, name, globs=names):
            runner.run(examples)

    assert runner.tries and not runner.failures


@pytest.mark.parametrize("kind", [jipu.Options, jipu.Report, jipu.Target])
def test_a_docstring_describes_every_field(kind):
    described = re.findall(r"^ +(\w+): ", kind.__doc__, re.M)

    assert [field.name for field in dataclasses.fields(kind) if field.name not in described] == []


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: jipu\.(\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M)

    assert [name for name in PUBLIC if name not in listed] == []
