"""Amounts. They are written as decimal text and counted in whole millionths, so no sum is ever rounded."""

import re
from decimal import Decimal

UNIT = 10**6
_AMOUNT = re.compile(r"[0-9]{1,4}(\.[0-9]{1,6})?")


def millionths(price: str) -> int:
    """Raises `ValueError` if the text is not a price."""
    if not _AMOUNT.fullmatch(price):
        raise ValueError(f"{price[:40]!r} is not a price: write a number below 10000 with up to 6 decimals, as 0.002")
    return int(Decimal(price) * UNIT)


def written(amount: int) -> str:
    whole, part = divmod(amount, UNIT)
    return f"{whole}.{f'{part:06}'.rstrip('0'):0<2}"
