"""XLA's code for GPUs. `make test-gpu-code` runs this folder, with `jipu[cuda]` and no GPU."""

import dataclasses
import functools
import re
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType

import jipu
from benchmarks.gpu_steps import HIDDEN, LAYERS, MICRO_BATCHES, ROWS, STEPS, WIDTH
from jipu.targets import A100, H100, H200

# JAX will drop Pallas's Triton backend, which is the only one that also serves an A100.
pytestmark = pytest.mark.filterwarnings("ignore:.*Triton:DeprecationWarning")
STAGE_WEIGHTS = LAYERS * WIDTH * HIDDEN  # two matrices in each of half the layers


@functools.cache
def reports(name):
    """Returns the modelled report and the compiled one."""
    step = STEPS[name]()
    jitted = step.jit()
    return jitted.report(*step.args), jitted.cross_compile(*step.args)


def collectives(name, in_loop, ipu=0):
    """Returns the bytes of a step by collective, within the passes or outside. Scalars aside."""
    totals = Counter()
    for program in reports(name)[1].programs:
        if ipu in program.ipus and bool(re.search("forward|backward", program.name)) == in_loop:
            sizes = program.collectives.items()
            totals.update({kind: size * program.calls for kind, size in sizes if size > 1024})
    return totals


# For each step, the collectives of its micro-batches, and those that it runs once.
COLLECTIVES = {
    "scanned": ("", ""),
    "unrolled": ("", ""),
    "tensor": ("all-reduce", ""),
    "data": ("", "all-reduce"),
    "FSDP": ("", "all-gather reduce-scatter"),
    "experts": ("all-to-all", ""),
    "replicas": ("", "all-reduce"),
    "sharded state": ("", "all-gather reduce-scatter"),
    "offloading": ("", ""),
    "token loop": ("", ""),
    "Pallas": ("", ""),
    # Between the matmuls, its tokens are split over the tensor axis.
    "Llama, replicas and tensor": ("all-gather collective-permute reduce-scatter", "all-reduce"),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_compiles_without_a_warning_and_has_only_the_collectives_it_needs(name, capfd):
    found = tuple(" ".join(sorted(collectives(name, in_loop))) for in_loop in (True, False))

    assert found == COLLECTIVES[name]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["data", "replicas"])
def test_each_gradient_is_summed_once_a_step(name):
    assert collectives(name, in_loop=False)["all-reduce"] == 4 * STAGE_WEIGHTS


def test_a_tensor_axis_sums_one_activation_for_each_layer_and_pass():
    sent = collectives("tensor", in_loop=True, ipu=1)["all-reduce"]

    assert sent == MICRO_BATCHES * 2 * (LAYERS // 2) * (2 * ROWS * WIDTH)


@pytest.mark.parametrize("name", STEPS)
def test_every_donated_buffer_is_reused(name):
    headers = [program.hlo.split("\n", 1)[0] for program in reports(name)[1].programs]

    # XLA lists a donated buffer as an alias if an output takes it, and otherwise as a donor.
    assert any("input_output_alias=" in header for header in headers)
    assert not any("buffer_donor=" in header for header in headers)


@pytest.mark.parametrize("name", ["scanned", "unrolled", "tensor", "sharded state"])
def test_the_update_holds_no_second_copy_of_the_weights(name):
    for memory in reports(name)[1].memory:
        held = memory.by_category["weights"] + memory.by_category["optimizer_state"]
        assert memory.curve[-1].bytes <= 1.6 * held


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("micro_batches", [4, 6])
def test_xla_splits_a_batch_without_a_warning(kind, micro_batches, capfd):
    mesh = AbstractMesh((1, 2, 4, 2), ("stage", "replica", "data", "model"), (kind,) * 4)
    rows = jipu.pipeline(jnp.sum, micro_batches=micro_batches, in_axes=0, collect="sum")
    options = jipu.Options(target=H100, mesh=mesh)
    # A batch that is also returned is not fed from the host, so the devices have to split it.
    step = jipu.jit(lambda x: (rows(jnp.sin(x)), x), options, in_shardings=(P("data"),))
    report = step.cross_compile(jax.ShapeDtypeStruct((4 * micro_batches, 8), "float32"))

    assert capfd.readouterr().err == ""
    assert any("all-gather" in each.collectives for each in report.programs) == (micro_batches == 6)


@pytest.mark.parametrize("name", STEPS)
def test_the_modelled_peak_is_within_five_percent_of_the_compilers(name):
    modelled, compiled = ([memory.total for memory in each.memory] for each in reports(name))

    assert modelled == pytest.approx(compiled, rel=0.05)


def test_the_pallas_kernel_is_compiled():
    assert any("xla.gpu.triton" in program.hlo for program in reports("Pallas")[1].programs)


def test_the_stand_in_for_cudnn_is_named_and_keeps_no_scores():
    modelled, compiled = reports("Llama, replicas and tensor")
    text = "".join(program.hlo for program in compiled.programs)

    assert "stand-in" in str(compiled) and "stand-in" not in str(modelled)
    assert "cudnn_stand_in" in text and not re.search(r"\[[\d,]*\b8,2048,2048\]", text)


def test_the_views_say_what_comes_from_the_compiler():
    modelled, compiled = reports("tensor")

    assert modelled.programs is None and "Modelled memory on H100: fits" in str(modelled)
    assert "Compiled memory on H100: fits" in str(compiled) and "all-reduce" in str(compiled)
    assert "jipu-compiled" in compiled._repr_html_() and "stage0_forward" in compiled._repr_html_()
    assert all(sum(b.bytes for b in memory.buffers) == memory.total for memory in compiled.memory)


@pytest.mark.parametrize("chip", [A100, H100, H200], ids=lambda chip: chip.name)
def test_a_step_that_does_not_fit_returns_its_report(chip):
    x = jax.ShapeDtypeStruct((1 << 14, 1 << 14), "bfloat16")
    small = dataclasses.replace(chip, name=f"small {chip.name}", bytes_per_tile=1 << 30)

    def on(target):
        return jipu.jit(lambda x: x @ x @ x, jipu.Options(target=target)).cross_compile(x)

    assert on(chip).fits and not on(small).fits
    assert on(small).memory[0].total == 2 * 2 * x.size + on(small).programs[0].temp_bytes


def test_a_step_on_one_gpu_is_one_program():
    def loss(w, x):
        return jnp.mean(jnp.tanh(x @ w) ** 2)

    gradient = jipu.grad(loss, micro_batches=4)
    step = jipu.jit(lambda w: gradient(w, jnp.sin(w)), jipu.Options(target=H100))
    report = step.cross_compile(jax.ShapeDtypeStruct((256, 256), "float32"))

    assert [program.calls for program in report.programs] == [1]
    assert report.memory[0].total == 2 * 4 * 256**2 + report.programs[0].temp_bytes


def test_compiler_options_reach_the_gpu_compiler():
    def matmul(**options):
        step = jipu.jit(lambda x: x @ x, jipu.Options(target=H100), compiler_options=options)
        return step.cross_compile(jax.ShapeDtypeStruct((512, 512), "bfloat16")).programs[0].hlo

    assert "__cublas" not in matmul() and "__cublas" in matmul(xla_gpu_enable_triton_gemm=False)
