"""Tracing a user's function, and refusing what tracing would silently lose."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax

from fusedsl.arguments import Skeleton, leaf_names, separate
from fusedsl.attributes import contents
from fusedsl.errors import FusionError
from fusedsl.escaping import printable
from fusedsl_primitives import caller_location, hide_from_tracebacks

hide_from_tracebacks(__file__)

LONGEST_NAME = 100  # XLA and the caches name files after a function, with more around it


def call_on_arrays(
    fn: Callable[..., Any], skeleton: Skeleton, arrays: Any, transform: Callable[[Any], Any]
) -> tuple[Any, Skeleton]:
    """Call `transform(f)`, where `f` maps the arguments' arrays to the results' arrays.

    Return what that gives, such as a jaxpr, and the rest of the results.
    """
    result_skeletons = []

    # With the user's signature and arguments, JAX's errors name their function and parameters.
    @functools.wraps(fn, updated=())
    def on_arrays(*traced_args: Any, **traced_kwargs: Any) -> list[Any]:
        leaves = jax.tree.leaves((traced_args, traced_kwargs))
        args, kwargs = arguments = skeleton.fill(leaves)
        pristine, held = skeleton.fill(leaves), _tracers_held_by(skeleton)
        returned = fn(*args, **kwargs)
        results, values = separate(returned)
        if _is_lost(pristine, arguments, returned) or not _same(held, _tracers_held_by(skeleton)):
            raise _lost_change(name_of(fn))
        _check_no_hidden_arrays(name_of(fn), results, [*leaves, *held])
        result_skeletons.append(results)
        return values

    on_arrays.__name__ = printable(on_arrays.__name__)  # jaxlib takes only what it can encode
    args, kwargs = skeleton.fill_without_statics(arrays)
    return transform(on_arrays)(*args, **kwargs), result_skeletons[0]


def name_of(fn: Any) -> str:
    """A function's name, in the characters that a kernel's symbol may have."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = str(getattr(fn, "__name__", type(fn).__name__))
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:LONGEST_NAME] or "function"


def check_hashable(name: str, skeleton: Skeleton, arguments: Any) -> None:
    for static in skeleton.statics:
        try:
            hash(static.value)
        except TypeError:
            where = leaf_names(arguments)[static.position]
            raise error_at_caller(
                f"{name} got an unhashable {type(static.value).__name__} as {where}. What is not "
                "an array is static and must be hashable: freeze it, or register it as a pytree"
            ) from None


def _tracers_held_by(skeleton: Skeleton) -> list[Any]:
    attributes = [dict(getattr(static.value, "__dict__", {})) for static in skeleton.statics]
    return [x for _, x in contents(attributes) if isinstance(x, jax.core.Tracer)]


def _is_lost(pristine: Any, arguments: Any, results: Any) -> bool:
    """Whether the arguments were changed anywhere but in a container that is returned."""
    nodes: dict[int, Any] = {}

    def note(node: Any) -> bool:
        nodes[id(node)] = node
        return False

    def is_returned(node: Any) -> bool:
        return id(node) in nodes and not jax.tree_util.all_leaves([node])

    jax.tree.leaves(results, is_leaf=note)
    structure: Any
    after, structure = jax.tree.flatten(arguments, is_leaf=is_returned)
    try:
        before = structure.flatten_up_to(pristine)
    except ValueError:
        return True
    pairs = zip(before, after, strict=True)
    return any(old is not new and not is_returned(new) for old, new in pairs)


def _same(before: list[Any], after: list[Any]) -> bool:
    return list(map(id, before)) == list(map(id, after))


def _lost_change(name: str) -> FusionError:
    return error_at_caller(
        f"{name} changes one of its arguments in place. A fused function works on a copy, so the "
        "change would be lost: return what it changes. With Flax NNX, return the module, and "
        "call nnx.update(module, nnx.state(returned))"
    )


def _check_no_hidden_arrays(name: str, results: Skeleton, arguments: list[Any]) -> None:
    given = set(map(id, arguments))
    if any(id(tracer) not in given for tracer in _tracers_held_by(results)):
        raise error_at_caller(
            f"{name} returns arrays inside an object that is not a pytree: "
            "register its class, for instance with jax.tree_util.register_dataclass"
        )


def error_at_caller(message: str) -> FusionError:
    location = caller_location()
    return FusionError(message if location is None else f"{location[0]}:{location[1]}: {message}")
