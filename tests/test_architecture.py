"""The forms that the architecture page shows are those that jipu prints."""

import re
from pathlib import Path


def test_the_page_shows_what_the_logger_prints(caplog):
    page = (Path(__file__).parent.parent / "docs/architecture.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.S)
    forms = re.findall(r"```text\n((?:step|plan) .*?)\n```", page, re.S)

    exec(code, {})

    assert len(forms) == 3
    assert all(any(message.endswith(form) for message in caplog.messages) for form in forms)
