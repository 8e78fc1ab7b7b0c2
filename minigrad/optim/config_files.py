"""Saving and loading configs as JSON. Optimizer configs get `save` and `load` by inheriting from `JsonConfig`.

A file holds the config's fields, the "version" of the format, and the "kind", which is the name of the config's class:

    {"kind": "SGDConfig", "version": 1, "momentum": 0.9}

People edit these files by hand. So the reader accepts harmless differences, such as a number in quotes or a field left
out, and explains the mistakes that it cannot accept.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Collection
from typing import Any, Self, TypeAlias

from minigrad.core.system import IN_A_BROWSER
from minigrad.files.atomic import FilePath, replacing
from minigrad.optim.validation import ConfigError, Range, brief, check_whole, suggest

JsonObject: TypeAlias = dict[str, Any]  # a `{...}` of a config file, whose values may be any JSON data

VERSION = 1  # of the file format
# No real config is larger or more deeply nested than this, so such a file is refused.
MAX_BYTES = 1_000_000
MAX_DEPTH = 16
_MAX_BRACKETS_IN_A_BROWSER = 500  # the most brackets open at once that the JSON parser is given there
_LONGEST_INTEGER = 19  # characters; a longer integer is read as a float
_ERROR_CONTEXT = 40  # the characters to quote on each side of a syntax error

# Advice on things that people type and JSON forbids. Each pattern is tried on the text from the syntax error onwards.
_COMMON_MISTAKES = {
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
    """Gives a config `save`, `load` and `load_binary`, and makes `str(config)` its JSON.

    A subclass defines `_to_json` and `_from_json`. It may also override `_kind`, `_find_own_section` and `_class_for`.
    """

    __slots__ = ()

    def _to_json(self) -> JsonObject:
        """Return the fields as JSON data, without the kind and the version."""
        raise NotImplementedError

    @classmethod
    def _from_json(cls, data: JsonObject) -> Self:
        """Return the config that `data` describes. This is the inverse of `_to_json`."""
        raise NotImplementedError

    @classmethod
    def _kind(cls) -> str:
        """Return the name that stands for this class in a file."""
        return cls.__name__

    @classmethod
    def _find_own_section(cls, data: JsonObject) -> JsonObject:
        """Return the part of a file's data that describes this config. By default that is all of it."""
        return data

    @classmethod
    def _class_for(cls, kind: str | None, data: JsonObject) -> type[Self]:
        """Return the class to load `data` as, or raise if the file's `kind` is that of another class."""
        if kind is not None and normalised_kind(kind) != normalised_kind(cls._kind()):
            raise ConfigError(
                f"kind is {brief(kind)}, but {cls._kind()} was asked for.", "OptimizerConfig.load takes any kind."
            )
        return cls

    @classmethod
    def _from_tagged_json(cls, data: JsonObject) -> Self:
        """Return the config for `data` that may still have its "kind", which this removes."""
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
        """Write the config to a JSON file. If the write fails, any earlier file at `path` is left whole."""
        text = str(self)
        with replacing(path) as draft, open(draft, "w", encoding="utf-8") as file:
            file.write(text + "\n")

    @classmethod
    def load(cls, path: FilePath, *, key: str | None = None) -> Self:
        """Read a config from a JSON file. Fields that the file leaves out take their defaults.

        Args:
            path: The file.
            key: If the file holds several things, the top-level key under which this config lies.
        """
        with open(os.path.expanduser(path), "rb") as file:
            return cls._load(file.read(MAX_BYTES + 1), f"'{os.fspath(path)}'", key)

    @classmethod
    def load_binary(cls, data: bytes, *, key: str | None = None) -> Self:
        """Read a config from the bytes of a JSON file, in the same way as `load` reads it from a path."""
        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise TypeError(f"load_binary takes bytes, not {type(data).__name__}. Use .encode(), or load(path).")
        return cls._load(bytes(data[: MAX_BYTES + 1]), "these bytes", key)

    @classmethod
    def _load(cls, content: bytes, source: str, key: str | None) -> Self:
        """Return the config in `content`. An error calls the content `source`."""
        try:
            whole = _parse(content)
            data = cls._find_own_section(whole) if key is None else _section_under(whole, key)
            version = check_whole("version", unquoted(data.pop("version", VERSION)), Range(1))
            if version > VERSION:
                raise ConfigError(f"version is {version}, and this minigrad reads up to {VERSION}.", "Upgrade it.")
            return cls._from_tagged_json(data)
        except ConfigError as error:
            raise ConfigError(error.problem, error.cure, f"Cannot load a config from {source}:") from None


