"""One file with all that a training run needs to go on bit for bit."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from minigrad import random
from minigrad.autodiff.models import Model, saved_tensors
from minigrad.core import Tensor, trees
from minigrad.core.errors import CheckpointError, StateMismatchError, warn
from minigrad.data.loader import DataLoader
from minigrad.files import tensor_files
from minigrad.files.loading import prepare_load
from minigrad.files.tensor_files import File
from minigrad.files.weights import MODEL_PREFIX
from minigrad.ops.writes import to_the_end
from minigrad.optim.accumulator import GradientsAccumulator, half_filled_accumulators
from minigrad.optim.schedule_state import ScheduleState


class _Optimizer(Protocol):
    """The second checks a state, and returns the function that loads it and cannot fail."""

    def __saved_state__(self, model: Any) -> dict[str, Any]: ...
    def __prepare_load__(self, model: Any, state: Mapping[str, Any], /) -> Callable[[], None]: ...


Optimizers: TypeAlias = _Optimizer | Mapping[str, _Optimizer] | None
Loaders: TypeAlias = DataLoader | Mapping[str, DataLoader] | None
Accumulators: TypeAlias = GradientsAccumulator | Mapping[str, GradientsAccumulator] | None
_PARTS_WITH_TENSORS = ("optimizers", "loaders", "accumulators")
_PARTS: dict[str, Any] = {
    "model": bool,
    **dict.fromkeys(_PARTS_WITH_TENSORS, dict),
    "schedule": list | None,
    "extra": object,
}


def save_checkpoint(
    path: File,
    *,
    model: Model | None = None,
    optimizer: Optimizers = None,
    loader: Loaders = None,
    schedule: Callable[[int], float] | None = None,
    extra: Any = None,
    accumulator: Accumulators = None,
) -> None:
    """Write what is given, and the random state, to one safetensors file, atomically.

    For several networks, `model` and `optimizer` are dicts with the same keys. `extra` is any JSON
    data. `schedule` is needed only for a `reduce_on_plateau` that the optimizer does not get directly.
    `accumulator` keeps the micro-batches since the last step. It goes with `model` as an optimizer does.
    """
    write_checkpoint(path, model, optimizer, loader, schedule, extra, {}, accumulator)


def write_checkpoint(
    path: File,
    model: Model | None,
    optimizer: Optimizers,
    loader: Loaders,
    schedule: Callable[[int], float] | None,
    extra: Any,
    more: Mapping[str, Tensor],
    accumulator: Accumulators = None,
) -> None:
    """`save_checkpoint`, with `more` tensors that `load_checkpoint` passes over."""
    weights = {} if model is None else saved_tensors(model)
    tensors = {MODEL_PREFIX + name: tensor for name, tensor in weights.items()}
    tensors.update(more, random=random.generator)
    optimizers = {
        key: _without_tensors(opt.__saved_state__(its_model), f"optimizer/{key}".rstrip("/"), tensors)
        for key, opt, its_model in _paired("optimizer", optimizer, model)
    }
    accumulators = {
        key: _without_tensors(each.__saved_state__(its_model), f"accumulator/{key}".rstrip("/"), tensors)
        for key, each, its_model in _paired("accumulator", accumulator, model)
    }
    if model is not None and optimizers:
        _warn_of_lost_micro_batches(model, accumulator)
    state = {
        "model": model is not None,
        "optimizers": optimizers,
        "loaders": {key: _position(each, key, tensors) for key, each in _by_key("loader", loader).items()},
        "schedule": None if schedule is None else ScheduleState(schedule).export(),
        "extra": _as_json("extra", extra),
    }
    if accumulators:
        state["accumulators"] = accumulators
    tensor_files.write(path, "checkpoint", tensors, {"minigrad.state": json.dumps(state)})


def _warn_of_lost_micro_batches(model: Model, accumulator: Accumulators) -> None:
    given = _by_key("accumulator", accumulator).values()
    if any(each not in given for each in half_filled_accumulators(model)):
        warn(
            "A GradientsAccumulator holds gradients of this model, which a resumed run would lose. "
            "Pass it as accumulator= to save_checkpoint and load_checkpoint, or save right after a step."
        )


def _position(loader: DataLoader, key: str, tensors: dict[str, Tensor]) -> Any:
    """A sampler's indices become a tensor, since there may be more of them than a header can hold."""
    state = loader.state_dict()
    if isinstance(state.get("key"), list):
        state = state | {"key": Tensor(np.array(state["key"], np.int64))}
    return _without_tensors(state, f"loader/{key}".rstrip("/"), tensors)


