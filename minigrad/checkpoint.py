"""Checkpoints: one file with all that a training run needs in order to resume, and go on bit for bit the same.

A checkpoint is a safetensors file (see `files/tensor_files.py`). The model's weights and the random state are stored as
named tensors. Each optimizer, data loader and accumulator gives its state as nested dicts and lists. The tensors in
that state are stored by name too, and the rest becomes JSON in the file's metadata, with a reference for each tensor:

    {"m": <a tensor>}  becomes  {"m": {"$tensor": "optimizer/parameters/0.weight/state/m"}}

Loading has two phases, so that a failed load changes nothing. `check_checkpoint` asks each part to check its saved
state and to return a "commit" function, which loads that state and cannot fail. Only if every part fits are the commit
functions called. `docs/checkpoints.md` describes the format in full.
"""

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
from minigrad.files.loading import SavedState, StateDict, prepare_load
from minigrad.files.tensor_files import File
from minigrad.files.weights import MODEL_PREFIX
from minigrad.ops.writes import run_uninterrupted
from minigrad.optim.accumulator import GradientsAccumulator, half_filled_accumulators
from minigrad.optim.schedule_state import ScheduleState


class _Optimizer(Protocol):
    """What a checkpoint needs of an optimizer or an accumulator. Their state is saved by its paths in `model`.

    `__saved_state__` returns the state. `__prepare_load__` checks a saved state, and returns its commit function.
    """

    def __saved_state__(self, model: Model) -> StateDict: ...
    def __prepare_load__(self, model: Model, state: SavedState, /) -> Callable[[], None]: ...


# Each of these arguments is one object, or a dict of them by name.
Optimizers: TypeAlias = _Optimizer | Mapping[str, _Optimizer] | None
Loaders: TypeAlias = DataLoader | Mapping[str, DataLoader] | None
Accumulators: TypeAlias = GradientsAccumulator | Mapping[str, GradientsAccumulator] | None

# The parts of a checkpoint's JSON that may refer to tensors, and then all of its parts, each with its type.
_PARTS_WITH_TENSORS = ("optimizers", "loaders", "accumulators")
_PARTS: dict[str, Any] = {
    "model": bool,
    **dict.fromkeys(_PARTS_WITH_TENSORS, dict),
    "schedule": list | None,
    "extra": object,
}
_MAX_EXTRA_DEPTH = 100  # an `extra` that is nested more deeply probably contains itself


def save_checkpoint(
    path: File,
    *,
    model: Model | None = None,
    optimizer: Optimizers = None,
    loader: Loaders = None,
    schedule: Callable[[int], float] | None = None,
    extra: object = None,
    accumulator: Accumulators = None,
) -> None:
    """Save a training run to one safetensors file, from which `mg.load_checkpoint` can resume it exactly.

    The state of minigrad's random generator is always saved. Hyperparameters and the model's architecture are not,
    since your code sets those. A path is replaced atomically, so a crash leaves any earlier file whole.

    Args:
        path: A path, or a binary file object.
        model: The model, whose parameters and buffers are saved. For several networks, as in a GAN, a dict of them.
        optimizer: The model's optimizer. For several, a dict whose keys are also keys of `model`.
        loader: A `mg.data.DataLoader`, or a dict of them. Its position in the data is saved.
        schedule: Needed only for a `reduce_on_plateau` schedule that the optimizer does not get directly, such as one
            that is wrapped in a function of your own.
        extra: Any JSON data, such as the best loss so far. `mg.load_checkpoint` returns it.
        accumulator: An `optim.GradientsAccumulator`, which holds the gradients of the micro-batches since the last
            step. For several, a dict as for `optimizer`.

    Examples:
        >>> import io
        >>> model, opt, file = nn.Linear(2, 1), optim.AdamConfig().init(), io.BytesIO()
        >>> _ = opt.step(0.1, model, model(mg.ones(2)).sum().backward())
        >>> mg.save_checkpoint(file, model=model, optimizer=opt, extra={"epoch": 3})

        A new process builds the same model and optimizer, and loads into them:

        >>> model, opt = nn.Linear(2, 1), optim.AdamConfig().init()
        >>> mg.load_checkpoint(io.BytesIO(file.getvalue()), model=model, optimizer=opt)
        {'epoch': 3}
        >>> opt.step_count
        1
    """
    write_checkpoint(path, model, optimizer, loader, schedule, extra, {}, accumulator)


