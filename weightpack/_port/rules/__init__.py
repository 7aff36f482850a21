"""How each op is written in PyTorch.

A rule takes the writer and the op, and gives how its output is held, or a list for several.
"""

from collections.abc import Callable
from typing import Any

from weightpack._graph.ops import Op
from weightpack._port.rules import (
    arithmetic,
    movement,
    norms,
    products,
    recurrent,
    reshaping,
    sizes,
    windowed,
)
from weightpack._port.writer import Writer

_TABLES = (arithmetic, movement, norms, products, recurrent, reshaping, sizes, windowed)
RULES: dict[str, Callable[[Writer, Op], Any]] = {
    op_type: rule for table in _TABLES for op_type, rule in table.RULES.items()
}
