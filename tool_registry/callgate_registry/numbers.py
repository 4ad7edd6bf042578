"""Reading a JSON number that has a fraction or an exponent, so that its value is sent on unchanged."""

from decimal import Decimal

import msgspec


class Inexact(msgspec.Struct):
    """A number that neither a double nor an integer can stand for."""

    text: str


def read_fraction(text: str) -> float | int | Inexact:
    number = float(text)
    if len(text) <= 15 and 1e-300 < abs(number) < 1e300:
        return number
    exact = Decimal(text)
    if exact == Decimal(repr(number)):
        return number
    if abs(exact.adjusted()) < 100 and exact == int(exact):
        return int(exact)
    # Seventeen digits is how some languages write a double.
    return number if 1e-300 < abs(number) < 1e300 and len(exact.as_tuple().digits) <= 17 else Inexact(text)
