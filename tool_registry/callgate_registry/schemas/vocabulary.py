"""JSON Schema's keywords, by what they hold. Violations and exports list them in this order."""

ONE_SCHEMA = (
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
)
LISTED_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems")
NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")

STRING_LIMITS = ("format", "pattern", "minLength", "maxLength", "contentEncoding", "contentMediaType")
NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
ARRAY_LIMITS = ("minItems", "maxItems", "uniqueItems")
OBJECT_LIMITS = ("minProperties", "maxProperties")
LIMITS = (*STRING_LIMITS, *NUMBER_LIMITS, *ARRAY_LIMITS, *OBJECT_LIMITS)

ANNOTATIONS = ("title", "description", "default", "examples", "deprecated")