def load_checkpoint(
    path: File,
    *,
    model: Model | None = None,
    optimizer: Optimizers = None,
    loader: Loaders = None,
    schedule: Callable[[int], float] | None = None,
    random_state: bool = True,
    accumulator: Accumulators = None,
) -> Any:
    """Restore what is given, and the random state unless told not to. Returns the `extra` that was saved.

    If the file is damaged or anything does not fit, this raises `CheckpointError` and changes nothing.
    """
    checked = check_checkpoint(path, model, optimizer, loader, schedule, accumulator)
    reseed = [partial(random.generator.assign, checked.tensors["random"])] if random_state else []
    to_the_end([*checked.commits, *reseed])
    return checked.extra


class Checked(NamedTuple):
    """A checkpoint that fits. Calling its `commits` loads it, and cannot fail."""

    commits: list[Callable[[], object]]
    tensors: dict[str, Tensor]
    extra: Any
    checksum: str


def check_checkpoint(
    path: File,
    model: Model | None,
    optimizer: Optimizers,
    loader: Loaders,
    schedule: Callable[[int], float] | None,
    accumulator: Accumulators = None,
) -> Checked:
    """The half of `load_checkpoint` that can fail. It changes nothing."""
    pairs, loaders = _paired("optimizer", optimizer, model), _by_key("loader", loader)
    accumulators = _paired("accumulator", accumulator, model)
    kind, tensors, metadata = tensor_files.read(path)
    if kind != "checkpoint":
        raise CheckpointError(
            f"{tensor_files.describe(path)} holds only weights.", "Load it with model.load_weights(path)."
        )
    context = f"Cannot load {tensor_files.describe(path)}."
    state = _read_state(metadata, tensors, context)
    commits: list[Callable[[], object]] = []
    problems: list[str] = []

    def check(what: str, saved: Any, prepare: Callable[..., Callable[[], None]], *arguments: Any) -> None:
        try:
            if saved is None:
                raise StateMismatchError([f"it was saved without {what}"])
            commits.append(prepare(*arguments, saved))
        except StateMismatchError as error:
            problems.extend(error.problems)

    if model is not None:
        check("a model", tensors if state["model"] else None, _prepare_model, model)
    for key, opt, its_model in pairs:
        saved = state["optimizers"].get(key)
        check(_name("optimizer", key, state["optimizers"]), saved, opt.__prepare_load__, its_model)
    for key, each, its_model in accumulators:
        saved = state["accumulators"].get(key)
        check(_name("accumulator", key, state["accumulators"]), saved, each.__prepare_load__, its_model)
    if pairs and not accumulators and any(map(_has_sums, state["accumulators"].values())):
        problems.append("it was saved between two steps, with gradients in an accumulator: pass accumulator= too")
    for key, each in loaders.items():
        saved = trees.map(lambda x: x.tolist() if isinstance(x, Tensor) else x, state["loaders"].get(key))
        check(_name("loader", key, state["loaders"]), saved, each.__prepare_load__)
    if schedule is not None:
        check("a schedule", state["schedule"], ScheduleState(schedule).prepare_load)
    if problems:
        raise CheckpointError(StateMismatchError(problems).problem, context=context)
    return Checked(commits, tensors, state["extra"], metadata["minigrad.sha256"])


def _has_sums(accumulator: Any) -> bool:
    return isinstance(accumulator, dict) and bool(accumulator.get("sums"))


def _read_state(metadata: Mapping[str, str], tensors: Mapping[str, Tensor], context: str) -> dict[str, Any]:
    """The file's JSON, with tensors in place of their names. A checksum shows only that nothing changed since."""

    def require(holds: object, problem: str) -> None:
        if not holds:
            raise CheckpointError(
                f"It is not a whole checkpoint: {problem}.", "Save it again, or use an earlier copy.", context
            )

    def resolve(value: Any) -> Any:
        require(not _is_reference(value) or value["$tensor"] in tensors, "a tensor that its state names is missing")
        return tensors[value["$tensor"]] if _is_reference(value) else value

    try:
        state = json.loads(metadata.get("minigrad.state", ""))
        require(isinstance(state, dict), "its state is not a JSON object")
        state.setdefault("accumulators", {})  # it is written only if there are some
        for key, kind in _PARTS.items():
            require(key in state and isinstance(state[key], kind), f"its state has no valid '{key}'")
        parts = {key: trees.map(resolve, state[key], is_leaf=_is_reference) for key in _PARTS_WITH_TENSORS}
    except CheckpointError:
        raise
    except (ValueError, RecursionError):
        require(False, "its state is missing, or is not JSON")
    require("random" in tensors, "it has no random state")
    for name, axes in (("random", 0), ("random.ranks", 1)):
        found = tensors.get(name)
        require(found is None or (found.dtype == "uint64" and found.ndim == axes), f"its '{name}' is not valid")
    return state | parts


