"""A number with its noun."""


def counted(number: float, noun: str = "", plural: str = "") -> str:
    """As in "1 call" and "1,200 calls". Give the plural where it is not the noun and an s."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}" if noun else f"{number:,}"