def normalised_kind(kind: str) -> str:
    """Return a kind without what varies between its spellings: "RmsPropConfig" and "rms_prop" both give "rmsprop"."""
    return re.sub(r"[\s_-]", "", kind).lower().removesuffix("config")


def unquoted(value: object) -> Any:
    """Return the number, boolean or None that a string spells, and any other value as it is. Lists are done by item.

    Tools that convert YAML to JSON write a number such as 1e-5 in quotes.
    """
    if isinstance(value, list):
        return [unquoted(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", text):
        return float(text)
    return {"true": True, "false": False, "null": None}.get(text, value)


def refuse_unknown_keys(owner: str, data: JsonObject, known: Collection[str]) -> None:
    """Raise, with a suggestion, if `data` has a key that is not in `known`. The error calls the config `owner`."""
    for key in data:
        if key in ("lr", "learning_rate"):
            raise ConfigError(f"{owner} has no field '{key}': the rate is passed to each step.", "Remove it.")
        if key not in known:
            # "kind" and "version" are no fields, so they are offered only for a key that starts as they do.
            choices = [*known, *(word for word in ("kind", "version") if word[:2] == key[:2].lower())]
            raise ConfigError(f"{owner} has no field {brief(key)}.", suggest(key, choices))


def _section_under(data: JsonObject, key: str) -> JsonObject:
    if not isinstance(data.get(key), dict):
        parts = [name for name, value in data.items() if isinstance(value, dict)]
        raise ConfigError(f"it has no object under {brief(key)}.", suggest(key, parts) if parts else "Leave out key=.")
    return data[key]


def _without_duplicates(pairs: list[tuple[str, object]]) -> JsonObject:
    """Return a JSON object's pairs as a dict. Raise for a repeated key, of which `json` would keep the last value."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"{brief(key)} is given twice.", "Keep one.")
        found[key] = value
    return found


def _depth(data: object) -> int:
    """Return how many levels of dicts and lists are nested in `data`."""
    if not isinstance(data, (dict, list)):
        return 0
    return 1 + max(map(_depth, data.values() if isinstance(data, dict) else data), default=0)


def _most_open_brackets(content: bytes) -> int:
    """Return the most brackets that are open at once. It estimates the depth of nesting without parsing."""
    return max(itertools.accumulate((byte in b"[{") - (byte in b"]}") for byte in content), default=0)


def _not_json(error: json.JSONDecodeError) -> ConfigError:
    """Return an error that quotes the text around a syntax error, with advice if the mistake is a common one."""
    if not error.doc.strip():
        return ConfigError("it is empty.", "For all the defaults, write {}.")
    line = error.doc.split("\n")[error.lineno - 1]
    excerpt = line[max(0, error.colno - _ERROR_CONTEXT) : error.colno + _ERROR_CONTEXT].strip()
    problem = f"it is not valid JSON at line {error.lineno}, column {error.colno} ({excerpt!r}): {error.msg}."
    for pattern, advice in _COMMON_MISTAKES.items():
        if re.match(pattern, error.doc[error.pos :]):
            return ConfigError(problem, f"{advice}.")
    return ConfigError(problem)


def _parse_integer(digits: str) -> int | float:
    """Read a very long integer as a float. `int` might refuse it, but a float fails a check that names the field."""
    return int(digits) if len(digits) <= _LONGEST_INTEGER else float(digits)


def _parse(content: bytes) -> JsonObject:
    """Return the JSON object in `content`, or raise a `ConfigError` that says what is wrong with it."""
    if len(content) > MAX_BYTES:
        raise ConfigError("it is over 1 MB, which no config is.")
    too_deep = ConfigError(f"it is nested more than {MAX_DEPTH} deep, which no config is.")
    # In a browser, a stack overflow in the parser ends Python for good, and cannot be caught as a RecursionError.
    if IN_A_BROWSER and _most_open_brackets(content) > _MAX_BRACKETS_IN_A_BROWSER:
        raise too_deep
    try:
        data = json.loads(content, object_pairs_hook=_without_duplicates, parse_int=_parse_integer)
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
