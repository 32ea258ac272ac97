"""Finding the results of each fusion that XLA has to alias to one of its operands.

A donated argument shares its buffer with the result that JAX pairs it with, and a loop's carry with
the next carry. This follows those pairs through calls, branches and updates, down to the fusions:

    jit(lambda x, y: fusion(y, x).at[0].set(1), donate_argnums=0)   ->   result 0 over operand -1

JAX lowers equal calls once, so a fusion gets only the pairs that hold for all of its calls. A wrong
answer can only cost time: XLA copies an operand that is overwritten while it is still needed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jax._src.util import weakref_lru_cache
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.inlining import ALL_CALLS
from fusedsl_primitives.jaxprs import bytes_of, open_jaxpr, variables
from fusedsl_primitives.primitive import fusion_p, jaxpr_to_compile
from fusedsl_primitives.sites import Overwrite, module_being_lowered
from fusedsl_primitives.unrolling import carries_of, loop_body

T = TypeVar("T")
Overwrites = tuple[Overwrite, ...]

_KEEP_THEIR_BUFFERS = frozenset(
    {"name", "optimization_barrier", "pvary", "reshape", "sharding_constraint", "squeeze"}
)
_UPDATES = ("dynamic_update_slice", "scatter")  # the starts of their names


def taken_over(eqn: JaxprEqn) -> dict[int, int]:
    """Map each result that XLA makes in the buffer of an operand to that operand, by positions."""
    name = builtin_name(eqn)
    if name in _KEEP_THEIR_BUFFERS:
        return {position: position for position in range(len(eqn.outvars))}
    if name.startswith(_UPDATES):
        return {0: 0}
    return dict(enumerate(carries_of(eqn)))


def overwrites_of(fusion: Jaxpr) -> Overwrites:
    """Return the pairs of the fusion with this `jaxpr` parameter, in the module being lowered."""
    module = module_being_lowered()
    program = open_jaxpr(module.get("jaxpr"))[0]
    if program is None:
        return ()
    paired = _enumerate_negative(module.get("input_output_aliases") or ())
    given = [Overwrite(result, at) for at, result in paired if result is not None]
    given += _pair_donated(program, module.get("xla_donated_args") or (), given, bytes_of)
    # To look into a fusion takes work that one from the disk cache should be spared.
    tables = (overwrites_within(program, tuple(given), is_deep) for is_deep in (False, True))
    return next((table[fusion] for table in tables if fusion in table), ())


def _enumerate_negative(items: Sequence[T]) -> Iterator[tuple[int, T]]:
    return enumerate(items, -len(items))


def overwrites_if_called(program: Jaxpr) -> Mapping[Jaxpr, Overwrites]:
    """Predict the pairs of the fusions in a traced function, if it is called outside any `jit`.

    Only the outermost `jit` donates, so arguments count as donated if that is all of the function.
    """
    donated = [eqn.params.get("donated_invars", ()) for eqn in program.eqns]
    if len(donated) != 1 or not any(donated[0]):
        return overwrites_within(program, ())
    body = open_jaxpr(program.eqns[0].params["jaxpr"])[0]
    given = _pair_donated(body, donated[0], [], lambda aval: (aval.shape, aval.dtype))
    given += _pair_donated(body, donated[0], given, bytes_of)
    return overwrites_within(body, tuple(given))


def _pair_donated(
    program: Jaxpr,
    donated: Sequence[bool],
    known: Sequence[Overwrite],
    key: Callable[..., Hashable],
) -> list[Overwrite]:
    """Give each result the first donated argument with its `key`, beyond the `known` pairs.

    JAX pairs arrays by their types like this, and XLA pairs the rest by their sizes.
    """
    spent, placed = {pair.operand for pair in known}, {pair.result for pair in known}
    free: dict[Hashable, deque[int]] = defaultdict(deque)
    for operand in (at for at, is_donated in _enumerate_negative(donated) if is_donated):
        if operand not in spent and bytes_of(aval := program.invars[operand].aval):
            free[key(aval)].append(operand)
    return [
        Overwrite(result, free[key(aval)].popleft())
        for result, aval in enumerate(program.out_avals)
        if result not in placed and bytes_of(aval) and free[key(aval)]
    ]


@weakref_lru_cache
def overwrites_within(
    jaxpr: Jaxpr, given: Overwrites, is_deep: bool = True
) -> Mapping[Jaxpr, Overwrites]:
    """Find the pairs of each fusion, by its `jaxpr` parameter, if those of `jaxpr` are `given`.

    Unless the search `is_deep`, it leaves out the fusions in the loops and branches of others.
    """
    found: dict[Jaxpr, Overwrites] = {}
    of_calls = _Flow(jaxpr).pairs_of_calls(given) if given else {}
    for position, eqn in enumerate(jaxpr.eqns):
        for fusion, own in _fusions_in(eqn, tuple(sorted(of_calls.get(position, ()))), is_deep):
            found[fusion] = _intersect(found[fusion], own) if fusion in found else own
    return found


def _fusions_in(
    eqn: JaxprEqn, own: Overwrites, is_deep: bool
) -> Iterator[tuple[Jaxpr, Overwrites]]:
    if eqn.primitive is fusion_p:
        yield eqn.params["jaxpr"], own
        if is_deep:
            flat, _ = jaxpr_to_compile(eqn.params["jaxpr"], eqn.params["compiler"])
            yield from overwrites_within(flat, own).items()
        return
    for body in jaxprs_in_params(eqn.params):
        pairs = _carry_pairs(eqn) if body is loop_body(eqn) else own
        pairs = tuple(pair for pair in pairs if -pair.operand <= len(body.invars))
        yield from overwrites_within(body, pairs, is_deep).items()


def _carry_pairs(loop: JaxprEqn) -> Overwrites:
    pairs, count = taken_over(loop).items(), len(loop.invars)
    return tuple(Overwrite(result, at - count, is_carry=True) for result, at in pairs)


def _intersect(first: Overwrites, second: Overwrites) -> Overwrites:
    waits = {(pair.result, pair.operand): pair.waits for pair in second}
    return tuple(
        pair._replace(waits=pair.waits or waits[pair.result, pair.operand])
        for pair in first
        if (pair.result, pair.operand) in waits
    )


def _is_call(eqn: JaxprEqn) -> bool:
    name = builtin_name(eqn)
    return name in ALL_CALLS or name in ("cond", "shard_map")


class _Flow:
    """Follows buffers through the equations of one jaxpr, which it knows by their positions."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr, self.results = jaxpr, set(variables(jaxpr.outvars))
        self.producers: dict[Var, tuple[int, int]] = {}  # an equation, and which of its results
        self.readers: dict[Var, list[int]] = defaultdict(list)
        self.earlier: list[int] = []  # for each equation, a bit for every one that it depends on
        for position, eqn in enumerate(jaxpr.eqns):
            bits = 0
            for var in variables(eqn.invars):
                self.readers[var].append(position)
                if var in self.producers:
                    producer, _ = self.producers[var]
                    bits |= self.earlier[producer] | 1 << producer
            self.earlier.append(bits)
            self.producers.update({var: (position, n) for n, var in enumerate(eqn.outvars)})

    def pairs_of_calls(self, given: Overwrites) -> dict[int, list[Overwrite]]:
        """Find the calls through which each buffer passes from its argument to its result."""
        found: dict[int, list[Overwrite]] = defaultdict(list)
        for pair in given:
            for position, own in self._route(pair):
                found[position].append(own)
        return found

    def _route(self, pair: Overwrite) -> list[tuple[int, Overwrite]]:
        """Walk back from the result. The route is empty unless it ends at the argument."""
        source, route = self.jaxpr.invars[pair.operand], []
        value, _ = self._before_updates(self.jaxpr.outvars[pair.result])
        while value is not source:
            if not isinstance(value, Var) or value not in self.producers:
                return []
            position, result = self.producers[value]
            if (operand := self._operand_for(position, result, source)) is None:
                return []
            value, between = self._before_updates(self.jaxpr.eqns[position].invars[operand])
            same = self._with_views([value, *between])
            others = [n for var in same for n in self.readers[var]]
            others.remove(position)
            is_last = all(self.earlier[position] >> n & 1 for n in others)
            if not is_last or not self.results.isdisjoint(same):
                return []
            waits = bool(others) or (pair.waits and value is source)
            route.append((position, Overwrite(result, operand, waits, pair.is_carry)))
        return route

    def _before_updates(self, value: Any) -> tuple[Any, list[Var]]:
        """Return the earliest value in the same buffer, and the later ones up to `value`."""
        later = []
        while isinstance(value, Var) and value in self.producers:
            position, result = self.producers[value]
            eqn = self.jaxpr.eqns[position]
            if (operand := taken_over(eqn).get(result)) is None:
                break
            later.append(value)
            value = eqn.invars[operand]
        return value, later

    def _with_views(self, values: Sequence[Var]) -> list[Var]:
        """Add the other names of the same bytes, such as their reshapes."""
        found = list(values)
        for value in found:
            for eqn in (self.jaxpr.eqns[position] for position in self.readers[value]):
                if builtin_name(eqn) in _KEEP_THEIR_BUFFERS:
                    pairs = zip(eqn.invars, eqn.outvars, strict=False)
                    found += [new for old, new in pairs if old is value and new not in found]
        return found

    def _operand_for(self, position: int, result: int, source: Var) -> int | None:
        """Return the operand of a call that is `source`, or that an earlier step made from it.

        Steps of one state, as in `step(step(state))`, give each array at the same position.
        """
        eqn = self.jaxpr.eqns[position]
        if not _is_call(eqn):
            return None
        earliest = [self._before_updates(x)[0] for x in eqn.invars]
        for operand, x in _enumerate_negative(earliest):
            if x is source:
                return operand
        for operand, x in _enumerate_negative(earliest):
            is_made = isinstance(x, Var) and x in self.producers
            if is_made and self.producers[x][1] == result and x.aval == eqn.outvars[result].aval:
                return operand
        return None
