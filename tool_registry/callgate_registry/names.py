"""Names for imported tools that every model provider accepts."""

import hashlib
import re

VALID_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def public_name(upstream: str, prefix: str, name: str, *, contested: bool = False) -> str:
    """`prefix + name` where that is valid and nobody else's; else a cleaned form that ends in a hash of its origin."""
    plain = prefix + name
    if VALID_NAME.fullmatch(plain) and not contested:
        return plain
    cleaned = re.sub(r"[^A-Za-z0-9_-]", "_", plain)
    if not VALID_NAME.match(cleaned):
        cleaned = "_" + cleaned
    digest = hashlib.sha256(f"{upstream}\0{name}".encode()).hexdigest()
    return f"{cleaned[:55]}_{digest[:8]}"
