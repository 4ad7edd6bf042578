"""JSON Schemas of tools: check values, repair them without loss, and explain what is wrong.

Whether a value is valid is the verdict of jsonschema-rs, with `keywords.py` where it could be slow.
The rest of this package only explains and repairs.
"""

from callgate_registry.schemas.compiling import SchemaError
from callgate_registry.schemas.faults import MAX_VIOLATIONS
from callgate_registry.schemas.schema import Checked, Schema, Violation
from callgate_registry.schemas.values import pointer, pointer_steps

__all__ = ["MAX_VIOLATIONS", "Checked", "Schema", "SchemaError", "Violation", "pointer", "pointer_steps"]