def write_checkpoint(
    path: File,
    model: Model | None,
    optimizer: Optimizers,
    loader: Loaders,
    schedule: Callable[[int], float] | None,
    extra: object,
    more: Mapping[str, Tensor],
    accumulator: Accumulators = None,
) -> None:
    """Do as `save_checkpoint` does, and also store the tensors in `more`, which `load_checkpoint` does not load.

    Parallel training uses `more` for the random state of each process.
    """
    weights = {} if model is None else saved_tensors(model)
    tensors = {MODEL_PREFIX + name: tensor for name, tensor in weights.items()}
    tensors.update(more, random=random.generator)
    optimizers = {
        key: _without_tensors(opt.__saved_state__(its_model), f"optimizer/{key}".rstrip("/"), tensors)
        for key, opt, its_model in _with_models("optimizer", optimizer, model)
    }
    accumulators = {
        key: _without_tensors(each.__saved_state__(its_model), f"accumulator/{key}".rstrip("/"), tensors)
        for key, each, its_model in _with_models("accumulator", accumulator, model)
    }
    if model is not None and optimizers:
        _warn_of_lost_micro_batches(model, accumulator)
    state = {
        "model": model is not None,
        "optimizers": optimizers,
        "loaders": {key: _loader_state(each, key, tensors) for key, each in _by_key("loader", loader).items()},
        "schedule": None if schedule is None else ScheduleState(schedule).export(),
        "extra": _as_json("extra", extra),
    }
    if accumulators:
        state["accumulators"] = accumulators
    tensor_files.write(path, "checkpoint", tensors, {"minigrad.state": json.dumps(state)})


def _warn_of_lost_micro_batches(model: Model, accumulator: Accumulators) -> None:
    """Warn if some accumulator that is not being saved holds gradients of `model`."""
    given = _by_key("accumulator", accumulator).values()
    if any(each not in given for each in half_filled_accumulators(model)):
        warn(
            "A GradientsAccumulator holds gradients of this model, which a resumed run would lose. "
            "Pass it as accumulator= to save_checkpoint and load_checkpoint, or save right after a step."
        )


def _loader_state(loader: DataLoader, key: str, tensors: dict[str, Tensor]) -> object:
    """Return a loader's state as JSON data, and add the tensors in it to `tensors`."""
    state = loader.state_dict()
    # With a sampler, "key" is the list of all its indices. The JSON goes into the file's header, whose size is
    # limited, so that list becomes a tensor.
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
    """Load a file from `mg.save_checkpoint` into the objects that are given, and return the `extra` saved with it.

    If the file is damaged or anything does not fit, this raises `mg.CheckpointError` and changes nothing.

    Args:
        path: A path, or a binary file object.
        model: The model to load into. If a dict of models was saved, a dict with some or all of its keys.
        optimizer: The model's optimizer, or a dict of them, with the same class of config as when it was saved.
        loader: A `mg.data.DataLoader`, or a dict of them. Its next loop finishes the pass that was under way.
        schedule: The schedule, if one was passed to `mg.save_checkpoint`.
        random_state: Whether to restore the state of minigrad's random generator too.
        accumulator: An `optim.GradientsAccumulator`, or a dict of them. It must be given along with `optimizer` if the
            file holds accumulated gradients.
    """
    checked = check_checkpoint(path, model, optimizer, loader, schedule, accumulator)
    commits = list(checked.commits)
    if random_state:
        commits.append(partial(random.generator.assign, checked.tensors["random"]))
    run_uninterrupted(commits)  # this holds back Ctrl-C until every part has been loaded
    return checked.extra


class CheckedCheckpoint(NamedTuple):
    """A checkpoint that has been read, and found to fit the objects that it is to be loaded into."""

    commits: list[Callable[[], object]]  # calling all of these loads it, and cannot fail
    tensors: dict[str, Tensor]  # all of the file's tensors, by name
    extra: Any
    checksum: str  # parallel processes compare this, to be sure that they have read the same file


