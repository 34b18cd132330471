"""Works out how each value in a loss depends on the batch. `counts.py` acts on the answer.

    mask = tokens != 0        rows:    has an entry for each example
    count = mask.sum()        count:   reduces the batch, and can be computed ahead of the loop
    total = (ce * mask).sum() pooled:  reduces the batch, but needs the parameters
    total / count             pooled, and a ratio

The table of axis rules tells where the batch axis goes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jipu import compat
from jipu.frontend.effects import with_effects
from jipu.frontend.inlining import Inlined, inlined
from jipu.ir.axes import primitive_rule
from jipu.ir.nested import rule_of
from jipu.ir.ops import Atom, inner_code

# What a value depends on, in increasing order: only the batch and constants, a reduction over the
# batch as well, or the parameters.
DATA, REDUCTION, PARAMETERS = range(3)
_RESHAPING = (
    *("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose", "name"),
    *("stop_gradient", "copy", "sharding_constraint", "reshard"),
)
_SUMS = (*_RESHAPING, "add", "add_any", "sub", "neg", "reduce_sum")
_LINEAR = (*_SUMS, "select_n", "slice", "concatenate", "stack")
_PICKING = ("slice", "dynamic_slice", "gather", "squeeze", "split", "unstack")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
PRODUCTS = ("mul", "dot_general")


@dataclass(frozen=True)
class Kind:
    """Says how a value depends on the batch."""

    form: str = "fixed"  # or "rows", or "pooled" over the batch
    needs: int = DATA
    axis: int | None = None  # of the rows, if it is known
    degree: float = 0  # with n times the batch, a pooled value is n ** degree times as large
    terms: int = 0  # how many numbers it adds up, if it is a plain sum over the batch
    is_ratio: bool = False  # whether it is linear in something that is divided by a count

    @property
    def is_count(self) -> bool:
        return self.form == "pooled" and self.needs == DATA


class Kinds:
    """Holds the kind of each value in `code`, given those of its inputs.

    Inside a scan or a cond, which `is_inner` says, a new reduction cannot be computed ahead.
    """

    def __init__(self, code: Inlined, inputs: Sequence[Kind], is_inner: bool = False) -> None:
        self.code, self.is_inner = code, is_inner
        self.made_by = {var: eqn for eqn in code.eqns for var in eqn.outvars}
        # The counts that reduce rows, each with the `jax.lax` function that combines its parts.
        self.reductions: dict[Var, str] = {}
        self.bodies: dict[int, list[Kinds]] = {}  # by the id of the equation that runs them
        self._kinds = dict(zip(code.inputs, inputs, strict=True))
        for eqn in code.eqns:
            self._kinds.update(zip(eqn.outvars, self._results(eqn), strict=True))

    def __getitem__(self, atom: Atom) -> Kind:
        return Kind() if isinstance(atom, Literal) else self._kinds.get(atom, Kind())

    def is_mean(self, eqn: JaxprEqn) -> bool:
        """Returns whether `eqn` divides a sum over the batch by the number of its terms."""
        is_division = eqn.primitive.name == "div" and isinstance(eqn.invars[1], Literal)
        return is_division and 0 < self[eqn.invars[0]].terms == eqn.invars[1].val

    def count_factor(self, eqn: JaxprEqn) -> int | None:
        """Returns the position of the count by which `eqn` scales a value, if it makes a ratio."""
        kinds = [self[atom] for atom in eqn.invars]
        if eqn.primitive.name == "div":
            return 1 if kinds[1].is_count else None
        if eqn.primitive.name not in PRODUCTS or any(kind.form == "fixed" for kind in kinds):
            return None
        counts = [i for i, kind in enumerate(kinds) if kind.is_count]
        has_ratio = any(kind.is_ratio for kind in kinds)
        return min(counts, key=lambda i: kinds[i].degree, default=None) if has_ratio else None

    def divides_by_batch(self, eqn: JaxprEqn) -> bool:
        """Returns whether `eqn`, or code inside it, divides by something of the whole batch."""
        if eqn.primitive.name == "div" or power(eqn) < 0:
            divisor = self[eqn.invars[eqn.primitive.name == "div"]]
            if eqn.primitive.name == "rsqrt" and not divisor.is_count:
                return False  # batch norm, which is documented to see one micro-batch
            return divisor.form == "pooled" or divisor.needs == REDUCTION
        bodies = self.bodies.get(id(eqn), ())
        return any(body.divides_by_batch(inner) for body in bodies for inner in body.code.eqns)

    def _results(self, eqn: JaxprEqn) -> list[Kind]:
        kinds = [self[atom] for atom in eqn.invars]
        forms, needs = {kind.form for kind in kinds}, max((k.needs for k in kinds), default=DATA)
        if with_effects(eqn).effects:  # it must run just once, and so cannot also run ahead
            forms, needs = {*forms, "rows"}, PARAMETERS
        if forms <= {"fixed"}:
            return [Kind(needs=needs)] * len(eqn.outvars)
        if "rows" in forms:
            needs = max(needs, REDUCTION) if "pooled" in forms else needs
            results = self._of_rows(eqn, kinds, needs)
        else:
            results = [self._of_pooled(eqn, kinds)] * len(eqn.outvars)
        if codes := inner_code(eqn):
            return self._of_bodies(eqn, codes, kinds, results)
        is_ratio = bool(results) and is_float(eqn.outvars[0]) and self._is_ratio(eqn, results[0])
        return [replace(kind, is_ratio=is_ratio) for kind in results]

    def _of_pooled(self, eqn: JaxprEqn, kinds: Sequence[Kind]) -> Kind:
        name, pooled = eqn.primitive.name, [kind for kind in kinds if kind.form == "pooled"]
        degree = max(kind.degree for kind in pooled)
        if name in PRODUCTS:
            degree = kinds[0].degree + kinds[1].degree
        elif name == "div":
            degree = 0 if self.is_mean(eqn) else kinds[0].degree - kinds[1].degree
        elif name not in (*_LINEAR, "max", "min", "clamp", "abs", "custom_jvp_call"):
            degree *= power(eqn)
        pairs = zip(eqn.invars, kinds, strict=True)
        is_sum = name in _SUMS and all(kind.terms or self._is_zero(x) for x, kind in pairs)
        terms = max(kind.terms for kind in kinds) if is_sum else 0
        return Kind("pooled", max(kind.needs for kind in pooled), None, degree, terms)

    def _of_rows(self, eqn: JaxprEqn, kinds: Sequence[Kind], needs: int) -> list[Kind]:
        name = eqn.primitive.name
        rule = rule_of(eqn, differentiated=False) if needs == DATA else primitive_rule(eqn)
        known = [(i, kind.axis) for i, kind in enumerate(kinds) if kind.axis is not None]
        position, axis = known[0] if known else (0, None)
        if axis is not None and name in ("reshape", "concatenate"):
            return [Kind("rows", needs, _reshaped_axis(eqn, axis) if name == "reshape" else axis)]
        factor = None if axis is None else rule.operands[position][axis]
        if len({rule.operands[i][own] for i, own in known}) > 1:  # it pairs examples up
            needs = max(needs, REDUCTION)
        combiner = rule.combiner
        is_pooled = eqn.outvars and not eqn.outvars[0].aval.shape and combiner is not None
        if factor is not None:
            is_pooled = rule.is_reduced(factor)
        elif axis is not None and name in ("scatter-add", "scatter_add") and position:
            is_pooled, combiner = True, "add" if self._is_zero(eqn.invars[0]) else None
        elif axis is not None and name in _PICKING:  # one example's sum is no count
            needs = max(needs, REDUCTION)
        if is_pooled:
            return [self._reduced(var, needs, combiner, eqn.invars[0]) for var in eqn.outvars]
        return [
            Kind("rows", needs, own.index(factor) if factor is not None and factor in own else None)
            for own in rule.results
        ]

    def _reduced(self, var: Var, needs: int, combiner: str | None, operand: Atom) -> Kind:
        is_sum = combiner == "add"
        terms = operand.aval.size // max(var.aval.size, 1) or 1
        kind = Kind("pooled", needs, None, is_sum, terms if is_sum and needs == DATA else 0)
        if self.is_inner or combiner is None:
            return replace(kind, needs=max(needs, REDUCTION))
        if needs == DATA:
            self.reductions[var] = combiner
        return kind

    def _is_ratio(self, eqn: JaxprEqn, result: Kind) -> bool:
        name, kinds = eqn.primitive.name, [self[atom] for atom in eqn.invars]
        if self.count_factor(eqn) is not None or (result.is_count and power(eqn) < 0):
            return True
        if name in (*PRODUCTS, "div"):
            pairs = (kinds, kinds[::-1]) if name in PRODUCTS else (kinds,)
            return any(
                one.is_ratio
                and (
                    other.form == "fixed"
                    or (one.form == other.form == "rows" and not other.is_ratio)
                )
                for one, other in pairs
            )
        return name in _LINEAR and any(carries_ratio(kind, result) for kind in kinds)

    def _of_bodies(
        self, eqn: JaxprEqn, codes: Sequence[Jaxpr], kinds: Sequence[Kind], results: list[Kind]
    ) -> list[Kind]:
        if eqn.primitive.name == "scan" and not with_effects(eqn).effects:
            results = self._of_scan(eqn, kinds, results)
        else:
            if eqn.primitive.name != "cond":  # its bodies are searched only for divisions
                kinds = [replace(kind, axis=None) for kind in kinds]
            bodies = self.bodies[id(eqn)] = [_inner(code, kinds) for code in codes]
            if eqn.primitive.name == "cond":
                branches = ([body[atom] for atom in body.code.outputs] for body in bodies)
                results = [
                    replace(kind, is_ratio=any(k.is_ratio and k.form == "pooled" for k in each))
                    for kind, each in zip(results, zip(*branches, strict=True), strict=True)
                ]
        results = [
            replace(kind, form="pooled") if kind.needs != DATA and not var.aval.shape else kind
            for var, kind in zip(eqn.outvars, results, strict=True)
        ]
        # Changing the divisor reruns the op, which must not happen to effects or a scan over
        # layers.
        if eqn.effects or any(kind.form == "rows" for kind in results):
            return [replace(kind, is_ratio=False) for kind in results]
        return results

    def _of_scan(self, eqn: JaxprEqn, kinds: Sequence[Kind], results: list[Kind]) -> list[Kind]:
        """Finds the sums that a scan adds up in its carry or stacks, as a chunked loss does."""
        constants, carried = compat.scan_layout(eqn.params)
        stacks = kinds[constants + carried :]
        is_over_rows = any(kind.axis == 0 for kind in stacks)
        entries = [replace(kind, axis=kind.axis - 1 if kind.axis else None) for kind in stacks]
        forms = ("rows" if kind.form == "rows" else "pooled" for kind in kinds[constants:])
        carry = [Kind(form, PARAMETERS) for form in forms][:carried]
        body = _inner(eqn.params["jaxpr"], [*kinds[:constants], *carry, *entries])
        self.bodies[id(eqn)], results = [body], list(results)
        for i, (var, atom) in enumerate(zip(eqn.outvars, body.code.outputs, strict=True)):
            if i < carried:
                if (term := body.addend(atom, body.code.inputs[constants + i])) is None:
                    continue
                atom, starts_empty = term, self._is_zero(eqn.invars[constants + i])
            kind = body[atom]
            is_data = bool(kind.terms) or (kind.form == "rows" and kind.needs == DATA)
            if i >= carried and (is_over_rows or kind.form == "rows"):
                axis = 0 if is_over_rows else None if kind.axis is None else kind.axis + 1
                results[i] = Kind("rows", DATA if is_data else kind.needs, axis)
            elif is_data and (kind.terms or is_over_rows) and (i >= carried or starts_empty):
                results[i] = self._reduced(var, DATA, "add", var)
            elif kind.form == "pooled":
                results[i] = Kind("pooled", PARAMETERS, None, kind.degree, 0, kind.is_ratio)
        return results

    def addend(self, atom: Atom, accumulator: Var) -> Atom | None:
        """Returns what is added to `accumulator` to make `atom`, if nothing else reads it."""
        eqn = self.made_by.get(atom) if isinstance(atom, Var) else None
        readers = [e for e in self.code.eqns for x in e.invars if x is accumulator]
        if eqn is None or eqn.primitive.name != "add" or len(readers) != 1:
            return None
        if readers[0].primitive.name == "convert_element_type":
            accumulator = readers[0].outvars[0]
        others = [x for x in eqn.invars if x is not accumulator]
        return others[0] if len(others) == 1 else None

    def _is_zero(self, atom: Atom) -> bool:
        while isinstance(atom, Var) and (eqn := self.made_by.get(atom)):
            if eqn.primitive.name not in _RESHAPING:
                return False
            atom = eqn.invars[0]
        return isinstance(atom, Literal) and not atom.aval.shape and atom.val == 0


def carries_ratio(operand: Kind, result: Kind) -> bool:
    """Returns whether a linear op's result is a ratio because `operand` is one.

    A pooled ratio passes into per-example rows only if it is a count, which is known exactly.
    """
    return operand.is_ratio and (
        result.form != "rows" or operand.form == "rows" or operand.is_count
    )


def is_float(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def _inner(code: Jaxpr, operands: Sequence[Kind]) -> Kinds:
    """Returns the kinds in a body, whose inputs are the last of its op's `operands`."""
    body = inlined(code)
    padded = [*(Kind() for _ in body.inputs), *operands]
    return Kinds(body, padded[len(operands) :], is_inner=True)


def power(eqn: JaxprEqn) -> float:
    """Returns the constant power to which `eqn` raises its operand, or else 0."""
    if eqn.primitive.name == "pow" and isinstance(eqn.invars[1], Literal):
        return float(eqn.invars[1].val)
    is_whole = eqn.primitive.name == "integer_pow"
    return eqn.params["y"] if is_whole else _POWERS.get(eqn.primitive.name, 0)


def _reshaped_axis(eqn: JaxprEqn, axis: int) -> int | None:
    """Returns the result's first axis that starts where the operand's `axis` does, if one does.

    It may have size 1, as when a micro-batch is one example or one group of them.
    """
    old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    starts = [i for i in range(len(new)) if math.prod(new[:i]) == math.prod(old[:axis])]
    # Axes of size 1 that were already in front of it stay there.
    ones = sum(math.prod(old[:i]) == math.prod(old[:axis]) for i in range(axis))
    return starts[min(ones, len(starts) - 1)] if starts and not eqn.params["dimensions"] else None
