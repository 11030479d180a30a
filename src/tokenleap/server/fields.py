"""Reads a JSON object field by field, so that an error can give the field's path and an unknown field is noticed."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from tokenleap.checks import check_int
from tokenleap.errors import OptionError
from tokenleap.server.errors import ApiError

_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Fields:
    """Reading a field consumes it. A field that is null counts as absent."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'the body'} must be an object, not {value!r:.80}", path or None)
        self._unread = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def path(self, name: str) -> str:
        return self._prefix + name

    def has(self, name: str) -> bool:
        return name in self._unread

    def get(self, name: str, kind: Any, default: Any) -> Any:
        if not self.has(name):
            return default
        value = self._unread.pop(name)
        if not isinstance(value, kind):
            wanted = " or ".join(_KINDS[each] for each in get_args(kind) or [kind])
            raise self.error(name, f"must be {wanted}, not {value!r:.80}")
        return value

    def require(self, name: str, kind: Any) -> Any:
        if not self.has(name):
            raise self.error(name, "is missing")
        return self.get(name, kind, None)

    def integer(self, name: str, low: int, high: int | None = None) -> int | None:
        value = self.get(name, object, None)
        try:
            return None if value is None else check_int(self.path(name), value, low, high)
        except OptionError as error:
            raise ApiError(f"{error!s:.200}", self.path(name)) from None

    def one_of(self, name: str, choices: Collection[str], default: str | None) -> str | None:
        value: str | None = self.get(name, str, default)
        if value != default and value not in choices:
            raise self.error(name, f"must be one of {', '.join(choices)}, not {value!r:.80}")
        return value

    def nested(self, name: str) -> "Fields":
        return Fields(self.get(name, dict, {}), self.path(name))

    def reject_unread(self, ignored: Collection[str] = (), neutral: Mapping[str, object] | None = None) -> None:
        """Raises for any field that has not been read, unless it is `ignored` or has its `neutral` value."""
        for name, value in self._unread.items():
            if name not in ignored and (neutral or {}).get(name) != value:
                path = self.path(name[:80])
                raise ApiError(f"{path} is not supported; remove it", path, code="unsupported_parameter")

    def error(self, name: str, complaint: str) -> ApiError:
        return ApiError(f"{self.path(name)} {complaint}", self.path(name))
