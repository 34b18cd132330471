import dataclasses
import itertools
import os
import re
import shutil
import subprocess

import jax.numpy as jnp
import pytest

import jipu
from jipu.report.html.chart import FULL_WIDTH, RIGHT
from jipu.report.html.markup import Sorted, table
from jipu.report.html.style import TASK_COLOURS
from jipu.report.records import MeasuredStep, MeasuredTask
from jipu.report.text import format_bytes
from tests.oracle import chain, normal
from tests.report.samples import HOSTILE, SMALL_CHIP, Page, hostile, training

MK2 = jipu.targets.MK2


def headings(report):
    return re.findall(r"<h3>([^<]*?) ?<", report._repr_html_())


def test_a_report_that_fits_gives_its_verdict_and_then_every_view():
    report = training(target=MK2)
    page = Page(report._repr_html_())
    assert page.texts[1:3] == ["step", "✓ Fits on 2 virtual IPUs, pipelined"]
    assert headings(report) == ["Stages", "Schedule", "Where the time goes", "Memory", "Kernels"]
    assert sum(attributes.get("role") == "img" for _, attributes in page.elements) == 6
    assert all(format_bytes(memory.total) in page.texts for memory in report.memory)
    assert re.search(r"oracle\.py:\d+", page.text)
    assert os.path.dirname(report.stages[0].source) not in page.text
    assert "measured" not in page.text.lower()


def test_out_of_memory_comes_first_with_the_limit():
    report = training(target=SMALL_CHIP)
    page = Page(report._repr_html_())
    assert page.texts[2] == "✕ Out of memory on 2 of 2 IPUs"
    assert headings(report)[0] == "Memory"
    assert "limit 1.0 KiB" in page.texts
    assert "red ones need more" in page.text


def test_the_timeline_has_a_bar_for_each_action_where_the_model_puts_it():
    schedule = training(schedule="gpipe").schedule
    bars = re.findall(
        r'<rect x="([\d.]+)"[^>]* fill="(#\w+)"><title>(\w+), stage (\d), micro-batch (\d)',
        training(schedule="gpipe")._repr_html_().partition("<h3>Memory")[0],
    )
    actions = [action for row in schedule.actions for action in row]
    assert [(kind[0].upper(), int(s), int(m)) for _, _, kind, s, m in bars] == [
        (action.kind, action.stage, action.micro_batch) for action in actions
    ]
    assert all(colour == TASK_COLOURS[kind] for _, colour, kind, _, _ in bars)
    offsets = [float(bar[0]) - float(bars[0][0]) for bar in bars]
    scale = offsets[-1] / actions[-1].modelled_start
    assert offsets == pytest.approx([scale * a.modelled_start for a in actions], abs=0.05)


def test_names_stay_text(tmp_path):
    report = hostile()
    for view in report, report.compare(report, (HOSTILE, "other")):
        view.save(tmp_path / "view.html")
        html = (tmp_path / "view.html").read_text(encoding="utf-8")
        page = Page(html)
        assert html.isprintable()
        assert not {"img", "script"} & {tag for tag, _ in page.elements}
        assert HOSTILE[:-4] + r"\x00\x1b\u202e\ud800" in page.texts


def test_a_fragment_fetches_nothing_and_styles_only_itself():
    page = Page(training(target=MK2)._repr_html_())
    assert not {"src", "href", "id"} & {name for _, each in page.elements for name in each}
    (css,) = page.css
    assert "url(" not in css and "@" not in css
    selectors = [part for rule in re.findall(r"([^{}]+)\{", css) for part in rule.split(",")]
    assert selectors and all(selector.startswith(".jipu-report") for selector in selectors)


def test_64_ipus_and_256_micro_batches_take_under_2_mb():
    html = training(64, 256, target=MK2)._repr_html_()
    assert len(html.encode()) < 2_000_000
    assert {"IPU 63", "stage 63", "Fainter is more idle."} <= set(Page(html).texts)
    every = re.search(r'"Every modelled action.*?</svg>', html)[0]
    for kind in "forward", "backward":
        (outline,) = re.findall(rf'<path d="([^"]*)" fill="{TASK_COLOURS[kind]}"', every)
        widths = [float(width) for width in re.findall(r"h([\d.]+)v", outline)]
        assert len(widths) == 64 * 256 and min(widths) > 1
    assert "ui.perfetto.dev" in html


