"""Converts each pair of layers, and settles which way round a kernel lies where nothing says.

A kernel that is not square fits only one way, and so is evidence for the square ones beside it.
A square kernel with no such evidence is refused, unless its layout or its name is the target's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from weightpack._core.contents import Layout
from weightpack._dialects.paths import last, scopes_around
from weightpack._dialects.source import Source
from weightpack._model.converting import LAYOUT_OWNERS, converted
from weightpack._model.layers import Pair
from weightpack._model.values import Value, squeezed
from weightpack._restore.options import Options
from weightpack.names import strip_suffix

_WITH_AXES = ("dense", "convolution", "transposed_convolution")
_RIVALS: Mapping[Layout | None, Layout] = {"torch": "tf", "tf": "torch", "flax": "torch"}


@dataclass
class Filling:
    """What the variables of one layer would get."""

    pair: Pair
    values: dict[str, Value]
    turned: set[str] = field(default_factory=set)
    """The words of matrices that the source keeps the other way round."""

    def fits(self, word: str) -> bool:
        value, shape = self.values[word], self.pair.ours.value(word).shape
        return bool(value) and not value.problem and squeezed(value.shape) == squeezed(shape)

    def fits_only_turned(self, word: str) -> bool:
        value, shape = self.values[word], self.pair.ours.value(word).shape
        return (
            len(shape) == 2
            and value.shape == shape[::-1]
            and squeezed(shape) != squeezed(value.shape)
        )

    def turn(self, word: str) -> None:
        self.values[word] = self.values[word].transposed()
        self.turned.add(word)

    def refuse(self, why: str) -> None:
        self.values[self.pair.ours.main] = self.values[self.pair.ours.main].refused(why)


def tried(pair: Pair, layout: Layout | None = None) -> Filling:
    """The plain conversion of a pair, with the source's layer in `layout` if one is given."""
    theirs, ours, _ = pair
    if layout is None and not theirs.is_layout_stated and _is_named_as_ours(pair):
        layout = ours.layout
    values, conflict = converted(replace(theirs, layout=layout) if layout else theirs, ours)
    if conflict:  # every part shows the cause, even one that the source lacks
        values = {w: (v or theirs.value(theirs.main)).refused(conflict) for w, v in values.items()}
    return Filling(pair, dict(values))


def fillings(source: Source, pairs: list[Pair], options: Options) -> list[Filling]:
    found = [tried(pair) for pair in pairs]
    is_inferring = options.match == "infer"
    unstated = [each for each in found if not each.pair.theirs.is_layout_stated]
    _settle_layout([each for each in unstated if _has_axes(each.pair)], is_inferring)
    stated = [each for each in found if each.pair.theirs.is_layout_stated]
    reversed_ = [(f, word) for f in stated for word in f.values if f.fits_only_turned(word)]
    if reversed_:
        _settle_squares(stated, is_inferring)
    for filling, word in reversed_:
        if is_inferring or _is_renamed_itself(source, filling.values[word], options):
            filling.turn(word)
    return found


def _is_named_as_ours(pair: Pair) -> bool:
    """Whether a layer of unknown layout has the words of the target's framework."""
    theirs, ours, _ = pair
    word = theirs.saved_word(theirs.main)
    is_telling = word.lower() != "w"  # people use that in any framework
    return word in ours.parts or (is_telling and theirs.layout == _RIVALS[_RIVALS[ours.layout]])


def _has_axes(pair: Pair) -> bool:
    """Whether the layouts order the axes of this layer's kernel in different ways."""
    shape, ours = pair.theirs.shapes[pair.theirs.main], pair.ours
    may_have = ours.kind in _WITH_AXES or (ours.kind is None and ours.layout != "torch")
    return len(squeezed(shape)) > 1 and may_have


