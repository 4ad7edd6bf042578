"""Tools from a Swagger 2.0 or OpenAPI 3.0, 3.1 or 3.2 document."""

from callgate_registry.openapi.document import MAX_DOCUMENT_BYTES, BadDocument
from callgate_registry.openapi.importer import ImportedDocument, Options, import_openapi

__all__ = ["MAX_DOCUMENT_BYTES", "BadDocument", "ImportedDocument", "Options", "import_openapi"]
