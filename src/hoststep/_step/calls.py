"""Runs Call passes: torch functions on whole tensors, a few weights at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import Work, launch
from hoststep._ir import Value
from hoststep._kernels.passes import Call
from hoststep._kernels.tracing.paths import is_branch
from hoststep._placement import collectives
from hoststep._placement.checks import Naming
from hoststep._step.job import Cursor

BATCH_ELEMENTS = 1 << 22
"""Arguments and results exist for this many weights at once, on each rank, or for one tensor."""


def _call_of(cursor: Cursor) -> Call:
    call = cursor.job.schedule.passes[cursor.at]
    assert isinstance(call, Call)
    return call


def _mesh_of(cursor: Cursor) -> Any:
    return cursor.slot.split and cursor.slot.split.mesh


def next_batch(cursors: Sequence[Cursor]) -> list[Cursor]:
    """It goes by whole tensors' sizes, so every rank of a mesh chooses alike."""
    mesh = _mesh_of(cursors[0])
    ranks = mesh.size() if mesh else 1
    batch: list[Cursor] = []
    elements = 0
    for cursor in (cursor for cursor in cursors if _mesh_of(cursor) == mesh):
        elements += cursor.slot.weight.numel()
        if len(batch) >= ranks and elements > ranks * BATCH_ELEMENTS:
            break
        batch.append(cursor)
    return batch


def _arm(cursor: Cursor, branch: Value) -> Value:
    condition, if_true, if_false = branch.args
    return if_true if cursor.job.scalar(condition.args[0].attr) == 1 else if_false


def _is_needed(cursor: Cursor) -> bool:
    """Whether the rule's `if`s lead to the call at this step."""
    call, schedule = _call_of(cursor).value, cursor.job.schedule
    return call in schedule.unconditional_calls or call in schedule.reached_calls(
        lambda branch: [_arm(cursor, branch)]
    )


def _passed_on(cursor: Cursor, value: Value) -> Any:
    """The number, opaque state or earlier result that `value` stands for."""
    if is_branch(value):
        return _passed_on(cursor, _arm(cursor, value))
    if value.op == "opaque":  # Before the first step it only shows a checkpoint the shape.
        return None if cursor.is_first else cursor.state.get(value.attr)
    if value.op not in ("constant", "scalar"):
        return cursor.results.get(value)
    number = value.attr if value.op == "constant" else cursor.job.scalar(value.attr)
    return int(number) if number.is_integer() else number


def opaque_state(cursor: Cursor) -> dict[str, Any]:
    """The new values, once its calls have been made. One that is still None has no key."""
    found = {}
    for name, value in cursor.job.schedule.opaque.items():
        new = _passed_on(cursor, value)
        if new is not None and new is not cursor.state.get(name):  # It may be a view of a stack.
            new = new.detach().to(cursor.job.device, copy=True)
        if new is not None or name in cursor.state:
            found[name] = new
    return found


def _argument(cursor: Cursor, argument: str | Value, dims: Any) -> Any:
    if isinstance(argument, str):
        tensor = cursor.job.provide(argument)
        return tensor if dims else tensor.view(())
    found = _passed_on(cursor, argument)
    is_state = isinstance(found, Tensor) and any(found is x for x in cursor.state.values())
    return found.clone() if is_state else found  # So that no call can write to the state.


def _share_memory(*pair: Any) -> bool:
    if not all(isinstance(x, Tensor) and x.layout is torch.strided and x.numel() for x in pair):
        return False
    return len({x.untyped_storage().data_ptr() for x in pair}) == 1


def _invoke(cursors: Sequence[Cursor], arguments: Sequence[list[Any]]) -> list[tuple[Any, ...]]:
    """Each weight's results. Several weights come only for a function that takes a stack."""
    call, given = _call_of(cursors[0]).value.attr, arguments[0]
    name = getattr(call.function, "__name__", "a torch_call")
    if call.batched:
        columns = zip(*arguments, strict=True)
        given = [torch.stack(alike) if torch.is_tensor(alike[0]) else alike[0] for alike in columns]
    tensors = [x for x in given if isinstance(x, Tensor) and not x.is_inference()]
    versions = [tensor._version for tensor in tensors]
    with torch.autocast(cursors[0].slot.weight.device.type, enabled=False):
        results = call(given)
    if versions != [tensor._version for tensor in tensors]:
        raise ValueError(f"{name} must not change its arguments; have it work on x.clone()")
    results = (results,) if call.results is None else results
    if not isinstance(results, tuple | list) or len(results) != (call.results or 1):
        raise ValueError(f"{name} must return {call.results} results")
    every = [*given, *results]
    for site, first, second in {pair for c in cursors for pair in c.slot.storage.trace.apart}:
        if site == call.site and _share_memory(every[first], every[second]):
            raise ValueError(
                f"{name} has returned its own argument, or one tensor twice, and the rule writes "
                "to one of the two in place and reads the other; have it return x.clone()"
            )
    stack = (len(cursors),) * call.batched
    for place, result in enumerate(results):
        if any(place == _place_of(value) for value in _call_of(cursors[0]).results):
            if getattr(result, "shape", None) != (*stack, *cursors[0].slot.weight.shape):
                raise ValueError(f"{name} must return a tensor of the weight's shape")
        elif result is not None and (
            not isinstance(result, Tensor) or result.shape[: len(stack)] != stack
        ):
            raise ValueError(f"{name} must return tensors, or None for opaque state")
    if not call.batched:
        return [tuple(results)]
    return [tuple(None if x is None else x[n] for x in results) for n in range(len(cursors))]