def test_the_shortest_measured_task_has_room_for_its_number():
    ends = [0.0, 0.5, 0.5001, 0.5001, 0.9999, 1.0, 1.0]
    tasks = tuple(MeasuredTask("forward", 0, i, *ends[i : i + 2]) for i in range(6))
    measured = MeasuredStep(1.0, "2 CPU devices", (tasks, ()))
    html = dataclasses.replace(training(), measured=measured)._repr_html_()
    drawn = re.search(r'"The measured work.*?</svg>', html)[0]
    bars = [(float(x), float(w)) for x, w in re.findall(r'x="(\S+)" y="\S+" width="(\S+)"', drawn)]
    assert re.findall(r'<text x="[\d.]+" y="[\d.]+">(\d)<', drawn) == list("012345")
    assert all(x + width < after for (x, width), (after, _) in itertools.pairwise(bars))
    assert len(bars) == 6 and sum(bars[-1]) <= FULL_WIDTH - RIGHT
    assert {"measured busy", "measured idle", "1,000.00"} <= set(Page(html).texts)


def test_a_table_that_sorts_gives_each_row_its_rank_in_each_column():
    rows = [("b", Sorted("9 ms", -0.009)), ("a", Sorted("1 s", -1)), ("c", Sorted("10 ms", -0.01))]
    page = Page(table(("layer", "time"), rows, sorts=True))
    ranks = [each["style"] for tag, each in page.elements if tag == "tr" and each]
    assert ranks == ["--r1:2;--r2:3;", "--r1:1;--r2:1;", "--r1:3;--r2:2;"]


def test_skips_and_returns_to_an_ipu_are_named():
    def loss(w, x):
        with jipu.stage(0):
            first = x @ w
        with jipu.stage(1):
            second = jnp.tanh(first)
        with jipu.stage(2, ipu=0):
            return jnp.sum(first * second)

    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=4))
    text = Page(step.report(normal(0, 4, 4), normal(1, 8, 4))._repr_html_()).text
    assert "→ 32 B to stage 2" in text


def test_the_planners_choices_are_shown():
    loss, params, batch = chain(4)
    step = jipu.value_and_grad(jipu.remove_stages(loss), micro_batches=4)
    report = jipu.jit(step, jipu.Options(auto_partition=2, schedule="auto")).report(params, *batch)
    assert {*report.chosen.sentences} <= {*Page(report._repr_html_()).texts}
    assert headings(report)[0] == "Chosen by the planner"


@pytest.mark.parametrize("target", [None, MK2, dataclasses.replace(MK2, tiles=1)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: None,
        lambda x: x,
        jipu.stage(2)(jnp.sin),
        jipu.pipeline(lambda x: x, micro_batches=2, in_axes=0),
        lambda x: [jipu.pipeline(jnp.sin, micro_batches=n, in_axes=0)(x) for n in (1, 2)],
    ],
)
def test_odd_steps_have_a_view_too(function, target):
    report = jipu.jit(function, jipu.Options(target=target, auto_round_ipus=True)).report(
        normal(0, 2)
    )
    for html in report._repr_html_(), report.compare(training())._repr_html_():
        assert "not pipelined" in Page(html).text.lower()
        assert not re.search(r'"-?(nan|inf)|(width|height)="-', html)


def test_a_file_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(jipu.Error, match=r"End the name with \.html or \.json"):
        training().save(tmp_path / "report.pdf")
    with pytest.raises(jipu.Error, match="Cannot write"):
        training().save(tmp_path / "missing" / "report.html")
    assert not list(tmp_path.iterdir())


def open_in_chromium(file, profile):
    """The page's DOM, and what it wrote to the console."""
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-logging=stderr",
        f"--user-data-dir={profile}",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = [shutil.which("chromium"), *flags, "--dump-dom", file.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_chromium_opens_a_saved_report_with_no_console_errors(tmp_path):
    report, file = hostile(), tmp_path / "report.html"
    report.save(file)
    saved = file.read_text(encoding="utf-8")
    dom, console = open_in_chromium(file, tmp_path / "profile")
    assert console == []
    assert Page(dom).text.strip() == Page(saved).text

    # The other views; and one bad shape, which shows that errors are seen.
    views = training(64, 256, target=MK2), report.compare(training(target=MK2))
    more = "".join(view._repr_html_() for view in views) + '<svg><rect width="-7"></rect></svg>'
    file.write_text(saved.replace("</body>", more + "</body>"), encoding="utf-8")
    (error,) = open_in_chromium(file, tmp_path / "profile")[1]
    assert "-7" in error