def _prepare_model(model: Model, tensors: dict[str, Tensor]) -> Callable[[], None]:
    # From a dict of networks, some may be loaded and the others left out.
    wanted = tuple(f"{MODEL_PREFIX}{key}." for key in model) if isinstance(model, Mapping) else MODEL_PREFIX
    values = {name.removeprefix(MODEL_PREFIX): t for name, t in tensors.items() if f"{name}.".startswith(wanted)}
    targets = saved_tensors(model)
    problems = [
        f"'{path}' was saved as {values[path].dtype}, but is {target.dtype}: use .astype, or load_weights, which casts"
        for path, target in targets.items()
        if path in values and values[path].dtype != target.dtype
    ]
    return prepare_load(targets, values, strict=True, problems=problems)[0]


def _by_key(name: str, value: Any) -> dict[str, Any]:
    """One thing or a dict of them, as a dict. A single one has the key ''."""
    found = {} if value is None else dict(value) if isinstance(value, Mapping) else {"": value}
    for key, item in found.items():
        if not isinstance(key, str) or not hasattr(item, "__prepare_load__"):
            raise TypeError(f"{name}= takes a minigrad {name}, or a dict of them by name, not {type(item).__name__}.")
    return found


def _paired(name: str, given: Optimizers, model: Model | None) -> list[tuple[str, Any, Any]]:
    """Each optimizer or accumulator, with its key and with the model whose paths name its state."""
    found = _by_key(name, given)
    for each in found.values():
        if isinstance(each, GradientsAccumulator) != (name == "accumulator"):
            raise TypeError(f"{name}= takes a minigrad {name}, or a dict of them by name, not {type(each).__name__}.")
    if found and model is None:
        raise TypeError(f"An {name}'s state is stored by the paths in its model, so pass model= too.")
    if not isinstance(given, Mapping):
        return [(key, each, model) for key, each in found.items()]
    if not isinstance(model, Mapping) or not found.keys() <= model.keys():
        raise ValueError(f"{name}= has the keys {list(found)}, so model= must be a dict that has them too.")
    return [(key, each, model[key]) for key, each in found.items()]


def _name(kind: str, key: str, saved: Mapping[str, Any]) -> str:
    others = f" (it has {', '.join(repr(name) if name else 'a single one' for name in saved)})" if saved else ""
    return (f"the {kind} '{key}'" if key else f"a single {kind}" if saved else f"the {kind}") + others


def _without_tensors(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Move the tensors in nested dicts and lists to `tensors`, and leave their names behind."""
    if isinstance(value, Tensor):
        while name in tensors:  # users' keys may hold slashes
            name += "'"
        tensors[name] = value
        return {"$tensor": name}
    if (level := trees.split(value)) is None:
        return value
    shell, children = level
    return trees.join(shell, [_without_tensors(x, f"{name}/{key}", tensors) for key, x in zip(shell.keys, children)])


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("$tensor"), str)


def _as_json(name: str, value: Any, depth: int = 0) -> Any:
    """`value` as plain JSON data, or an error that says which part is not."""
    if depth > 100:
        raise ValueError("extra is nested more than 100 deep, or contains itself.")
    if isinstance(value, (np.integer, np.floating, np.bool_)):
        return value.item()
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [_as_json(f"{name}[{i}]", item, depth + 1) for i, item in enumerate(value)]
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"{name} has the key {odd[0]!r}, but JSON keys are strings. Use str(key).")
        return {key: _as_json(f"{name}[{key!r}]", item, depth + 1) for key, item in value.items()}
    cure = "Use .item() or .tolist()." if hasattr(value, "tolist") else "Use numbers, strings, lists and dicts."
    raise TypeError(f"{name} is a {type(value).__name__}, which is not JSON data. {cure}")
