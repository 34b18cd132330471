"""One of the processes that test_processes.py starts. It writes what it saw to a pickle.

Usage: process_worker.py FOLDER PORT INDEX PROCESSES DEVICES_EACH CASE...
"""

import operator
import os
import pickle
import signal
import socket
import sys
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jipu
from jipu.run import cluster, collectives, transfers
from tests.frameworks.available import nnx
from tests.generate import decoder
from tests.mesh import models as on_mesh
from tests.oracle import compilations, normal, training_step
from tests.passes.stacks import models

OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.01))
# The IPU of each stage, and the options. The suite runs the first two; "both" wants 2 devices each.
LAYOUTS = {
    "stages": ((0, 1), {}),
    "replicas": ((0, 0), {"replicas": 2, "shard_optimizer_state": True}),
    "both": ((0, 1), {"replicas": 2}),
    "three_stages": ((0, 1, 2), {"schedule": "sequential"}),
}


def model(ipus):
    """The first stage's matrix is also the last one's, and each stage draws a dropout mask."""

    def loss(params, x, y, key):
        for number, ipu in enumerate(ipus):
            with jipu.stage(number, ipu=ipu):
                key, own = jax.random.split(key)
                x = jnp.tanh(x @ params["w"][number]) * jax.random.bernoulli(own, 0.9, x.shape)
                if number == len(ipus) - 1:
                    return jnp.mean((x @ params["w"][0].T - y) ** 2)

    def step(params, state, key, x, y):
        key, own = jax.random.split(key)
        value, gradients = jipu.value_and_grad(loss, micro_batches=4)(params, x, y, own)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, key, value

    return step


def start(ipus):
    params = {"w": [normal(number, 4, 4) for number in range(len(ipus))]}
    return params, OPTIMIZER.init(params), jax.random.key(0)


def batch(number):
    return np.asarray(normal(10 + number, 8, 4)), np.asarray(normal(20 + number, 8, 4))


def train(layout, jit=None):
    ipus, options = LAYOUTS[layout]
    step = model(ipus)
    step = jit(step) if jit else jipu.jit(step, jipu.Options(**options), donate_argnums=(0, 1, 2))
    carry, losses = start(ipus), []
    for number in range(3):
        before = carry[0]["w"]
        *carry, loss = step(*carry, *batch(number))
        losses.append(float(loss))
    params, state, key = carry
    return {
        "values": jipu.device_get((params, state, jax.random.key_data(key), np.array(losses))),
        "holders": [sorted({d.process_index for d in w.sharding.device_set}) for w in params["w"]],
        "donated": [w.is_deleted() for w in before if w.sharding.addressable_devices],
    }


def iterated(x, keys):
    """A loop whose state crosses between the stages on every turn."""

    def turn(carry, _):
        with jipu.stage(0):
            h = jnp.sin(carry) + np.arange(4.0)
        with jipu.stage(1):
            return 2 * jnp.cos(h), None

    x = jax.lax.scan(turn, x, length=3)[0]
    with jipu.stage(1):
        return x, jax.vmap(jax.random.fold_in, (0, None))(keys, 1), jnp.full(2, 1.5), x.sum() > 0


def swapped(x, keys, weak, flag):
    """Wants on the first IPU what `iterated` left on the second."""
    with jipu.stage(0):
        return x * flag + weak.sum(), jax.vmap(jax.random.uniform)(keys), keys


def odds_and_ends(jit=jipu.jit):
    results = jit(iterated)(np.ones(4, np.float32), jax.random.split(jax.random.key(1)))
    return jipu.device_get((results, jit(swapped)(*results)))


def offloaded_scan(jit=None):
    ipus, data = LAYOUTS["stages"][0], batch(0)

    def steps(*carry):
        return jax.lax.scan(lambda c, _: (model(ipus)(*c, *data)[:3], None), carry, length=2)[0]

    step = jit(steps) if jit else jipu.jit(steps, jipu.Options(offload_optimizer_state=True))
    return jipu.device_get(step(*start(ipus))[:2])


def stacked(jit=jipu.jit):
    """An even and an uneven cut of a stack that lies on both processes."""
    results = []
    for ids in ([0, 1], [0, 0, 0, 1]):
        loss, params, x = models.model(models.scanned(ids), layers=4)
        step, state = jit(training_step(loss, OPTIMIZER, 2)), (params, OPTIMIZER.init(params))
        for _ in range(2):
            *state, _ = step(*state, x)
        results.append(jipu.device_get(state[0]))
    return results


def tokens(jit=jipu.jit):
    """Each process must learn when a micro-batch has stopped."""
    generate = jipu.pipeline(decoder.until_end(decoder.stacked()), micro_batches=4)
    return jipu.device_get(jit(generate)(decoder.parameters(), decoder.PROMPTS, jax.random.key(0)))


