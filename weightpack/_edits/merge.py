"""Several sources as one."""

from collections.abc import Callable

from weightpack._compare.difference import same_bits
from weightpack._core import layouts, nesting
from weightpack._core.contents import WEIGHT, Contents
from weightpack._core.errors import UsageError, warn


def merge(parts: list[Contents], add_roles: Callable[[Contents], None]) -> Contents:
    """Where the sources' steps, graphs or metadata disagree, the first to have a value gives it."""
    merged = Contents({}, origin=" + ".join(part.origin for part in parts), format="merged")
    merged.is_local = all(part.is_local for part in parts)
    holders: dict[str, str] = {}
    for part in parts:
        for name, tensor in part.tensors.items():
            if name in merged.tensors and not same_bits(merged.tensors[name], tensor):
                raise UsageError(
                    f"{holders[name]} and {part.origin} hold different tensors named {name!r}. "
                    "Rename or exclude one of them first, or give only one of the sources."
                )
            merged.tensors.setdefault(name, tensor)
            holders.setdefault(name, part.origin)
        # A scalar that a header calls a weight stays one. Other tensors may prove to be slots.
        scalars = (
            name for name, tensor in part.tensors.items() if part.has_header and not tensor.shape
        )
        merged.notes = dict.fromkeys(scalars, WEIGHT) | layouts.stated_notes(part) | merged.notes
        merged.hyperparameters = part.hyperparameters | merged.hyperparameters
        merged.audits += part.audits
        for key, value in part.metadata.items():
            if key == nesting.KEY:
                forms = nesting.forms_in(part.metadata) | nesting.forms_in(merged.metadata)
                merged.metadata[key] = forms
            elif merged.metadata.setdefault(key, value) not in (value,):
                warn(f"{part.origin}: left out its metadata {key!r}, which an earlier source has.")
        if merged.step is None:
            merged.step = part.step
        elif part.step not in (None, merged.step):
            warn(f"{part.origin} is from step {part.step}, and is merged with step {merged.step}.")
    merged.graph = next(filter(None, (part.graph for part in parts)), None)
    add_roles(merged)  # slots in one source may belong to weights in another
    layouts.assign(merged, layouts.known_in(parts))
    merged.has_checksums = all(part.has_checksums for part in parts)
    return merged
