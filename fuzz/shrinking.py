"""Makes a failing case smaller for as long as it fails."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from fuzz.cases import INDENT, Case, Input, define, depth_of, names_in, targets_of
from fuzz.transforms import BATCHES

MOST_TRIES = 250


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    tried = {repr(case)}
    while len(tried) < MOST_TRIES:
        for smaller in map(_without_dead_lines, _smaller_cases(case)):
            if repr(smaller) not in tried:
                tried.add(repr(smaller))
                if fails(smaller):
                    case = smaller
                    break
        else:
            break
    return case


def _smaller_cases(case: Case) -> Iterator[Case]:
    """Yield smaller cases to try, the boldest cuts first."""
    yield from (replace(case, transforms=()), replace(case, schedule=None))
    yield from (replace(case, is_inside=False), replace(case, card="H100"))
    yield from (replace(case, machine={}), replace(case, guarded=False, sharded=False))
    yield from (replace(case, before=()), replace(case, after=()), replace(case, donated=()))
    outermost = (name for line in case.lines if not depth_of(line) for name in targets_of(line))
    yield from (replace(case, outputs=[name]) for name in outermost)
    yield from (replace(case, outputs=rest) for rest in _all_but_one(case.outputs) if rest)
    yield from _with_fewer_lines(case)
    yield from (replace(case, transforms=tuple(rest)) for rest in _all_but_one(case.transforms))
    yield from _with_smaller_batches(case)
    for extent in sorted({n for given in case.inputs for n in given.shape if n > 2}, reverse=True):
        yield from (
            _replace_extent(case, extent, new)
            for new in (2, 3, extent // 8, extent // 2)
            if 1 < new < extent
        )
    yield from (replace(case, machine=dict(x)) for x in _all_but_one(list(case.machine.items())))
    yield replace(case, x64=any("64" in given.dtype for given in case.inputs))


def _all_but_one(items: Sequence) -> list[list]:
    return [[*items[:place], *items[place + 1 :]] for place in range(len(items))]


def _with_smaller_batches(case: Case) -> Iterator[Case]:
    for place, name in enumerate(case.transforms):
        before, after = case.transforms[:place], case.transforms[place + 1 :]
        sizes = (n for n in BATCHES if name.startswith("vmap ") and n < int(name.split()[1]))
        yield from (replace(case, transforms=(*before, f"vmap {n}", *after)) for n in sizes)


def _types_in(case: Case) -> dict[str, Any]:
    """Trace the program for the type of each value that a line assigns, also in a body."""
    types: dict[str, Any] = {}
    lines = []
    for line in case.lines:
        indent = INDENT * depth_of(line)
        lines += [line, *(f"{indent}types['{x}'] = jax.typeof({x})" for x in targets_of(line))]
    program = define([given.name for given in case.inputs], lines, [], types=types)
    with jax.enable_x64(case.x64):
        jax.eval_shape(program, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in case.inputs))
    return types


def _with_fewer_lines(case: Case) -> Iterator[Case]:
    """Yield cases without one line, whose results become inputs, or one of its operands."""
    types = _types_in(case)
    kinds = dict.fromkeys(x.kind for x in case.inputs if not x.kind.startswith("below"))
    # Without a loop there is far less left to try.
    is_plain = [not line.lstrip().startswith("[") for line in case.lines]
    for place in sorted(range(len(case.lines)), key=lambda n: (is_plain[n], -n)):
        names = targets_of(case.lines[place])
        before, after = case.lines[:place], case.lines[place + 1 :]
        if not names or not types.keys() >= {*names} or (names[0] in case.outputs and not after):
            continue
        for kind in [*list(kinds)[:1], *["extreme"] * (not case.has_loops)]:
            given = [Input(x, types[x].shape, str(types[x].dtype), kind) for x in names]
            if not any(x.dtype.startswith("key") for x in given):
                yield replace(case, inputs=[*case.inputs, *given], lines=[*before, *after])
        for operand in names_in(case.lines[place])[1:] if len(names) == 1 else ():
            renamed = [re.sub(rf"\b{names[0]}\b", operand, line) for line in after]
            outputs = [operand if output in names else output for output in case.outputs]
            yield replace(case, lines=[*before, *renamed], outputs=outputs)


def _replace_extent(case: Case, old: int, new: int) -> Case:
    """Replace an extent wherever its number stands. JAX refuses a result that makes no sense."""
    inputs = [x._replace(shape=tuple(new if n == old else n for n in x.shape)) for x in case.inputs]
    lines = [re.sub(rf"(?<![\w.]){old}\b", str(new), line) for line in case.lines]
    return replace(case, inputs=inputs, lines=lines)


def _without_dead_lines(case: Case) -> Case:
    live, lines = set(case.outputs), list[str]()
    for place, line in reversed(list(enumerate(case.lines))):
        if not live.isdisjoint(targets_of(line) or [_function_of(case.lines[: place + 1])]):
            live.update(names_in(line))
            lines.insert(0, line)
    return replace(case, inputs=[x for x in case.inputs if x.name in live], lines=lines)


def _function_of(lines: Sequence[str]) -> str:
    """Name the function whose `def` or `return` is the last of these lines."""
    depth = depth_of(lines[-1]) - lines[-1].lstrip().startswith("return")
    return next(names_in(line)[0] for line in reversed(lines) if depth_of(line) == depth)
