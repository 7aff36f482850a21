"""Whether two convolutions see their input at the same places, however each spells its padding.

A transposed convolution's padding is what it cuts from the ends of its full output.
"""

from typing import NamedTuple

from weightpack._model.layers import Settings

Padding = tuple[tuple[int, int], ...]
"""Before and after, for each spatial axis."""

UNSEEN = "neighbors_unseen"
"""The setting of a convolution whose input may be padded, or its output cropped, out of sight."""


class Window(NamedTuple):
    spans: tuple[int, ...]
    """The kernel's sizes, with its dilation."""
    strides: tuple[int, ...]
    is_transposed: bool

    def padding(self, settings: Settings, sizes: tuple[int, ...]) -> Padding | None:
        """In numbers, for an input of these sizes. None if the settings don't state it."""
        stated = settings.get("padding")
        if isinstance(stated, tuple | list) and len(stated) == len(self.spans):
            pairs = (isinstance(p, tuple | list) and len(p) == 2 and None not in p for p in stated)
            return tuple((int(a), int(b)) for a, b in stated) if all(pairs) else None
        if stated not in ("same", "valid"):
            return None
        if self.is_transposed:
            totals = self._cuts(settings)
        else:
            axes = zip(self.spans, self.strides, sizes, strict=True)
            totals = [max(k - (n % s or s), 0) * (stated == "same") for k, s, n in axes]
        befores = (max(total, 0) // 2 * (stated == "same") for total in totals)
        return tuple((b, total - b) for b, total in zip(befores, totals, strict=True))

    def _cuts(self, settings: Settings) -> list[int]:
        given, made = (
            sizes_in(settings, k, len(self.spans)) for k in ("input_size", "output_size")
        )
        if given and made:
            axes = zip(self.spans, self.strides, given, made, strict=True)
            return [(n - 1) * s + k - m for k, s, n, m in axes]
        overlaps = [k - s for k, s in zip(self.spans, self.strides, strict=True)]
        return overlaps if settings["padding"] == "same" else [min(o, 0) for o in overlaps]

    def needed(self, saved: Settings, live: Settings) -> Padding | None:
        """The padding that the live layer should have, if it is known to have another."""
        known = (sizes_in(each, "input_size", len(self.spans)) for each in (live, saved))
        usual = tuple(64 * stride for stride in self.strides)
        wanted = None
        for sizes in list(filter(None, known)) or [usual]:
            wanted, found = self.padding(saved, sizes), self.padding(live, sizes)
            if not wanted or not found or self._reach(wanted, sizes) == self._reach(found, sizes):
                return None
            if live.get(UNSEEN) and self._could_become(found, wanted):
                return None
            if saved.get(UNSEEN) and self._could_become(wanted, found):
                return None
        return wanted

    def _reach(self, padding: Padding, sizes: tuple[int, ...]) -> Padding:
        """The first window's place and the number of steps. No window may reach the last zeros."""
        if self.is_transposed:
            return padding
        axes = zip(padding, self.spans, self.strides, sizes, strict=True)
        return tuple((before, (before + n + after - k) // s) for (before, after), k, s, n in axes)

    def _could_become(self, own: Padding, other: Padding) -> bool:
        """By padding the input, or else by cropping the output."""
        axes = zip(own, other, self.strides, strict=True)
        gaps = [(b[0] - a[0], b[1] - a[1], stride) for a, b, stride in axes]
        if all(before >= 0 <= after for before, after, _ in gaps):
            return True
        return not self.is_transposed and all(b <= 0 >= a and not b % s for b, a, s in gaps)


def sizes_in(settings: Settings, key: str, rank: int) -> tuple[int, ...] | None:
    """A setting that has a size for each spatial axis. None unless all of them are known."""
    sizes = settings.get(key)
    if not isinstance(sizes, tuple | list) or len(sizes) != rank:
        return None
    is_known = all(not isinstance(n, tuple | list | None) and n >= 1 for n in sizes)
    return tuple(map(int, sizes)) if is_known else None


def added(padding: Padding, more: Padding) -> Padding:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(padding, more, strict=True))
