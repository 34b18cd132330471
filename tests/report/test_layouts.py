"""The view of an exploration."""

import dataclasses
import itertools
import math
import re

import jipu
from jipu.report.exploration import Exploration
from tests.report.samples import Page, training


def test_layouts_that_tie_each_get_a_label_and_a_rate():
    options = jipu.Options(target=jipu.targets.H100, auto_partition=2)
    report = dataclasses.replace(training(target=options.target), options=options, seconds=0.004)
    found = Exploration((report,) * 12, (), report)
    html = found._repr_html_()

    labels = re.findall(r'<text x="(\S+)" y="(\S+)"[^>]*font-weight="600">(\d+)<', html)
    assert [int(rank) for *_, rank in labels] == list(range(12))
    spots = [(float(x), float(y)) for x, y, _ in labels]
    assert min(itertools.starmap(math.dist, itertools.combinations(spots, 2))) > 12
    for text in str(found), Page(html).text:
        assert "samples/s" in text and text.count("2,000") == 12
    assert (
        "<pre><code>import dataclasses<br>options = dataclasses.replace(options, auto_partition=2)"
        in html
    )
