"""How each framework lays out each kind of layer, and the way from any of them to any other."""

from collections.abc import Mapping

from weightpack._core.contents import Layout
from weightpack._model.kinds import convolution, dense, flax, norm, prelu, recurrent
from weightpack._model.kinds.conversion import Conversion
from weightpack._model.values import Value

CONVERSIONS = (
    *dense.CONVERSIONS,
    *convolution.CONVERSIONS,
    *norm.CONVERSIONS,
    *prelu.CONVERSIONS,
    *recurrent.CONVERSIONS,
    *flax.CONVERSIONS,
)
PART_WORDS = {
    word for each in CONVERSIONS for words in each.words.values() for word in words.split()
}


def conversion_of(
    kind: str | None, layout: Layout | None, by_word: Mapping[str, Value]
) -> Conversion | None:
    """The conversion for a layer of this kind and layout that fits these tensors, if any."""
    candidates = (each for each in CONVERSIONS if each.kind == kind and layout in each.layouts)
    return next((each for each in candidates if each.fits(each.parts(by_word))), None)
