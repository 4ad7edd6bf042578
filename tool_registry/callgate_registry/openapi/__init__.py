"""Tools from a Swagger 2.0, OpenAPI 3.0 or OpenAPI 3.1 document."""

from callgate_registry.openapi.importer import ImportedDocument, Options, import_openapi
from callgate_registry.openapi.parsing import MAX_DOCUMENT_BYTES, BadDocument

__all__ = ["MAX_DOCUMENT_BYTES", "BadDocument", "ImportedDocument", "Options", "import_openapi"]
