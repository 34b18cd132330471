"""The manual's code runs, its links lead somewhere, and it covers the public names."""

import dataclasses
import doctest
import operator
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


def test_the_readme_example_trains_on_two_devices(tmp_path):
    script = tmp_path / "example.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{code_of(README)}", "utf-8")

    output = subprocess.check_output([sys.executable, "-X", "utf8", script], encoding="utf-8")

    assert "2 virtual IPUs, pipelined" in output
    loss, device = output.splitlines()[-1].split(maxsplit=1)
    assert float(loss) < 0.1
    assert device.endswith((":1", "CPU_1"))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_a_pages_code_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "nnx" in code_of(page):
        pytest.importorskip("flax.nnx", exc_type=ImportError)

    exec(compile(code_of(page), str(page), "exec"), {"__name__": "__page__"})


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


def test_the_api_page_has_every_public_name_and_field():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    fields = [f.name for kind in (jipu.Options, jipu.Report) for f in dataclasses.fields(kind)]
    listed = {*re.findall(r"`(\w+)[`(=.]", text), *re.findall(r"`(\w+\.\w+)\(", text)}

    assert [name for name in (*PUBLIC, *fields) if name not in listed] == []