def _place_of(result: Value) -> int:
    place: int = result.attr if result.op == "result" else 0
    return place


def _signature(cursor: Cursor, arguments: Sequence[Any]) -> Hashable:
    """Calls with the same one can be stacked."""
    call = _call_of(cursor).value
    if not call.attr.batched:
        return cursor
    forms = ((x.shape, x.dtype, x.device) if torch.is_tensor(x) else x for x in arguments)
    return call.attr, cursor.slot.weight.shape, *forms


def _invoke_all(
    arguments: dict[Cursor, list[Any]], pause: Callable[[], None]
) -> dict[Cursor, tuple[Any, ...]]:
    """On each weight's own device. It uses `arguments` up."""
    alike: dict[Hashable, list[Cursor]] = defaultdict(list)
    for cursor, own in arguments.items():
        own[:] = [x.to(cursor.slot.weight.device) if torch.is_tensor(x) else x for x in own]
        alike[_signature(cursor, own)].append(cursor)
    results: dict[Cursor, tuple[Any, ...]] = {}
    for cursors in alike.values():
        pause()
        with Naming(cursors[0].slot.name):
            found = _invoke(cursors, [arguments.pop(cursor) for cursor in cursors])
        results.update(zip(cursors, found, strict=True))
    return results


def _on_owners(
    arguments: dict[Cursor, list[Any]], mesh: Any, pause: Callable[[], None]
) -> tuple[dict[Cursor, tuple[Any, ...]], list[Tensor]]:
    """One rank makes each weight's call. Gives its results, and this rank's parts of all."""
    cursors = list(arguments)
    owners = collectives.choose_owners(mesh, [cursor.slot.weight.numel() for cursor in cursors])
    owner_of = {
        cursor: None if cursor.job.schedule.calls_on_every_rank else owner
        for cursor, owner in zip(cursors, owners, strict=True)
    }
    places = [
        (cursor, place, collectives.Route.of(cursor.slot.weight, dims, owner_of[cursor]))
        for cursor in cursors
        for place, dims in enumerate(_call_of(cursor).value.attr.dims)
        if dims and isinstance(_call_of(cursor).arguments[place], str)
    ]
    wholes = collectives.gather(mesh, [(route, arguments[c][p]) for c, p, route in places])
    for (cursor, place, _), whole in zip(places, wholes, strict=True):
        arguments[cursor][place] = whole
    here = (None, tuple(mesh.get_coordinate()))
    with collectives.failing_together(mesh):
        results = _invoke_all({c: arguments[c] for c in cursors if owner_of[c] in here}, pause)
    outgoing = [
        (
            collectives.Route.of(cursor.slot.weight, cursor.job.schedule.dims, owner_of[cursor]),
            results[cursor][_place_of(value)] if cursor in results else None,
            cursor.job.schedule.scratch[name].dtype,
        )
        for cursor in cursors
        for value, name in _call_of(cursor).results.items()
    ]
    return results, collectives.scatter(mesh, outgoing)


@torch.inference_mode(False)
@torch.no_grad()
def run(batch: Sequence[Cursor], pause: Callable[[], None]) -> None:
    arguments: dict[Cursor, list[Any]] = {}
    for cursor in batch:
        call = _call_of(cursor)
        if _is_needed(cursor):
            pairs = zip(call.arguments, call.value.attr.dims, strict=True)
            arguments[cursor] = [_argument(cursor, *pair) for pair in pairs]
        else:
            cursor.transients += [
                cursor.job.provide(name).zero_() for name in call.results.values()
            ]
    cursors = list(arguments)
    launch([row for cursor in cursors for row in cursor.job.rows[cursor.at]], Work.KERNELS)
    if cursors and (mesh := _mesh_of(cursors[0])):
        results, parts = _on_owners(arguments, mesh, pause)
    else:
        results = _invoke_all(arguments, pause)
        parts = [results[c][_place_of(value)] for c in cursors for value in _call_of(c).results]
    targets = ((cursor, name) for cursor in cursors for name in _call_of(cursor).results.values())
    for (cursor, name), part in zip(targets, parts, strict=True):
        cursor.transients.append(cursor.job.provide(name).copy_(part))
    for cursor, found in results.items():
        if cursor.job.schedule.calls_on_every_rank:
            value = _call_of(cursor).value
            for place, result in enumerate(found):
                several = value.attr.results is not None
                key = Value("result", value.type, (value,), place) if several else value
                cursor.results[key] = result
