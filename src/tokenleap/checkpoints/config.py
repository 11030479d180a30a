"""Typed access to a checkpoint's config or metadata, with errors that name the key."""

import json
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeAlias, TypeVar, get_args, get_origin

from tokenleap.errors import CheckpointError
from tokenleap.files import decode_text

_MAX_COUNT = 1 << 24
_Typed = TypeVar("_Typed")
Whole: TypeAlias = Annotated[int, range(_MAX_COUNT + 1)]  # Unlike a plain `int` field, this count may be 0.


class Config:
    """A key whose value is null counts as absent. A getter without a default requires its key.

    `origin` names the file in errors.
    """

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def count(self, key: str, default: int | None = None, *, low: int = 1, high: int = _MAX_COUNT) -> int:
        """A whole number from `low` to `high`."""
        value = self._required(key, default)
        if type(value) is not int or not low <= value <= high:
            self.refuse(key, f"expected a whole number from {low} to {high}")
        return value

    def counts(self, key: str, default: list[int] | None = None, *, low: int = 0, high: int = _MAX_COUNT) -> list[int]:
        """A list of whole numbers. A single number is read as a list of one."""
        value = self._required(key, default)
        values = value if isinstance(value, list) else [value]
        if not all(type(item) is int and low <= item <= high for item in values):
            self.refuse(key, f"expected whole numbers from {low} to {high}")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number, or the default, which may be 0."""
        value = self._required(key, default)
        if type(value) not in (int, float) or not (0 < value < 1e30 or value == default):
            self.refuse(key, "expected a positive number")
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self._required(key, default)
        if value not in (True, False):
            self.refuse(key, "expected true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None, *, among: Collection[str] | None = None) -> str:
        value = self._required(key, default)
        if not isinstance(value, str):
            self.refuse(key, "expected text")
        if among is not None and value not in among:
            self.refuse(key, f"supported: {', '.join(among)}")
        return value

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        value = self._required(key, default)
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            self.refuse(key, "expected a list of text")
        return value

    def typed(self, kind: type[_Typed]) -> _Typed:
        """Fills a dataclass from the keys that its fields name, and then calls its `check(config)` if it has one.

        An `int` is positive unless it is annotated with a range, and a `Literal` refuses every other value.
        """
        values: dict[str, Any] = {
            field.name: self._as(field.name, field.type)
            for field in fields(kind)  # type: ignore[arg-type]
            if field.name in self or field.default is MISSING
        }
        settings = kind(**values)
        if hasattr(settings, "check"):
            settings.check(self)
        return settings

    def _as(self, key: str, kind: Any) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is Annotated:
            return self.count(key, low=arguments[1].start, high=arguments[1].stop - 1)
        if origin is tuple:
            return tuple(self.counts(key) if arguments[0] is int else self.texts(key))
        if origin is Literal:
            if self._required(key, None) not in arguments:
                self.refuse(key, f"only {' or '.join(map(json.dumps, arguments))} is supported")
            return self.get(key)
        return {int: self.count, float: self.number, bool: self.flag, str: self.text}[kind](key)  # type: ignore[operator]

    def overlaid(self, values: Mapping[str, Any]) -> "Config":
        """A copy in which these values replace its own. A value of None is ignored."""
        return Config(self.values | Config(values, "").values, self.origin)

    def with_defaults(self, values: Mapping[str, Any]) -> "Config":
        """A copy in which these values fill in the absent keys."""
        return Config(values, self.origin).overlaid(self.values)

    def section(self, key: str) -> "Config":
        """A nested object, which is empty if the key is absent."""
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "expected an object")
        return Config(value, self.origin)

    def under(self, prefix: str) -> "Config":
        """The keys that start with `prefix`, without it."""
        return Config({k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}, self.origin)

    def refuse(self, key: str, why: str) -> NoReturn:
        raise CheckpointError(f"{self.origin}: cannot use {key} = {self.get(key)!r:.80} ({why})")

    def _required(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise CheckpointError(f"{self.origin} lacks the setting {key}")
        return value


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        check_not_lfs_pointer(path, data)
        return decode_text(data)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from None


def read_config(path: Path, *, optional: bool = False) -> Config:
    if optional and not path.exists():
        return Config({}, str(path))
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} should hold a JSON object")
    return Config(values, str(path))


def check_not_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")