def _settle_layout(unstated: list[Filling], is_inferring: bool) -> None:
    """Finds the one layout in which all the kernels fit, where the source states none."""
    if all(_is_named_as_ours(each.pair) and each.fits(each.pair.ours.main) for each in unstated):
        return
    own = unstated[0].pair.ours.layout or "tf"
    ways = [{layout: tried(f.pair, layout) for layout in (own, _RIVALS[own])} for f in unstated]
    fitting = [[k for k, way in each.items() if way.fits(way.pair.ours.main)] for each in ways]
    shown = {layouts[0] for layouts in fitting if len(layouts) == 1}
    for filling, each, layouts in zip(unstated, ways, fitting, strict=True):
        theirs, ours, _ = filling.pair
        possible = set(layouts) if len(layouts) == 1 else shown
        if not possible and _is_named_as_ours(filling.pair):
            possible = {own}
        layout = next(iter(possible)) if len(possible) == 1 else None
        # Under the target's own names, a kernel that fits only in another layout is a mistake.
        is_credible = layout == own or is_inferring or not _is_named_as_ours(filling.pair)
        # Two layouts keep a transposed convolution in the same order, and only one mirrors it.
        is_mirror_open = ours.kind == "transposed_convolution" and layout == "tf" != own
        if layout and is_credible and not is_mirror_open:
            filling.values = each[layout].values
        elif len(layouts) > 1 or (layouts and is_credible):
            filling.refuse(_ask_for_layout(theirs.layout))
        elif layouts:
            filling.values = each[own].values


def _ask_for_layout(named_as: Layout | None) -> str:
    hint = f", though it is named as in {LAYOUT_OWNERS[named_as]}" if named_as else ""
    return (
        f"the source does not record its layout, and the shapes don't settle it{hint}: pass "
        'layout="tf", "torch" or "flax" to say whose order of axes it has'
    )


def _settle_squares(stated: list[Filling], may_turn: bool) -> None:
    """Some kernels lie the other way round than their layout has it. So may the square ones."""
    open_ = [f for f in stated if f.pair.theirs.kind is None and f.pair.ours.kind == "dense"]
    squares = [each for each in open_ if _is_square(each)]
    witnesses: dict[tuple[str, str], list[tuple[str, bool]]] = {}
    for filling in open_:
        theirs, word = filling.pair.theirs, filling.pair.ours.main
        is_turned = filling.fits_only_turned(word)
        if is_turned or (filling.fits(word) and not _is_square(filling)):
            for scope in scopes_around(theirs.path):
                key = scope, theirs.saved_word(theirs.main)
                witnesses.setdefault(key, []).append((last(theirs.path), is_turned))
    for filling in squares:
        theirs = filling.pair.theirs
        around = [
            witnesses.get((s, theirs.saved_word(theirs.main))) for s in scopes_around(theirs.path)
        ]
        nearest, everyone = next(filter(None, around), []), around[-1] or []
        if not any(is_turned for _, is_turned in nearest):
            continue
        namesakes = [is_turned for name, is_turned in everyone if name == last(theirs.path)]
        is_borne_out = all(namesakes) if namesakes else len(everyone) > 1 and _all_turned(everyone)
        if may_turn and _all_turned(nearest) and is_borne_out:
            filling.turn(filling.pair.ours.main)
        else:
            filling.refuse(
                "it is square, and kernels beside it fit only transposed, so nothing says how its "
                "axes lie: give it a transform"
            )


def _all_turned(witnesses: list[tuple[str, bool]]) -> bool:
    return all(is_turned for _, is_turned in witnesses)


def _is_square(filling: Filling) -> bool:
    word = filling.pair.ours.main
    shape = filling.values[word].shape
    return filling.fits(word) and len(shape) == 2 and 1 < shape[0] == shape[1]


def _is_renamed_itself(source: Source, value: Value, options: Options) -> bool:
    """Whether `rename` names this very tensor, which vouches for the pair."""
    stored = source.stored_name(value.sources[0])
    names = (stored, strip_suffix(stored), source.stored.note(stored).label)
    return isinstance(options.rename, Mapping) and any(name in options.rename for name in names)
