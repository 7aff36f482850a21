"""Reads a source to its end, and goes on past any damage."""

from dataclasses import dataclass, field

from weightpack._core.contents import Contents
from weightpack._core.errors import DamagedError, NotFoundError, printable, some
from weightpack._core.public import abridged, public


@public
@dataclass(frozen=True)
class Verification:
    """What `weightpack.verify` found. It is true when nothing is wrong.

    Attributes:
        damaged: The names of the damaged tensors.
        problems: A message for each fault, in a tensor or in the container.
        checked: How many tensors were read.
        has_checksums: If false, only the structure could be checked.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> wp.save("model.npz", {"w": np.ones(2)})
        >>> result = wp.verify("model.npz")
        >>> result.checked, result.damaged
        (1, [])
    """

    damaged: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    checked: int = 0
    has_checksums: bool = False

    @property
    def ok(self) -> bool:
        """Whether no problem was found.

        Example:
            >>> import numpy as np
            >>> import weightpack as wp
            >>> wp.save("model.npz", {"w": np.ones(2)})
            >>> wp.verify("model.npz").ok
            True
        """
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            how = "with" if self.has_checksums else "without"
            return f"<Verification: ok, {self.checked:,} tensors checked {how} checksums>"
        damaged = f"damaged: {some(self.damaged)}; " if self.damaged else ""
        problems = f"problem 1 of {len(self.problems):,}: {printable(self.problems[0])}"
        return f"<Verification: not ok; {abridged(damaged)}{abridged(problems)}>"


def verify(contents: Contents) -> Verification:
    contents.announce()
    damaged, problems = [], []
    checks = [(name, tensor.check) for name, tensor in contents.tensors.items()]
    for name, check in (*checks, *((None, audit) for audit in contents.audits)):
        try:
            check()
        except (DamagedError, NotFoundError) as error:
            problems.append(str(error))
            if name is not None:
                damaged.append(name)
    return Verification(damaged, list(dict.fromkeys(problems)), len(checks), contents.has_checksums)
