import graphlib

from tests.test_layers import ROOT, imported

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "jipu/report").rglob("*.py")
}
RECORDS = {
    f"jipu.report.{name}" for name in ("records", "memory", "times", "choices", "programs", "step")
}


def imports_of(module):
    names = set(imported(MODULES[module]))
    return (names | {name.rpartition(".")[0] for name in names}) & MODULES.keys()


def test_imports_form_no_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES})
    assert set(order.static_order()) == set(MODULES)


def test_records_do_not_know_their_views():
    assert set().union(*map(imports_of, RECORDS)) - RECORDS == {"jipu.report.printable"}
