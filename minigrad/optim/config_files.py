"""Configs as versioned JSON, read the way that people save and edit it."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Collection
from typing import Any, Self

from minigrad.core.system import IN_A_BROWSER
from minigrad.files.atomic import FilePath, replacing
from minigrad.optim.validation import ConfigError, Range, brief, check_whole, suggest

VERSION = 1
MAX_BYTES = 1_000_000
MAX_DEPTH = 16

# What people type that JSON does not allow, by the text from the fault on.
_SLIPS = {
    r"(,\s*)?[}\]]": "JSON allows no comma before a closing bracket, and no empty value",
    r"//|/\*|#": "JSON has no comments",
    "```": "Remove the lines of backticks, which are Markdown's",
    r"True|False|None": "Write true, false and null",
    "['\u2018\u2019\u201c\u201d]": 'Use straight double quotes: "',
    r"[.+]\d|\.\D": "Write a number as in 0.5 or 1e-3",
    r"\d": "Write a number as in 0.5, with a point and not a comma",
    "\u00a0": "That is a non-breaking space",
}


class JsonConfig:
    """`save`, `load`, `load_binary` and `str`, for a class that converts to and from JSON data."""

    __slots__ = ()

    def _to_json(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _from_json(cls, data: Any) -> Self:
        raise NotImplementedError

    @classmethod
    def _kind(cls) -> str:
        return cls.__name__

    @classmethod
    def _own_part(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data

    @classmethod
    def _class_for(cls, kind: Any, data: dict[str, Any]) -> type[Self]:
        if kind is not None and plain_kind(kind) != plain_kind(cls._kind()):
            raise ConfigError(
                f"kind is {brief(kind)}, but {cls._kind()} was asked for.", "OptimizerConfig.load takes any rule."
            )
        return cls

    @classmethod
    def _from_tagged_json(cls, data: dict[str, Any]) -> Self:
        kind = data.pop("kind", None)
        if not isinstance(kind, str | None):
            raise ConfigError(f"kind must be a string, not {brief(kind)}.")
        return cls._class_for(kind, data)._from_json(data)

    def __str__(self) -> str:
        fields = self._to_json()
        for name, value in fields.items():
            if name in ("kind", "version"):
                raise ConfigError(f"Cannot save a field called '{name}', since the file has its own.", "Rename it.")
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError):
                raise ConfigError(f"Cannot save {self._kind()}.{name}: {brief(value)} is not JSON data.") from None
        return json.dumps({"kind": self._kind(), "version": VERSION, **fields}, indent=2)

    def save(self, path: FilePath) -> None:
        """Write the config as JSON, atomically."""
        text = str(self)
        with replacing(path) as draft, open(draft, "w", encoding="utf-8") as file:
            file.write(text + "\n")

    @classmethod
    def load(cls, path: FilePath, *, key: str | None = None) -> Self:
        """Read a JSON file, or only what it has under `key`. Fields that it leaves out take their defaults."""
        with open(os.path.expanduser(path), "rb") as file:
            return cls._load(file.read(MAX_BYTES + 1), f"'{os.fspath(path)}'", key)

    @classmethod
    def load_binary(cls, data: bytes, *, key: str | None = None) -> Self:
        """As `load`, from a file's bytes."""
        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise TypeError(f"load_binary takes bytes, not {type(data).__name__}. Use .encode(), or load(path).")
        return cls._load(bytes(data[: MAX_BYTES + 1]), "these bytes", key)

    @classmethod
    def _load(cls, content: bytes, source: str, key: str | None) -> Self:
        try:
            data = cls._own_part(_parse(content)) if key is None else _part(_parse(content), key)
            version = check_whole("version", unquoted(data.pop("version", VERSION)), Range(1))
            if version > VERSION:
                raise ConfigError(f"version is {version}, and this minigrad reads up to {VERSION}.", "Upgrade it.")
            return cls._from_tagged_json(data)
        except ConfigError as error:
            raise ConfigError(error.problem, error.cure, f"Cannot load a config from {source}:") from None


def plain_kind(kind: str) -> str:
    """What is the same in every way to write a kind, as in `RmsPropConfig` and `rms_prop`."""
    return re.sub(r"[\s_-]", "", kind).lower().removesuffix("config")


def unquoted(value: Any) -> Any:
    """A number, flag or null that stands in quotes, as tools that convert YAML write 1e-5. All else as it is."""
    if isinstance(value, list):
        return [unquoted(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", text := value.strip().lower()):
        return float(text)
    return {"true": True, "false": False, "null": None}.get(text, value)


def refuse_unknown_keys(owner: str, data: dict[str, Any], known: Collection[str]) -> None:
    for key in data:
        if key in ("lr", "learning_rate"):
            raise ConfigError(f"{owner} has no field '{key}': the rate is passed to each step.", "Remove it.")
        if key not in known:
            choices = [*known, *(word for word in ("kind", "version") if word[:2] == key[:2].lower())]
            raise ConfigError(f"{owner} has no field {brief(key)}.", suggest(key, choices))


def _part(data: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(data.get(key), dict):
        parts = [name for name, value in data.items() if isinstance(value, dict)]
        raise ConfigError(f"it has no object under {brief(key)}.", suggest(key, parts) if parts else "Leave out key=.")
    return data[key]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"{brief(key)} is given twice.", "Keep one.")
        found[key] = value
    return found


def _depth(data: Any) -> int:
    if not isinstance(data, (dict, list)):
        return 0
    return 1 + max(map(_depth, data.values() if isinstance(data, dict) else data), default=0)


def _most_open_brackets(content: bytes) -> int:
    """A rough depth, for which nothing has to be parsed."""
    return max(itertools.accumulate((byte in b"[{") - (byte in b"]}") for byte in content), default=0)


def _not_json(error: json.JSONDecodeError) -> ConfigError:
    if not error.doc.strip():
        return ConfigError("it is empty.", "For all the defaults, write {}.")
    line = error.doc.split("\n")[error.lineno - 1][max(0, error.colno - 40) : error.colno + 40].strip()
    slip = next((f"{cure}." for pattern, cure in _SLIPS.items() if re.match(pattern, error.doc[error.pos :])), "")
    return ConfigError(
        f"it is not valid JSON at line {error.lineno}, column {error.colno} ({line!r}): {error.msg}.", slip
    )


def _parse(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        raise ConfigError("it is over 1 MB, which no config is.")
    too_deep = ConfigError(f"it is nested more than {MAX_DEPTH} deep, which no config is.")
    if IN_A_BROWSER and _most_open_brackets(content) > 500:  # there, a stack overflow ends Python for good
        raise too_deep
    try:
        # Python refuses to read very long integers; as floats, they fail the range check by name.
        data = json.loads(
            content, object_pairs_hook=_without_duplicates, parse_int=lambda n: int(n) if len(n) < 20 else float(n)
        )
        is_too_deep = _depth(data) > MAX_DEPTH
    except UnicodeDecodeError:
        raise ConfigError("it is not text in UTF-8 or UTF-16.") from None
    except json.JSONDecodeError as error:
        raise _not_json(error) from None
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise too_deep
    if not isinstance(data, dict):
        raise ConfigError(f"it must be one JSON object, in braces, not {brief(data)}.")
    return data
