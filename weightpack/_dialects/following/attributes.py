"""Follows paths of attributes, as a capture or a `tf.train.Checkpoint` has them."""

from collections.abc import Iterator
from functools import cache

from weightpack._core.addresses import address_of
from weightpack._core.errors import UsageError, some
from weightpack._dialects.following.places import Branch, Places
from weightpack._dialects.objects import Graph, Node, Path

_DEEPEST_WRAPPING = 3


def locate(places: Places, graph: Graph) -> Places:
    """Pairs variables with tensors by their paths of attributes.

    Either side may have wrapped the model, as `Checkpoint(model=...)` does, so inner objects are
    tried as the root too.
    """
    root, follow = Branch.of(places.source, "object"), _Follower(graph, places)
    direct = follow(graph.root, root)
    if _score(direct)[1]:
        return direct
    options = [(path, follow(graph.root, inner)) for path, inner in _inner_branches(root, ())]
    options += [
        (path, follow(node, root))
        for node, path in graph.paths.items()
        if 0 < len(path) <= _DEEPEST_WRAPPING and node.key is None
        if not any(edge.startswith("#") for edge in path)
    ]
    best = max((_score(option) for _, option in options), default=(0, 0))
    winners = {"/".join(path): option for path, option in options if _score(option) == best}
    if not best[1]:
        return direct
    if len(winners) > 1:
        raise UsageError(
            f"{places.source.origin} fits the target equally well at {some(sorted(winners))}. "
            f"Say which is meant, as in rename={{{min(winners)!r}: ''}}, or pass that part as "
            "the target."
        )
    (winner,) = winners.values()
    winner.pairs += direct.pairs
    return winner


def _without_stray_counts(places: Places) -> list[tuple[str, str]]:
    """The pairs, without those from a `variables` list whose variable is also paired otherwise.

    That list holds random seeds too, so a dropout layer more or less shifts it.
    """

    def is_counted(tensor: str) -> bool:
        return address_of(places.source.note(tensor)).path[-2:-1] == ("variables",)

    placed = {ours for ours, theirs in places.pairs if not is_counted(theirs)}
    return [(o, t) for o, t in places.pairs if not (o in placed and is_counted(t))]


def _score(places: Places) -> tuple[int, int]:
    """How many paired weights have the right shape, and how many are paired at all."""
    source, target = places.source, places.target
    weights = [pair for pair in places.pairs if source.note(pair[1]).role == "weight"]
    fits = (target.tensors[ours].shape == source.tensors[theirs].shape for ours, theirs in weights)
    return sum(fits), len(weights)


def _inner_branches(branch: Branch, path: Path) -> Iterator[tuple[Path, Branch]]:
    for edge, child in branch.children.items():
        if child.children and not edge.startswith("#") and len(path) < _DEEPEST_WRAPPING:
            yield (*path, edge), child
            yield from _inner_branches(child, (*path, edge))


class _Follower:
    def __init__(self, graph: Graph, blank: Places) -> None:
        self._graph, self._blank = graph, blank
        self._variables = cache(self._variables_in)

    def __call__(self, node: Node, branch: Branch) -> Places:
        places = self._blank.anew()
        self._follow(places, node, branch)
        places.pairs = _without_stray_counts(places)
        return places

    def _follow(self, places: Places, node: Node, branch: Branch) -> None:
        if branch.tensor is not None and node.key in places.target.tensors:
            places.pairs.append((node.key, branch.tensor))
        edges = self._graph.edges(node)
        for edge, child in branch.children.items():
            if edge in edges and not edge.startswith("#"):
                self._follow(places, edges[edge], child)
        theirs, ours = branch.numbered("#"), self._layers(node)
        if not theirs or not ours:
            return
        # A model that holds nothing but another is only a wrapper.
        while list(theirs) == [0] and theirs[0].numbered("#") and not self._layers(ours[0]):
            theirs = theirs[0].numbered("#")
        while (
            len(ours) == 1
            and self._layers(ours[0])
            and not any(b.numbered("#") for b in theirs.values())
        ):
            ours = self._layers(ours[0])
        for layer, child in places.align(theirs, ours, self._variables):
            self._follow(places, layer, child)

    def _layers(self, node: Node) -> list[Node]:
        edges = self._graph.edges(node)
        return [
            edges[f"#{rank}"]
            for rank in range(sum(edge.startswith("#") for edge in edges))
            if f"#{rank}" in edges
        ]

    def _variables_in(self, start: Node) -> list[str]:
        nodes, seen = [start], {start}
        for node in nodes:
            inner = [c for c in node.children.values() if c not in seen and c in self._graph.paths]
            seen.update(inner)
            nodes += inner
        return [node.key for node in nodes if node.key and node.key in self._blank.target.tensors]
