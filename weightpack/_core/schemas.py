"""The JSON Schemas of the header and of rule files."""

import json
from typing import Any


def first_problem(document: Any, schema_name: str) -> str | None:
    """Describes the main way in which the document breaks the schema. None if it is valid."""
    from importlib import resources  # both are slow to import

    import jsonschema

    file = resources.files("weightpack") / "schemas" / f"{schema_name}.schema.json"
    schema = json.loads(file.read_bytes())
    errors = jsonschema.Draft202012Validator(schema).iter_errors(document)
    error = jsonschema.exceptions.best_match(errors)
    return None if error is None else f"{error.message:.300} (at {error.json_path})"
