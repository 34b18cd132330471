"""The version, and the description that a package index shows."""

import re
import tomllib

import pytest

import jipu
from jipu.__main__ import main
from tests.test_layers import ROOT


def test_the_command_prints_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"jipu {jipu.__version__}\n"


def test_the_description_has_the_readmes_code_and_no_relative_link():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    text = readme = (ROOT / "README.md").read_text("utf-8")
    for rule in project["tool"]["hatch"]["metadata"]["hooks"]["fancy-pypi-readme"]["substitutions"]:
        text = re.sub(rule["pattern"], rule["replacement"], text)
    code = re.compile(r"^```.*?^```", re.M | re.S)
    assert code.findall(text) == code.findall(readme)
    assert not re.search(r"\]\((?!https:)", code.sub("", text))
