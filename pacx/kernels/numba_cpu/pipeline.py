# mypy: allow-untyped-decorators, allow-subclassing-any
"""Numba's compiler without the work that no routine needs, which is a quarter of a first call.

See "Customizing the Compiler" in Numba's manual. In return, a routine keeps two rules: a variable
has one type throughout a function, and a `range` has a step above zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir import Assign, Const, Global
from numba.core.typed_passes import NativeLowering
from numba.core.untyped_passes import ReconstructSSA
from numba.extending import lower_builtin, models, register_model, type_callable

from pacx.kernels.numba_cpu.simd import emit
from pacx.kernels.numba_cpu.simd.emit import Builder, Value

# A routine has no arrays, closures or exceptions, and nothing whose references are counted.
_NEEDLESS = {"inline_closure_likes", "generic_rewrites", "inline_overloads", "nopython_rewrites"}
_NEEDLESS |= {"strip_phis", "ir_legalization", "annotate_types"}


class RoutineCompiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        replaced = {ReconstructSSA: _ReplaceGlobals, NativeLowering: _LowerUnoptimised}
        pipeline.passes = [
            (replaced.get(step, step), description)
            for step, description in pipeline.passes
            if step.name() not in _NEEDLESS
        ]
        pipeline.finalize()
        return [pipeline]


@register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceGlobals(FunctionPass):
    _name = "pacx_replace_globals"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(Assign):
                found = assignment.value
                if isinstance(found, Global) and found.value is range:
                    assignment.value = Global("_count", _count, found.loc)
                elif isinstance(found, Global) and isinstance(found.value, int):
                    # Or a variable that starts as this number could never be given another.
                    assignment.value = Const(found.value, found.loc)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _LowerUnoptimised(NativeLowering):
    """Numba optimises each function as it lowers it, and later the whole module. Once will do."""

    _name = "pacx_lower_unoptimised"

    def run_pass(self, state: Any) -> Any:
        level, config.OPT = config.OPT, type(config.OPT)(0)  # under Numba's lock on its compiler
        try:
            return super().run_pass(state)
        finally:
            config.OPT = level


def _count(*bounds: int) -> None:
    """Stands for `range`, of which Numba makes a hundred instructions and a division."""


class _Counter(types.SimpleIteratorType):
    """The address of the next value, the stop and the step."""


_COUNTER = _Counter("PacxCounter", types.int64)
_FIELDS = ir.LiteralStructType([emit.INDEX.as_pointer(), emit.INDEX, emit.INDEX])
register_model(_Counter)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FIELDS))
type_callable(_count)(lambda context: lambda first, stop=None, step=None: _COUNTER)


def _struct(builder: Builder, *fields: Value) -> Value:
    struct = ir.LiteralStructType([field.type for field in fields])(ir.Undefined)
    for position, field in enumerate(fields):
        struct = builder.insert_value(struct, field, position)
    return struct


@lower_builtin(_count, types.VarArg(types.int64))
def _start(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
    bounds = [emit.index(0), *values] if len(values) == 1 else values
    start, stop, step = [*bounds, emit.index(1)][:3]
    if isinstance(step, ir.Constant) and step.constant <= 0:
        raise ValueError("in a routine, the step of a range must be above zero")
    with builder.goto_entry_block():
        following = builder.alloca(emit.INDEX)
    builder.store(start, following)
    return _struct(builder, following, stop, step)


@lower_builtin("iternext", _Counter)
def _advance(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
    following, stop, step = (builder.extract_value(values[0], field) for field in range(3))
    value = builder.load(following)
    builder.store(builder.add(value, step, flags=["nsw"]), following)
    return _struct(builder, value, builder.icmp_signed("<", value, stop))
