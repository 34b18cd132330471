"""Flattens a step's jaxpr into a region, in which each marked op has its stage.

An op runs on one stage, so nested code that spans stages has to be opened. Calls and checkpoints
are inlined. A scan over layers is split into a scan for each stage. Any other loop across stages is
unrolled or becomes a `Loop`, as a micro-batch loop does.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from jipu import compat
from jipu.errors import refusal, running_line
from jipu.frontend import scans, whiles
from jipu.frontend.calls import restart_calls
from jipu.frontend.constants import Embedder, snapshot, snapshot_literals
from jipu.frontend.effects import all_effects, with_effects
from jipu.frontend.layers import StagesBlock, cut_blocks, scans_operands
from jipu.frontend.leafwise import split_by_leaf
from jipu.frontend.loop_primitive import loop_p, one_micro_batch
from jipu.frontend.loop_record import loop_record
from jipu.frontend.marks import mark_p, read_scopes
from jipu.frontend.nested import established_form, hidden_code
from jipu.frontend.numbering import Numbering, check_marked
from jipu.frontend.rules import is_custom_rule, rule_traces
from jipu.frontend.unsupported import cannot_split, check_supported, check_unrollable
from jipu.ir.convert import called_jaxpr, is_library_call, traced
from jipu.ir.ops import (
    FIRST_STAGE,
    Atom,
    Checkpoint,
    Node,
    Op,
    Operation,
    Order,
    Origin,
    Region,
    Stage,
    carrying_loop,
    free_variables,
    inner_code,
    is_outer_loop,
    is_pipeline,
    substitute,
    walk,
)
from jipu.options import Options


def flatten_jaxpr(jaxpr: Jaxpr, options: Options) -> tuple[Region, dict[Var, Any]]:
    """Returns `jaxpr` as a region, and the values of the constants that are its last inputs."""
    walker = _Walker(options)
    region = walker.region(jaxpr, _Context())
    walker.numbering.check_all_used()
    read = set(free_variables(region.ops, region.outputs))
    constants = {var: snapshot(value) for var, value in walker.constants.values() if var in read}
    return replace(region, inputs=(*region.inputs, *constants)), constants


@dataclass(frozen=True)
class _Context:
    """Holds what an equation inherits from the equations that enclose it."""

    scopes: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()
    traceback: Any = None  # inside a library's jit, the caller's: the cached ones are stale
    in_loop: bool = False
    differentiating: bool = False
    rules_have_effects: bool = False
    checkpoint: Checkpoint | None = None
    in_layer: bool = False  # of a scan that is cut
    # Whether a scan across stages is unrolled, if a schedule can then take it in one pass.
    prefers_schedule: bool = False


class _Walker:
    def __init__(self, options: Options) -> None:
        self.numbering = Numbering(options.place, options.auto_stage)
        self._is_strict = options.strict_stages
        self.constants: dict[int, tuple[Var, Any]] = {}
        self._caller = running_line()
        self._embedder = Embedder()
        self._blocks: dict[Op, StagesBlock] = {}  # of the scans in the current region
        self._batch: set[Var] = set()  # the loops' inputs that are split into micro-batches
        # Keyed by the equation's id. The entry keeps the equation alive, so its id is not reused.
        self._operations: dict[tuple[int, bool], tuple[JaxprEqn, Operation]] = {}

    def region(self, jaxpr: Jaxpr, context: _Context, sliced: Sequence[bool] = ()) -> Region:
        inputs = _fresh(jaxpr.jaxpr.invars)
        self._batch.update(itertools.compress(inputs, sliced))
        nodes: list[Node] = []
        outer, self._blocks = self._blocks, {}
        outputs = self._inline(jaxpr, inputs, context, nodes)
        nodes, self._blocks = cut_blocks(nodes, self._blocks, self._is_strict), outer
        places = self.numbering.place
        return Region(inputs, restart_calls(nodes, places) if places else tuple(nodes), outputs)

    def _inline(
        self, jaxpr: Jaxpr, args: Sequence[Atom], context: _Context, nodes: list[Node]
    ) -> tuple[Atom, ...]:
        names = dict(zip(jaxpr.jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True):
            names[var], _ = self.constants.setdefault(id(value), (Var(var.aval), value))
        stacks = scans.name_stacks(jaxpr.jaxpr.eqns, "jvp" in context.transforms)
        for eqn, (scopes, transforms) in zip(jaxpr.jaxpr.eqns, stacks, strict=True):
            inner = context
            if scopes or transforms:
                inner = replace(
                    context,
                    scopes=context.scopes + scopes,
                    transforms=context.transforms + transforms,
                )
            operands = substitute(snapshot_literals(eqn.invars), names)
            results = self._equation(established_form(eqn), operands, inner, nodes)
            names.update(zip(eqn.outvars, results, strict=True))
        return substitute(snapshot_literals(jaxpr.jaxpr.outvars), names)

    def _equation(
        self, eqn: JaxprEqn, args: tuple[Atom, ...], context: _Context, nodes: list[Node]
    ) -> Sequence[Atom]:
        scopes = read_scopes(context.scopes)
        traceback = context.traceback or eqn.source_info.traceback
        origin = Origin("/".join(scopes.path), traceback, self._caller)
        transposed = "transpose" in context.transforms
        if eqn.primitive is mark_p:
            if scopes.allows(eqn.params["mark"]) and not transposed:
                # A place around this mark begins first, so that the mark overrides it.
                self.numbering.enter_places(scopes.path, origin)
                self.numbering.begin(eqn.params["mark"], origin, "jvp" in context.transforms)
            return ()
        if (called := called_jaxpr(eqn)) is not None:
            if is_library_call(eqn):
                context = replace(context, traceback=origin.traceback)
            return self._inline(called, args, context, nodes)
        if eqn.primitive is loop_p:
            nodes.append(self._loop(eqn, args, context, origin))
            return nodes[-1].outputs
        if eqn.primitive is primitives.remat_p and not eqn.params["differentiated"]:
            if context.differentiating and context.checkpoint is None:
                context = replace(context, checkpoint=Checkpoint(eqn.params["policy"]))
                return self._inline(inner_code(eqn)[0], args, context, nodes)
            if not context.differentiating:
                return self._inline(inner_code(eqn)[0], args, context, nodes)
        return self._staged(eqn, args, context, origin, nodes)

    def _staged(
        self,
        eqn: JaxprEqn,
        args: tuple[Atom, ...],
        context: _Context,
        origin: Origin,
        nodes: list[Node],
    ) -> Sequence[Atom]:
        """Adds an equation that does work as one op, or as several if it spans stages."""
        scopes, transposed = read_scopes(context.scopes), "transpose" in context.transforms
        check_supported(eqn, origin)
        stage = self.numbering.stage_of(scopes, origin, transposed)
        if leaves := split_by_leaf(eqn, is_marked=stage is not None):
            pairs = zip(leaves, args, strict=True)
            return [self._equation(leaf, (arg,), context, nodes)[0] for leaf, arg in pairs]
        if not context.in_layer and (block := self.numbering.block_of(scopes)):
            own = stage
            if self._is_strict:
                stage = stage or (block.following if block.scans else block.stages[0])
            if scans_operands(eqn):
                self._check_layer(eqn, block, own, context)
                scan = self._op(eqn, args, context, origin, stage)
                if not transposed:
                    block.add(scan, nodes, self._batch)
                    self.numbering.leave_scan(block, scopes)
                nodes.append(scan)
                self._blocks[scan] = block
                return scan.outputs
            if block.is_in(nodes) and inner_code(eqn):
                if eqn.primitive is primitives.remat_p:  # it may hold more layers
                    return self._inline(inner_code(eqn)[0], args, context, nodes)
                context = replace(context, in_layer=True)
        if bodies := inner_code(eqn) or hidden_code(eqn):
            before = self.numbering.position
            regions = [self.region(body, context) for body in bodies]
            inside = [node for region in regions for node in walk(region.ops)]
            stages = _stages(inside)
            has_loop = any(map(is_pipeline, inside))
            if eqn.params.get("length") != 0 and (len(stages) > 1 or has_loop):
                self.numbering.position = before
                if (results := self._open(eqn, args, context, origin, nodes, inside)) is not None:
                    return results
                if len(stages) > 1:
                    raise cannot_split(eqn, stages, origin)
            if self._is_strict and stage is None and not has_loop:
                for region in regions:
                    check_marked(region.ops)
            stage = min(stages, default=stage)
            # Outer code is never differentiated again, so a custom derivative over a pytree is
            # inlined.
            if is_custom_rule(eqn) and len(eqn.outvars) > 1 and not (stage or context.in_loop):
                return self._inline(bodies[0], args, context, nodes)
        nodes.append(self._op(eqn, args, context, origin, stage))
        return nodes[-1].outputs

    def _op(
        self,
        eqn: JaxprEqn,
        args: tuple[Atom, ...],
        context: _Context,
        origin: Origin,
        stage: Stage | None,
    ) -> Op:
        phase = "forward" if context.in_loop else "outer"
        operation, outputs = self._operation(eqn, context), _fresh(eqn.outvars)
        transposed = "transpose" in context.transforms
        return Op(operation, args, outputs, origin, stage, phase, transposed, context.checkpoint)

    def _check_layer(
        self, scan: JaxprEqn, block: StagesBlock, own: Stage | None, context: _Context
    ) -> None:
        """Refuses the body of a scan that is to be cut if it has stages of its own."""
        before = self.numbering.position
        body = self.region(inner_code(scan)[0], replace(context, in_layer=True))
        self.numbering.position = before
        for node in body.ops:
            if not isinstance(node, Op) or node.stage not in (own, None):
                thing = f"is marked for {node.stage}" if isinstance(node, Op) else "holds a loop"
                raise refusal(
                    f"{block.label} cuts a scan whose body {thing}.",
                    "Put it around the scan over layers, with no other mark inside that scan.",
                    node.origin.source,
                )

    def _operation(self, eqn: JaxprEqn, context: _Context) -> Operation:
        if (key := (id(eqn), context.rules_have_effects)) not in self._operations:
            effects = all_effects(rule_traces(eqn) if context.rules_have_effects else ())
            operation = Operation(with_effects(self._embedder.equation(eqn), effects))
            self._operations[key] = eqn, operation
        return self._operations[key][1]

    def _open(
        self,
        eqn: JaxprEqn,
        args: tuple[Atom, ...],
        context: _Context,
        origin: Origin,
        nodes: list[Node],
        inside: Sequence[Node],
    ) -> Sequence[Atom] | None:
        """Replaces a checkpoint or a loop by its contents. Returns None for anything else."""
        if eqn.primitive is primitives.remat_p:
            return self._inline(inner_code(eqn)[0], args, context, nodes)
        stages, size = _stages(inside), len(inside)
        is_while = eqn.primitive is primitives.while_p and len(stages) > 1
        if not is_while and eqn.primitive is not primitives.scan_p:
            return None
        if not is_while and context.in_loop and self._unrolls(eqn, context, origin):
            why = "it spans stages inside a micro-batch"
            fix = "Keep it inside one stage, or for stacked layers put jipu.stages around it."
            check_unrollable(eqn.params["length"], size, why, fix, origin)
            return self._inline(traced(scans.unrolled, eqn, args), args, context, nodes)
        form = whiles if is_while else scans
        before = self.numbering.position
        state = self._inline(traced(form.initial_state, eqn, args), args, context, nodes)
        body = self.region(traced(form.one_iteration, eqn, (*args, *state)), context)
        if not context.in_loop:
            self.numbering.position = before
        captured = _captured(body)
        body = replace(body, inputs=(*captured, *body.inputs))
        outputs, iterations = (
            _fresh(body.outputs),
            eqn.params.get("length", whiles.ASSUMED_ITERATIONS),
        )
        order = Order.CONDITIONAL if is_while else Order.SEQUENTIAL
        inputs = *captured, *args, *state
        nodes.append(carrying_loop(inputs, body, outputs, iterations, origin, order))
        return outputs[len(outputs) - len(eqn.outvars) :]

    def _unrolls(self, scan: JaxprEqn, context: _Context, origin: Origin) -> bool:
        """Returns whether to unroll a scan in a micro-batch, as when iterations differ in stage."""
        if scan.params["length"] == 1:
            return True
        before = self.numbering.position
        iterations = [self.region(scan.params["jaxpr"], context) for _ in range(2)]
        self.numbering.position = before
        stages, later = (_stages([*walk(iteration.ops)]) for iteration in iterations)
        if stages != later or not context.prefers_schedule:
            return stages != later
        constants, carried = compat.scan_layout(scan.params)
        return not scans.flows_back(iterations[0], iterations[0].inputs[constants:][:carried])

    def _loop(
        self, eqn: JaxprEqn, args: tuple[Atom, ...], context: _Context, origin: Origin
    ) -> Node:
        inside = replace(
            context,
            in_loop=True,
            differentiating=bool(eqn.params["wrt"]),
            rules_have_effects=context.rules_have_effects or bool(eqn.params["rule_effects"]),
            checkpoint=None,
            prefers_schedule=bool(eqn.params["wrt"] or eqn.params["carried"]),
        )
        before = self.numbering.position
        body = self.region(eqn.params["body"], inside, eqn.params["sliced"])
        self.numbering.position = before  # a sticky mark ends with the loop
        outputs = _fresh(eqn.outvars)
        if context.in_loop:
            stages = _stages([*walk(body.ops)]) or {FIRST_STAGE}
            if len(stages) > 1:
                raise cannot_split(eqn, stages, origin)
            return Op(self._operation(eqn, context), args, outputs, origin, min(stages), "forward")
        if not (eqn.params["wrt"] and any(map(is_outer_loop, body.ops))):
            return loop_record(eqn, args, outputs, body, _captured(body), origin)
        # A micro-batch comes back to the stages, so JAX differentiates it and no schedule applies.
        inside = replace(inside, differentiating=False, prefers_schedule=False)
        body = self.region(_differentiated(eqn, origin), inside, eqn.params["sliced"])
        self.numbering.position = before
        return loop_record(eqn, args, outputs, body, _captured(body), origin, has_gradients=True)


def _differentiated(loop: JaxprEqn, origin: Origin) -> Jaxpr:
    try:
        with loop.params["settings"].applied(), loop.ctx.manager:
            return one_micro_batch(loop.params)
    except ValueError as error:
        raise refusal(
            f"JAX cannot differentiate this loop across stages: {error}",
            "Write it as a lax.scan, or keep the gradient out of it with lax.stop_gradient.",
            origin.source,
        ) from error


def _fresh(atoms: Sequence[Atom]) -> tuple[Var, ...]:
    return tuple(Var(atom.aval) for atom in atoms)


def _captured(region: Region) -> list[Var]:
    """Returns the constants that `region` reads."""
    inputs = set(region.inputs)
    return [var for var in free_variables(region.ops, region.outputs) if var not in inputs]


def _stages(nodes: Sequence[Node]) -> set[Stage]:
    """Returns the stages marked on `nodes`, with stage 0 if a micro-batch loop starts unmarked."""
    stages = {node.stage for node in nodes if isinstance(node, Op) and node.stage is not None}
    firsts = (node.ops[0] for node in nodes if is_pipeline(node) and node.ops)
    if any(isinstance(op, Op) and op.stage is None for op in firsts):
        stages.add(FIRST_STAGE)
    return set({(stage.id, stage.ipu): stage for stage in sorted(stages)}.values())