def check_checkpoint(
    path: File,
    model: Model | None,
    optimizer: Optimizers,
    loader: Loaders,
    schedule: Callable[[int], float] | None,
    accumulator: Accumulators = None,
) -> CheckedCheckpoint:
    """Do the phase of `load_checkpoint` that can fail: read the file, and check each part. This changes nothing."""
    optimizers = _with_models("optimizer", optimizer, model)
    loaders = _by_key("loader", loader)
    accumulators = _with_models("accumulator", accumulator, model)
    kind, tensors, metadata = tensor_files.read(path)
    if kind != "checkpoint":
        raise CheckpointError(
            f"{tensor_files.describe(path)} holds only weights.", "Load it with model.load_weights(path)."
        )
    context = f"Cannot load {tensor_files.describe(path)}."
    state = _read_state(metadata, tensors, context)
    commits: list[Callable[[], object]] = []
    problems: list[str] = []

    def check(what: str, saved: object, prepare: Callable[..., Callable[[], None]], *arguments: object) -> None:
        """Keep the commit function from `prepare(*arguments, saved)`, or else note the problems for one joint error."""
        try:
            if saved is None:
                raise StateMismatchError([f"it was saved without {what}"])
            commits.append(prepare(*arguments, saved))
        except StateMismatchError as error:
            problems.extend(error.problems)

    if model is not None:
        check("a model", tensors if state["model"] else None, _prepare_model, model)
    for key, opt, its_model in optimizers:
        saved = state["optimizers"].get(key)
        check(_describe_part("optimizer", key, state["optimizers"]), saved, opt.__prepare_load__, its_model)
    for key, each, its_model in accumulators:
        saved = state["accumulators"].get(key)
        check(_describe_part("accumulator", key, state["accumulators"]), saved, each.__prepare_load__, its_model)
    if optimizers and not accumulators and any(map(_has_sums, state["accumulators"].values())):
        problems.append("it was saved between two steps, with gradients in an accumulator: pass accumulator= too")
    for key, each in loaders.items():
        # This undoes `_loader_state`, which saved a sampler's indices as a tensor.
        saved = trees.map(lambda x: x.tolist() if isinstance(x, Tensor) else x, state["loaders"].get(key))
        check(_describe_part("loader", key, state["loaders"]), saved, each.__prepare_load__)
    if schedule is not None:
        check("a schedule", state["schedule"], ScheduleState(schedule).prepare_load)
    if problems:
        raise CheckpointError(StateMismatchError(problems).problem, context=context)
    return CheckedCheckpoint(commits, tensors, state["extra"], metadata["minigrad.sha256"])


def _has_sums(accumulator: object) -> bool:
    """Return whether an accumulator's saved state holds any gradients."""
    return isinstance(accumulator, dict) and bool(accumulator.get("sums"))


def _read_state(metadata: Mapping[str, str], tensors: Mapping[str, Tensor], context: str) -> dict[str, Any]:
    """Return the file's JSON, with each reference replaced by its tensor.

    The structure is checked although the checksum matched, since that shows only that the file is as it was written.
    """

    def require(holds: object, problem: str) -> None:
        if not holds:
            raise CheckpointError(
                f"It is not a whole checkpoint: {problem}.", "Save it again, or use an earlier copy.", context
            )

    def resolve(value: Any) -> Any:
        if not _is_reference(value):
            return value
        require(value["$tensor"] in tensors, "a tensor that its state names is missing")
        return tensors[value["$tensor"]]

    try:
        state = json.loads(metadata.get("minigrad.state", ""))
        require(isinstance(state, dict), "its state is not a JSON object")
        state.setdefault("accumulators", {})  # this part is written only if there are accumulators
        for key, kind in _PARTS.items():
            require(key in state and isinstance(state[key], kind), f"its state has no valid '{key}'")
        parts = {key: trees.map(resolve, state[key], is_leaf=_is_reference) for key in _PARTS_WITH_TENSORS}
    except CheckpointError:  # it is a ValueError too, and must not be reworded by the next clause
        raise
    except (ValueError, RecursionError):
        require(False, "its state is missing, or is not JSON")
    require("random" in tensors, "it has no random state")
    # A checkpoint from parallel training also has "random.ranks", with the random state of each process.
    for name, axes in (("random", 0), ("random.ranks", 1)):
        found = tensors.get(name)
        require(found is None or (found.dtype == "uint64" and found.ndim == axes), f"its '{name}' is not valid")
    return state | parts