def initialise_in_place(ipus=(0, 1), **options):
    """The state, whether it is in place, and how many arrays were gathered on the hosts."""
    step = jipu.jit(model(ipus), jipu.Options(**options))
    wanted = step.compile(*start(ipus), *batch(0)).input_shardings[:2]
    with mock.patch.object(collectives, "share", wraps=collectives.share) as spy:
        carry = jipu.jit(lambda: start(ipus)[:2], out_shardings=wanted)()
    in_place = jax.tree.map(lambda x, sharding: x.sharding == sharding, carry, wanted)
    return jipu.device_get(carry), all(jax.tree.leaves(in_place)), spy.call_count


def initialise_replicas():
    """With a device in each process the replicas span them; with four, a stage's lie in one."""
    ipus, replicas = ((0, 0), 2) if jax.device_count() == 2 else ((0, 1), 4)
    options = {"shard_optimizer_state": True, "offload_optimizer_state": True}
    return initialise_in_place(ipus, replicas=replicas, **options)


def mesh_of(layout):
    """Each process holds one stage, or else one half of the "data" axis of both."""
    devices = np.reshape(jax.devices(), (2, 2, 2))
    devices = devices if layout == "stage_in_each" else devices.swapaxes(0, 1)
    return jax.sharding.Mesh(devices, ("stage", "data", "model"))


def own_rows(rows):
    """A global array, of which each process is given only its half."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows"))
    own = np.split(rows, jax.process_count())[jax.process_index()]
    return jax.make_array_from_process_local_data(sharding, own) if jax.process_count() > 1 else own


def sharded(layout, jit=jipu.jit):
    """The weights are made in place, and no array is gathered on a host."""

    def initialise():
        params = {name: 1 * jnp.asarray(w) for name, w in on_mesh.parameters().items()}
        return params, on_mesh.OPTIMIZER.init(params)

    function = on_mesh.step_with(on_mesh.loss_with(on_mesh.constrained("data")))
    specs, losses = (on_mesh.TENSOR, None, jax.P("data")), []
    x = own_rows(on_mesh.tokens())
    with (
        jax.set_mesh(mesh_of(layout)),
        mock.patch.object(collectives, "share", wraps=collectives.share) as spy,
    ):
        step = jit(function, in_shardings=specs, donate_argnums=(0, 1))
        wanted = step.lower(*jax.eval_shape(initialise), x).compile().input_shardings
        state = jit(initialise, out_shardings=(wanted if jit is jipu.jit else wanted[0])[:2])()
        for _ in range(3):
            *state, value = step(*state, x)
            losses.append(float(value))
    return {
        "values": jipu.device_get((state[0], np.array(losses))),
        "holders": sorted({d.process_index for d in state[0]["table"].sharding.device_set}),
        "gathered": spy.call_count,
    }


def stage_in_each():
    return sharded("stage_in_each")


def stages_across():
    return sharded("stages_across")


def experts(jit=jipu.jit):
    """A mixture of experts with a stage in each process, and with its tokens sent between them."""
    results = []
    for order in ("stage", "data", "model"), ("model", "stage", "data"):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2, 2)), order)
        function = on_mesh.step_with(on_mesh.loss_with(on_mesh.spread_experts(mesh)))
        with jax.set_mesh(mesh):
            step = jit(function, in_shardings=(on_mesh.BY_EXPERT, None, jax.P("data")))
            params, _, losses = on_mesh.training(
                step, on_mesh.expert_parameters(), on_mesh.tokens()
            )
        results.append(jipu.device_get((params, losses)))
    return results


def llama_across(plain=False):
    """The example's losses; none where NNX cannot be imported."""
    if nnx is None:
        return []
    from examples import finetune_llama, llama

    config = llama.Config(16, 8, 2, 16, 32, 4, 2, 4, stages=2)
    model = jax.device_get(jax.jit(lambda: llama.Llama(config, nnx.Rngs(0)))())
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    windows = own_rows(on_mesh.tokens(8, 9) % 16)
    mesh = mesh_of("stages_across")
    step = nnx.jit(partial(llama.train_step, rows=2)) if plain else finetune_llama.make_step(mesh)
    return [float(step(model, optimizer, windows)) for _ in range(2)]


def compiled_programs():
    with compilations() as names:
        jipu.jit(jipu.stage(1)(jnp.tan)).compile(np.ones(3, np.float32))
    return sum("jipu_" in name for name in names)


