"""A head's config.json, whose values are checked as they are read."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec

from specfx.errors import ArgumentError

# The largest sizes of a head, beside those that bound any model's config.
MAX_LAYERS = 64  # and the most MTP modules
MAX_TAPS = 256
MAX_BLOCK = 128
MAX_RANK = 1 << 14
MAX_WINDOW = 1 << 30

_REQUIRED: Any = object()


def check_count(count: int, what: str, most: int) -> int:
    if count > most:
        raise ArgumentError(f"it has {count} {what}, and a head may have {most}")
    return count


@dataclass(frozen=True)
class Settings:
    """The keys of one level of a config. A key that is null counts as absent."""

    values: dict[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __or__(self, other: "Settings") -> "Settings":
        return Settings(self.values | other.only(*other.values).values)

    def only(self, *keys: str) -> "Settings":
        return Settings({key: self.values[key] for key in keys if key in self})

    def first_of(self, *keys: str) -> str:
        """Among several names for one setting, the first that is present, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._read(key, default, "true or false", bool))

    def integer(
        self, key: str, default: int = _REQUIRED, least: int = 1, most: float = math.inf
    ) -> int:
        value: int = self._read(key, default, "an integer", int)
        if value < least:
            raise ArgumentError(f"its config's {key} must be at least {least}, not {value}")
        if value > most:
            raise ArgumentError(f"its config's {key} is {value}, and the limit is {most}")
        return value

    def number(self, key: str, default: float = _REQUIRED) -> float:
        if not math.isfinite(value := float(self._read(key, default, "a number", float))):
            raise ArgumentError(f"its config's {key} must be finite, not {value}")
        return value

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        if (value := self.number(key, default)) <= 0:
            raise ArgumentError(f"its config's {key} must be above 0, not {value}")
        return value

    def text(self, key: str, default: str = "") -> str:
        return str(self._read(key, default, "a string", str))

    def integers(self, key: str) -> tuple[int, ...]:
        return tuple(self._read(key, (), "a list of integers", list[int]))

    def section(self, key: str, required: bool = False) -> "Settings":
        return Settings(self._read(key, _REQUIRED if required else {}, "an object", dict))

    def names(self, key: str) -> list[str]:
        return list(map(str, self._read(key, [], "a list", list)))

    def _read(self, key: str, default: Any, words: str, kind: Any) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise ArgumentError(f"its config has no {key}")
            return default
        value = self.values[key]
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise ArgumentError(f"its config's {key} must be {words}, not {value!r:.60}") from None