def _prepare_model(model: Model, tensors: dict[str, Tensor]) -> Callable[[], None]:
    """Check the file's weights against the model, dtypes included, and return the function that loads them."""
    # From a dict of networks, some may be loaded and the others left out.
    wanted = tuple(f"{MODEL_PREFIX}{key}." for key in model) if isinstance(model, Mapping) else MODEL_PREFIX
    # The dot added to each name lets it match when an entry of the dict is a bare tensor, as in "model/scale".
    values = {name.removeprefix(MODEL_PREFIX): x for name, x in tensors.items() if f"{name}.".startswith(wanted)}
    targets = saved_tensors(model)
    problems = [
        f"'{path}' was saved as {values[path].dtype}, but is {target.dtype}: use .astype, or load_weights, which casts"
        for path, target in targets.items()
        if path in values and values[path].dtype != target.dtype
    ]
    commit, _ = prepare_load(targets, values, strict=True, problems=problems)
    return commit


def _by_key(name: str, value: object) -> dict[str, Any]:
    """Return the argument called `name` as a dict. None gives an empty dict, and a single object gets the key ''."""
    if value is None:
        return {}
    found = dict(value) if isinstance(value, Mapping) else {"": value}
    for key, item in found.items():
        if not isinstance(key, str) or not hasattr(item, "__prepare_load__"):
            raise TypeError(f"{name}= takes a minigrad {name}, or a dict of them by name, not {type(item).__name__}.")
    return found


def _with_models(name: str, given: Optimizers, model: Model | None) -> list[tuple[str, Any, Model | None]]:
    """Return `(key, object, its model)` for each optimizer or accumulator in the argument called `name`."""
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


def _describe_part(kind: str, key: str, saved: Mapping[str, object]) -> str:
    """Name a part for the error that the file lacks it, as in "the optimizer 'gen' (it has 'critic')".

    `saved` holds the parts of that kind that the file does have, by key.
    """
    if key:
        description = f"the {kind} '{key}'"
    else:
        description = f"a single {kind}" if saved else f"the {kind}"
    if saved:
        others = ", ".join(repr(other) if other else "a single one" for other in saved)
        description += f" (it has {others})"
    return description


def _without_tensors(value: object, name: str, tensors: dict[str, Tensor]) -> object:
    """Return nested dicts and lists with a reference in place of each tensor, and add those tensors to `tensors`.

    A tensor's name is `name`, followed by the keys that lead to the tensor, joined with slashes.
    """
    if isinstance(value, Tensor):
        # A user's keys may contain slashes, so two tensors can arrive at the same name.
        while name in tensors:
            name += "'"
        tensors[name] = value
        return {"$tensor": name}
    level = trees.split(value)
    if level is None:  # it is no container
        return value
    container, children = level
    return trees.join(
        container, [_without_tensors(x, f"{name}/{key}", tensors) for key, x in zip(container.keys, children)]
    )


def _is_reference(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("$tensor"), str)


def _as_json(name: str, value: object, depth: int = 0) -> object:
    """Return `value` as plain JSON data, or raise an error that names the part of it which is not."""
    if depth > _MAX_EXTRA_DEPTH:
        raise ValueError(f"extra is nested more than {_MAX_EXTRA_DEPTH} deep, or contains itself.")
    if isinstance(value, (np.integer, np.floating, np.bool_)):
        return value.item()
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [_as_json(f"{name}[{i}]", item, depth + 1) for i, item in enumerate(value)]
    if isinstance(value, dict):
        if bad_keys := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"{name} has the key {bad_keys[0]!r}, but JSON keys are strings. Use str(key).")
        return {key: _as_json(f"{name}[{key!r}]", item, depth + 1) for key, item in value.items()}
    remedy = "Use .item() or .tolist()." if hasattr(value, "tolist") else "Use numbers, strings, lists and dicts."
    raise TypeError(f"{name} is a {type(value).__name__}, which is not JSON data. {remedy}")
