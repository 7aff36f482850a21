"""Says, before anything runs, what is missing or can't be done, and how to cut that part off."""

import re
from collections import Counter
from collections.abc import Mapping

from weightpack._core.errors import UnsupportedError, UsageError, in_lines, some
from weightpack._graph.evaluating import ROWS, unhandled
from weightpack._graph.evaluating.movement import MEASURES
from weightpack._graph.ops import Op, consumers_of, in_order
from weightpack._graph.running import naming, own_ends
from weightpack._graph.running.extracting import Extract

STRUCTURE = ("Placeholder", "Const", "Weight", "Parameter", "Cond", "While")
"""The ops that the program itself runs."""

_NEVER = {
    "it is random": re.compile(r".*(Random|Multinomial|TruncatedNormal|Sampler|Distorted).*"),
    "it runs Python": re.compile(r".*PyFunc.*"),
    "it touches a file": re.compile(r"(Read|Write|Matching)Files?|(Save|Restore).*|.*Reader.*"),
}
_MOST_NAMED = 30


def problem_of(op: Op) -> str | None:
    if op.type == "Unsupported":
        return str(op.attributes["what"])
    if op.type in STRUCTURE:
        return None
    if op.type not in ROWS:
        reasons = (f" ({why})" for why, pattern in _NEVER.items() if pattern.fullmatch(op.type))
        return op.type + next(reasons, "")
    others = unhandled(op)
    return f"{op.type} with the attribute {some(others)}" if others else None


def refuse_missing_inputs(extract: Extract) -> None:
    fed = set(extract.inputs.values())
    ops = in_order(edge.op for edge in extract.outputs.values())
    sources = own_ends.sources_in(ops, extract.outputs.values())
    missing = {naming.name_of(extract.graph, e): e for e in sources if e.op not in fed}
    if missing:
        raise in_lines(
            UsageError,
            f"{extract.graph.origin}: more inputs are needed for {some(extract.outputs)}. Give "
            "them, or tensors that come after them:",
            *naming.listed(missing, ops),
        )


def refuse(extract: Extract, problems: dict[Op, str], verb: str) -> None:
    """One error for all these ops, which can't be run or ported."""
    if not problems:
        return
    counts, firsts = Counter(problems.values()), {p: op for op, p in reversed(problems.items())}
    lines = [
        f"  {problem}, at {firsts[problem].layer or firsts[problem].name!r}"
        + f" and {count - 1:,} more" * (count > 1)
        for problem, count in list(counts.items())[:_MOST_NAMED]
    ]
    lines += [f"  and {len(counts) - len(lines):,} more kinds"] * (len(counts) > len(lines))
    head = f"{extract.graph.origin} has ops that can't be {verb}:"
    raise in_lines(UnsupportedError, head, *lines, _way_out(extract, problems))


def _way_out(extract: Extract, problems: Mapping[Op, str]) -> str:
    """A front end ends before the first layer, and whatever else is cut off follows one."""
    learnt, spoilt = set[Op](), set[Op]()
    for op in extract.ops:
        inputs = {edge.op for edge in op.inputs}
        if op.type == "Weight" or (op.type not in MEASURES and inputs & learnt):
            learnt.add(op)
        if op in learnt and (op in problems or inputs & spoilt):
            spoilt.add(op)
    front = [op for op in problems if op not in learnt]
    covered = set(in_order(edge.op for op in front for edge in op.inputs))
    consumers = consumers_of(extract.ops)
    before = [
        op
        for op in extract.ops
        if op in learnt
        and op not in spoilt
        and op.inputs
        and spoilt.issuperset(consumers.get(op, [op]))
    ]
    cuts = {
        "Feed what they give, with": ("--input", [op for op in front if op not in covered]),
        "Stop before them, with": ("--output", [op for op in before if not _is_of_weights(op)]),
    }
    ways = [
        f"{words} {' '.join(f'{option} {_name(extract, op)!r}' for op in ops[:4])}."
        for words, (option, ops) in cuts.items()
        if ops
    ]
    return " ".join(ways) or "Choose inputs after them, or outputs before them."


def _is_of_weights(op: Op) -> bool:
    return all(edge.op.type in ("Weight", "Const") for edge in op.inputs)


def _name(extract: Extract, op: Op) -> str:
    return op.layer if op.layer in extract.graph.aliases else op[0].name
