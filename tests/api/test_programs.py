"""What an `Executable` says of its XLA programs. `tests/gpu_code` checks the same for GPUs."""

import dataclasses
import json
import pickle
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import jipu
from jipu.run import hlo
from tests.oracle import chain, training_step


def training(**options):
    loss, params, batch = chain(2, width=256)
    optimizer = optax.sgd(0.1, momentum=0.9)
    step = training_step(loss, optimizer, 4)
    args = params, optimizer.init(params), *batch
    return jipu.jit(step, jipu.Options(**options), donate_argnums=(0, 1)), args


def test_programs_are_named_after_their_stage_and_pass():
    step, args = training()
    compiled = step.compile(*args)
    programs = {program.name: program for program in compiled.programs}

    assert len(programs) == len(compiled.programs)
    assert {"stage0_forward", "stage0_backward", "stage1_forward_backward"} <= set(programs)
    for name, program in programs.items():
        assert program.hlo.startswith(f"HloModule jit_jipu_{name},")
        assert program.hlo in compiled.as_text() and program.collectives == {}
        assert program.ipus == (int(name[5]),)
    assert sum(p.calls for p in programs.values()) == compiled._executor.lowered.count_programs()


def test_collectives_count_the_bytes_of_one_call():
    mesh = jax.make_mesh((2, 2), ("stage", "model"), (jax.sharding.AxisType.Auto,) * 2)

    def f(w, x):
        with jipu.stage(1):
            return jax.lax.scan(lambda h, _: (jnp.tanh((h @ w) @ w.T), None), x, length=3)[0]

    step = jipu.jit(f, jipu.Options(mesh=mesh), in_shardings=(P(None, "model"), P()))
    (program,) = step.compile(jnp.ones((8, 64)), jnp.ones((4, 8))).programs

    assert (program.ipus, program.calls) == ((1,), 1)
    assert program.collectives == {"all-reduce": 3 * 4 * 8 * 4}


def test_asynchronous_collectives_count_once():
    text = """
%wrapped (p: f32[8]) -> f32[4] {
  %p = f32[8]{0} parameter(0)
  ROOT %r = f32[4]{0} reduce-scatter(%p), dimensions={0}, to_apply=%add
}
ENTRY %main (x: bf16[4], y: f32[8]) -> f32[4] {
  %x = bf16[4]{0} parameter(0)
  %y = f32[8]{0} parameter(1)
  %a = (bf16[4]{0}, bf16[8]{0}) all-gather-start(%x), dimensions={0}
  %b = bf16[8]{0} all-gather-done(%a)
  %c = ((f32[8]{0}), f32[4]{0}) async-start(%y), calls=%wrapped
  ROOT %d = f32[4]{0} async-done(%c)
}"""

    assert hlo.collective_bytes(text) == {"all-gather": 16, "reduce-scatter": 32}


@pytest.mark.parametrize("donated", [(), (0,)])
def test_the_memory_of_a_single_program_is_what_jax_says(donated):
    def f(x, y):
        return x + jnp.sort(jnp.outer(y, y))[0]

    args = jnp.ones(256), jnp.ones(256)
    ours, theirs = (
        jit(f, donate_argnums=donated).lower(*args).compile().memory_analysis()
        for jit in (jipu.jit, jax.jit)
    )

    for kind in "argument", "output", "alias", "temp":
        assert getattr(ours, f"{kind}_size_in_bytes") == getattr(theirs, f"{kind}_size_in_bytes")


def test_memory_analysis_describes_the_fullest_device():
    step, args = training()
    compiled = step.compile(*args)
    analysis, weights = compiled.memory_analysis(), 2 * 4 * 257 * 256

    assert analysis.alias_size_in_bytes == weights < analysis.argument_size_in_bytes < 1.1 * weights
    modelled = max(memory.total for memory in compiled.report.memory)
    assert analysis.peak_memory_in_bytes == pytest.approx(modelled, rel=0.1)


def test_only_the_report_of_a_compiled_step_has_programs(tmp_path):
    step, args = training()
    compiled = step.compile(*args)
    compiled.report.save(tmp_path / "report.json")

    assert step.report(*args).programs is None and "Programs" not in str(step.report(*args))
    assert compiled.report.programs == compiled.programs
    for view in str(compiled.report), compiled.report._repr_html_():
        assert "stage0_backward" in view and "XLA" in view and "Modelled" in view
    assert len(json.loads((tmp_path / "report.json").read_text())["programs"]) > 3
    assert compiled._as_saved()[0].report.programs is None  # HLO holds paths, and is large


def two_stages(x):
    h = jipu.stage(0)(lambda: jnp.cos(x) + 1)()
    return jipu.stage(1)(lambda: jnp.sin(h) + 1)()


def test_compiler_options_reach_every_program():
    def fused(compiled):
        return ["_add_fusion" in program.hlo for program in compiled.programs]

    options, x = {"xla_disable_hlo_passes": "fusion"}, jnp.ones(4)
    step = pickle.loads(pickle.dumps(jipu.jit(two_stages, compiler_options=options)))
    lowered = jipu.jit(two_stages).lower(x)

    assert fused(step.compile(x)) == fused(lowered.compile(options)) == [False, False]
    assert fused(lowered.compile()) == [True, True]
    with pytest.raises(jipu.Error, match="to the outer one"):
        jipu.jit(lambda x: step(x))(x)


@pytest.mark.parametrize(
    "target",
    [None, jipu.targets.MK2, jipu.targets.TPU_V5P, dataclasses.replace(jipu.targets.H100, name="")],
)
def test_cross_compile_says_which_targets_it_takes(target):
    with pytest.raises(jipu.Error, match=r"target=jipu\.targets\.H100"):
        jipu.jit(jnp.sin, jipu.Options(target=target)).cross_compile(1.0)


@pytest.mark.skipif(bool(find_spec("jax_plugins")), reason="the extra is installed")
def test_cross_compile_says_what_to_install():
    with pytest.raises(jipu.Error, match=r"pip install \"jipu\[cuda\]\""):
        jipu.jit(jnp.sin, jipu.Options(target=jipu.targets.H100)).cross_compile(1.0)


def test_a_loaded_step_has_its_programs_too(tmp_path):
    loss, params, batch = chain(2)
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=2)).compile(params, *batch)
    step.save(tmp_path / "step.jipu")

    loaded = jipu.load(tmp_path / "step.jipu")

    assert [each.ipus for each in loaded.programs] == [each.ipus for each in step.programs]
    assert "HloModule" in loaded.as_text() and loaded.memory_analysis().peak_memory_in_bytes > 0
