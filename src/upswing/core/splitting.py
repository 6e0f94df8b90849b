"""Splitting a program into three parts: its hot loops, and what comes before and after them.

Most of an update's kernels run once, and most of its time is spent in the few inside its loops. XLA has one set of
options for a whole program, so only parts can be compiled with the effort that each deserves, and side by side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.stages import Compiled, Lowered, Traced
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from upswing.core.equations import all_equations, array_types
from upswing.core.one_kernel import run_as_one_kernel

PARTS, HOT = 3, 1
# With larger arrays, the work outside the loops takes longer than compiling it well.
_MOST_ELEMENTS = 2**20
_FEW_TURNS = 4


class Part(NamedTuple):
    """Takes a list of the program's arrays and of the earlier parts' results."""

    jaxpr: ClosedJaxpr
    results: PyTreeDef

    def lower(self, as_one_kernel: bool) -> Lowered:
        def part(values: list[jax.Array]) -> PyTree:
            if as_one_kernel:
                return self.results.unflatten(run_as_one_kernel(self.jaxpr, values))
            return self.results.unflatten(jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *values))

        types = array_types(self.jaxpr.jaxpr.invars)
        return jax.jit(part).lower([jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types])


class Chain(NamedTuple):
    """The compiled parts, to be called like the whole program. `inputs` is the structure of (arguments, keywords)."""

    inputs: PyTreeDef
    parts: Sequence[Compiled]

    @property
    def out_info(self) -> PyTree:
        return self.parts[-1].out_info

    def __call__(self, *arguments: PyTree) -> PyTree:
        values = self.inputs.flatten_up_to((arguments, {}))
        for part in self.parts[:-1]:
            values += part(values)
        return self.parts[-1](values)


def split(traced: Traced) -> list[Part] | None:
    """The parts of a program, or None if it has no hot loop, or has large arrays or side effects."""
    whole = traced.jaxpr.jaxpr
    if whole.effects or any(x.size > _MOST_ELEMENTS for one in all_equations(whole) for x in array_types(one.outvars)):
        return None
    hot = [index for index, one in enumerate(whole.eqns) if _is_hot(one)]
    if not hot:
        return None
    runs = whole.eqns[: hot[0]], whole.eqns[hot[0] : hot[-1] + 1], whole.eqns[hot[-1] + 1 :]

    # Going backwards finds what each part owes the later ones, and leaves out what nothing reads.
    needed, kept = {x for x in whole.outvars if isinstance(x, Var)}, list[tuple[list[JaxprEqn], list[Var]]]()
    for run in reversed(runs):
        owed, equations = [x for one in run for x in one.outvars if x in needed], []
        for one in reversed(run):
            if not needed.isdisjoint(one.outvars):
                equations.append(one)
                needed.update(x for x in one.invars if isinstance(x, Var))
        kept.insert(0, (equations[::-1], owed))

    parts, given, unnamed = [], list(whole.invars), whole.debug_info.with_unknown_names()
    for index, (equations, owed) in enumerate(kept):
        is_last = index == PARTS - 1
        jaxpr = Jaxpr(whole.constvars, given, whole.outvars if is_last else owed, equations, debug_info=unnamed)
        results = traced.out_tree if is_last else jax.tree.structure(owed)
        parts.append(Part(ClosedJaxpr(jaxpr, traced.jaxpr.consts), results))
        given = given + owed
    return parts


def _is_hot(equation: JaxprEqn) -> bool:
    """Whether it is, or holds, a loop that multiplies matrices more than a few times."""
    name, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if name == "while" or (name == "scan" and equation.params["length"] > _FEW_TURNS):
        return any(one.primitive.name == "dot_general" for body in bodies for one in all_equations(body))
    return any(_is_hot(one) for body in bodies for one in body.eqns)
