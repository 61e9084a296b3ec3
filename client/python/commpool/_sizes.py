"""Sizes as people type them, by the same rules as the daemon's flags."""

import operator
import re
from fractions import Fraction

from commpool._errors import InvalidArgument

Size = int | str
"""A number of bytes, or text such as ``"6GiB"``. K, M, G and T are powers of 1024, as KiB to TiB
are; KB to TB are powers of 1000."""

_SIZE = re.compile(r"(\d{1,20}\.?\d{0,20}|\.\d{1,20})\s*(?:([kmgt])(i|ib|b)?|b|bytes)?", re.ASCII)


def to_bytes(size: Size) -> int:
    if not isinstance(size, str):
        return operator.index(size)
    if found := _SIZE.fullmatch(size.strip().lower()):
        number, prefix, suffix = Fraction(found[1]), found[2], found[3]
        if prefix:
            return int(number * (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1))
        if number.denominator == 1:
            return int(number)
    raise InvalidArgument(
        f"{size[:80]!r} is not a size: expected whole bytes, or a unit as in 512MiB or 1.5G"
    )
