"""JSON Schemas of tools: check values, repair them without loss, and explain what is wrong.

Whether a value is valid is always the verdict of jsonschema-rs. The rest of this package only explains and repairs.
"""

from tool_registry.schemas.compiling import SchemaError
from tool_registry.schemas.schema import MAX_VIOLATIONS, Checked, Schema, Violation
from tool_registry.schemas.values import pointer, pointer_steps

__all__ = ["MAX_VIOLATIONS", "Checked", "Schema", "SchemaError", "Violation", "pointer", "pointer_steps"]