def differ():
    """The errors when the processes disagree, and whether the argument outlived them."""
    index, x = jax.process_index(), jnp.ones(4)
    table = np.arange(4.0) + index
    sine, cosine = (jipu.jit(f, donate_argnums=0).compile(x) for f in (jnp.sin, jnp.cos))
    mistakes = {
        "shape": lambda: jipu.jit(jnp.sin)(np.ones(4 + index)),
        "ipus": lambda: jipu.jit(jipu.stage(index)(jnp.sin))(x),
        "literal": lambda: jipu.jit(lambda x: x * (2.0 + index), donate_argnums=0)(x),
        "constant": lambda: jipu.jit(lambda x: x * table, donate_argnums=0)(x),
        "compiled": lambda: (sine, cosine)[index](x),
        "call": lambda: (sine, jipu.device_get)[index](x),
    }
    messages = {}
    for name, mistake in mistakes.items():
        try:
            mistake()
        except jipu.Error as error:
            messages[name] = str(error)
    return messages, x.is_deleted()


def dispatch_ahead():
    """Process 1 makes its call only once process 0's has returned, as it can if none waits."""
    step = jipu.jit(jnp.sin)
    x = step(step(np.ones(4, np.float32)))
    returned = Path(sys.argv[1], "returned")
    deadline = time.monotonic() + 20
    while jax.process_index() and not returned.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    was_first = returned.exists()
    x = step(x)
    returned.touch()
    return was_first, jipu.device_get(x).tolist()


def part_ways():
    """The error when the processes make different calls, both of which they have made before."""
    x = np.ones(4, np.float32)
    steps = [jipu.jit(f) for f in (jnp.sin, jnp.cos)]
    for step in steps:
        step(x)
    steps[jax.process_index()](x)
    try:
        jipu.device_get(())
    except jipu.Error as error:
        return str(error)


def two_stage_loss(w, x, y):
    h = jipu.stage(0)(jnp.multiply)(x, w[0])
    return jipu.stage(1)(lambda: jnp.log(h * w[1] - y).mean())()


def errors_of(*calls, kind=jipu.Error):
    messages = []
    for call in calls:
        try:
            messages.append(f"no error, but {call()}")
        except kind as error:
            messages.append(str(error))
    return messages


def everywhere():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P())


def small_results():
    """A vector that goes from one stage to all devices, and the collectives that this took."""
    step = jipu.jit(jipu.stage(1)(jnp.negative), out_shardings=everywhere())
    with mock.patch.object(collectives, "_add_up") as spy:
        return [np.asarray(step(np.arange(3) + n)).tolist() for n in range(2)], spy.call_count


def own_values():
    """The errors when each process brings other values, at a first call and at later ones."""
    index, step = (
        jax.process_index(),
        jipu.jit(jipu.value_and_grad(two_stage_loss, micro_batches=2)),
    )
    w, x, y = [np.float32(1)] * 2, np.full(4, 2, np.float32), np.ones(4, np.float32)
    return errors_of(
        lambda: step(w, x + index, y + index),
        lambda: float(step(w, x, y)[0]),
        lambda: step(w, x, y - index),
        lambda: step(w, jax.device_put(x + index, jax.local_devices()[0]), y),
        lambda: step([w[0], jnp.float32(1 + index)], x, y),
        lambda: step(w, jax.make_array_from_process_local_data(everywhere(), x + index), y),
        lambda: float(step(w, jnp.asarray(x), own_rows(y))[0]),
    )


def nan_search():
    gradient = jipu.value_and_grad(two_stage_loss, micro_batches=4)
    args = [np.float32(1)] * 2, np.full(4, 2, np.float32), np.float32([1, 1, 3, 1])
    with jax.debug_nans(True):
        steps = jipu.jit(gradient), jipu.jit(gradient, jipu.Options(replicas=2))
        return errors_of(*(partial(step, *args) for step in steps), kind=FloatingPointError)


def measured():
    ipus = LAYOUTS["stages"][0]
    return jipu.jit(model(ipus)).measure(*start(ipus), *batch(0)).measured


def in_pieces():
    """The array, and the most bytes of it that passed through a device at once."""
    x = jipu.jit(jipu.stage(1)(jnp.negative))(np.arange(1000, dtype=np.float32))
    with (
        mock.patch.object(collectives, "_PIECE_BYTES", 512),
        mock.patch.object(collectives, "_add_up", wraps=collectives._add_up) as spy,
    ):
        return jipu.device_get(x), max(call.args[0].nbytes for call in spy.call_args_list)


