import re

import pytest

import jipu
from jipu.report.text import format_bytes
from tests.report.samples import SMALL_CHIP, Page, training


def test_it_says_what_an_option_changed():
    gpipe, other = training(schedule="gpipe"), training()
    comparison = gpipe.compare(other, ("all at once", "in turn"))
    rows = {row.name: row for row in comparison.differences}
    stashes = [report.memory[0].by_category["stashes"] for report in (gpipe, other)]
    assert stashes[1] < stashes[0]
    assert rows["schedule"].values == ("gpipe", "1f1b")
    assert rows["… of which stashes"].values == tuple(map(format_bytes, stashes))
    assert rows["… of which stashes"].is_better
    assert "… of which weights" not in rows and "replicas" not in rows
    for text in str(comparison), Page(comparison._repr_html_()).text:
        assert "in turn" in text and rows["… of which stashes"].change in text


def test_both_sides_share_their_axes():
    html = training().compare(training(schedule="sequential"))._repr_html_()
    first, second = re.findall(r'aria-label="The modelled work.*?</svg>', html)
    assert first != second
    assert first.partition("<line")[2] == second.partition("<line")[2]


def test_fitting_is_compared():
    comparison = training(target=SMALL_CHIP).compare(training(target=jipu.targets.MK2))
    assert {row.name: row.values for row in comparison.differences}["fits"] == ("no", "yes")


def test_bad_arguments_are_refused(tmp_path):
    report = training()
    with pytest.raises(jipu.Error, match="compared with a dict"):
        report.compare({})
    with pytest.raises(jipu.Error, match="labels is 'ab'"):
        report.compare(report, "ab")
    with pytest.raises(jipu.Error, match=r"End the name with \.html"):
        report.compare(report).save(tmp_path / "both.json")
