"""A layer loads whole: what affects its output must not be left behind."""

import re

from weightpack._core.addresses import address_of
from weightpack._core.errors import some
from weightpack._model.kinds import PART_WORDS
from weightpack._model.kinds.conversion import BIAS
from weightpack._model.layers import Layer
from weightpack._restore.plan import Plan

NO_EFFECT = ("num_batches_tracked", "count")
_ADAPTER = re.compile(r"(?P<host>.*?)/?[^/]*(lora|adapter)[^/]*(/.*)?", re.IGNORECASE)


def check(plan: Plan) -> None:
    """Objects if a layer is loaded without one of its saved parts that affects its output."""
    if plan.target.is_selection:
        return
    source = plan.source
    loaded = {name for value in plan.recipes.values() for name in value.sources}
    by_path = source.layers_by_path
    dropped = []
    for layer in source.layers:
        adapter = _ADAPTER.fullmatch(layer.path)
        host = by_path.get(adapter["host"], layer) if adapter else layer
        if "pointwise_kernel" in layer.parts and loaded.isdisjoint(layer.parts.values()):
            host = by_path.get(layer.path.removesuffix("pointwise") + "depthwise", layer)
        taken = {word: name for word, name in host.parts.items() if name in loaded}
        for word, name in layer.parts.items() if taken else ():
            if (
                name not in plan.used
                and _is_part(plan, host, word, taken)
                and _matters(plan, word, name)
            ):
                dropped.append(source.stored_name(name))
                plan.drop(name, source.called(next(iter(taken.values()))))
    if dropped:
        plan.object(
            f"{source.origin}: the target has no place for {some(dropped)}, whose layers it loads",
            "Give those layers the parts that they had, or leave them out with weightpack.edit.",
            "So those layers will give other outputs than they did.",
        )


def _is_part(plan: Plan, layer: Layer, word: str, taken: dict[str, str]) -> bool:
    """Whether `word` is a part of the loaded layer, and not just a variable in the same scope."""
    note = plan.source.contents.note(next(iter(taken.values())))
    scheme, path = address_of(note)
    if note.kind or scheme in ("listed", "store") or "".join(path[-2:-1]).startswith("#"):
        return True
    is_layer = not PART_WORDS.isdisjoint(taken)
    return is_layer and (bool(layer.path) or word in PART_WORDS or bool(_ADAPTER.fullmatch(word)))


def _matters(plan: Plan, word: str, name: str) -> bool:
    """Whether leaving the tensor out would change the outputs. A bias of zeros would not."""
    tensor = plan.source.contents.tensors[name]
    if word in (*BIAS.split(), "beta") and tensor.dtype.is_float:
        return any(values.any() for values in tensor.values())
    return word not in NO_EFFECT