def checked(x):
    def check(x):
        if np.isnan(x).any():
            raise RuntimeError("out of luck")
        return x

    return jax.pure_callback(check, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def with_callbacks(jit=jipu.jit):
    """Programs that block, so that each process dispatches from several threads."""

    def loss(w, x):
        for number in range(4):
            with jipu.stage(number, ipu=number % 3):
                x = jnp.tanh(x @ w[number % 3]) + checked(jax.lax.stop_gradient(x))
        return jipu.stage(3, ipu=0)(jnp.mean)(x)

    step = jit(training_step(loss, OPTIMIZER), donate_argnums=(0, 1))
    params = [normal(number, 4, 4) for number in range(3)]
    state = params, OPTIMIZER.init(params)
    for number in range(3):
        *state, value = step(*state, batch(number)[0])
    return jipu.device_get((state, value))


def caught_failure():
    """A stage in the middle raises. Every process catches its error, and tries to go on."""

    def function(x):
        h = jipu.stage(1, name="fragile")(checked)(jipu.stage(0)(jnp.sqrt)(x))
        return jipu.stage(2)(jnp.sum)(h)

    step = jipu.jit(jipu.pipeline(function, micro_batches=4, in_axes=0, collect="sum"))
    x = np.ones(4, np.float32)
    float(step(x))
    left_behind = [t.name for t in threading.enumerate() if t.name == "jipu-launch"]
    # It is slow to say so, and a direct transfer tells the next process first.
    describe, delay = cluster._describe, float(jax.process_index() == 1)
    with mock.patch.object(cluster, "_describe", lambda *a: time.sleep(delay) or describe(*a)):
        calls = lambda: step(-x), lambda: step(x), lambda: jipu.device_get(x)
        return left_behind, errors_of(*calls)


def unbroken_run(steps):
    step, carry = jax.jit(model((0, 1))), start((0, 1))
    for number in range(steps):
        carry = step(*carry, *batch(number))[:3]
    return carry


def save_and_restore():
    step = jipu.jit(model((0, 1)), jipu.Options(offload_optimizer_state=True))
    state, folder = step(*start((0, 1)), *batch(0))[:2], Path(sys.argv[1], "plain")
    with mock.patch.object(collectives, "share", wraps=collectives.share) as spy:
        jipu.orbax.save(folder, state)
        restored = jipu.orbax.restore(folder, state)
    places = ([leaf.sharding for leaf in jax.tree.leaves(tree)] for tree in (state, restored))
    return operator.eq(*places), spy.call_count, jipu.device_get(restored)


def train_until_killed():
    """Process 1 is killed in the third save, once it has written its arrays."""
    import orbax.checkpoint as ocp

    save = ocp.StandardCheckpointHandler.async_save

    async def fatal_save(*args, **kwargs):
        writes = await save(*args, **kwargs)
        return [*writes, mock.Mock(result=lambda *_, **__: die_after(writes))]

    def die_after(writes):
        for write in writes:
            write.result()
        if number == 3:  # the launcher of a real job would then end the other
            dying = Path(sys.argv[1], "dying")
            if jax.process_index() == 0:
                while not dying.exists():  # if it left first, JAX would abort the other
                    time.sleep(0.1)
                time.sleep(0.5)
                os._exit(1)
            dying.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    step, carry = jipu.jit(model((0, 1)), donate_argnums=(0, 1, 2)), start((0, 1))
    ocp.StandardCheckpointHandler.async_save = fatal_save
    with ocp.CheckpointManager(Path(sys.argv[1], "run")) as manager:
        for done in range(1, 5):
            carry = step(*carry, *batch(done - 1))[:3]
            manager.wait_until_finished()
            manager.save(number := done, args=ocp.args.StandardSave(jipu.orbax.saveable(carry)))


def resume():
    import orbax.checkpoint as ocp

    shapes = jax.eval_shape(lambda: start((0, 1)))
    step = jipu.jit(model((2, 1)), donate_argnums=(0, 1, 2)).compile(*shapes, *batch(0))
    like = jax.tree.map(lambda x, at: x.update(sharding=at), shapes, step.input_shardings[:3])
    with ocp.CheckpointManager(Path(sys.argv[1], "run")) as manager:
        carry = manager.restore(first := manager.latest_step(), args=ocp.args.StandardRestore(like))
    for number in range(first, 4):
        carry = step(*carry, *batch(number))[:3]
    return first, jipu.device_get(carry)


def die():
    step = jipu.jit(lambda x: jipu.stage(1)(jnp.sum)(jipu.stage(0)(jnp.sin)(x)))
    for number in range(1000):
        if number == 2 and jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        step(np.ones(4))


def main(folder, port, index, processes, devices, *cases):
    jipu.configure(devices=int(devices))
    if os.environ.get("DIRECT_TRANSFERS"):  # JAX's own server stands in for NCCL
        transfers._by_permutation = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            own = f"127.0.0.1:{probe.getsockname()[1]}"
        jax.config.update("jax_cross_host_transfer_socket_address", own)
        jax.config.update("jax_cross_host_transport_addresses", "127.0.0.1:0")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        int(processes),
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=10,
        shutdown_timeout_seconds=2 if "die" in cases else 30,
    )
    for case in cases:
        seen = train(case) if case in LAYOUTS else globals()[case]()
        Path(folder, f"{case}.{index}").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
