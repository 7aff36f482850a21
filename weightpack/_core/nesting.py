"""What a PyTorch file's nesting has that names and JSON can't say. It travels in the metadata.

For each place that is no plain dict or list, there is its form, and then those of its keys that
are no text or have a slash in them: `{"optimizer/state": ["dict", 0, 1], "betas": ["tuple"]}`.
"""

from typing import Any

KEY = "torch_nesting"
FORMAT = "PyTorch"
LIGHTNING = "pytorch-lightning_version"

Forms = dict[str, list[Any]]


def forms_in(metadata: dict[str, Any]) -> Forms:
    found = metadata.get(KEY)
    items = found.items() if isinstance(found, dict) else ()
    return {place: form for place, form in items if isinstance(form, list) and form}
