"""`trace`: what each layer of a source's own graph takes and gives."""

from collections.abc import Mapping, Sequence
from typing import Any

from weightpack._archive import Archive, OneSource, Source
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array
from weightpack._core.public import public
from weightpack._graph import reading
from weightpack._graph.layers import Layers
from weightpack._graph.ops import Op
from weightpack._graph.running.program import Program
from weightpack._running import Outputs, runner_of
from weightpack._storage import StorageOptions
from weightpack._traces.recording import Facts, TraceWriter
from weightpack._traces.trace import LayerCall


@public
def trace(
    source: Source,
    inputs: Any,
    *,
    outputs: Outputs = None,
    graph: OneSource | None = None,
    storage_options: StorageOptions = None,
) -> Archive:
    """Run a source's graph as `run` does, and record what each layer with weights takes and gives.

    Args:
        source: Anything that `open` takes.
        inputs: One array, or a dict of them by name. Any tensor of the graph can be fed.
        outputs: The names of the tensors to compute. By default they are the model's own.
        graph: The model's graph, for a source that carries none.
        storage_options: Settings for a URL's fsspec file system, such as credentials.

    Returns:
        An `Archive`, for `diff_traces` or `save`.

    Raises:
        UsageError: There is no graph, an input is missing or does not fit, or a name is unknown.
        UnsupportedError: The outputs need ops that can't be run. The message names them all.
        DamagedError: The source is cut short or corrupt.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> import weightpack as wp
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="fc")])
        >>> model.save("a.keras")
        >>> x = np.ones((5, 3))
        >>> wp.diff_traces(wp.trace("a.keras", x), wp.keras.trace(model, x)).equal
        True
    """
    with runner_of(source, graph, storage_options) as runner:
        program, arrays = runner.prepared(inputs, outputs)
        with reading.checking(runner.contents):
            recorder = GraphRecorder(runner.contents, program)
        recorder.run(arrays)
        return Archive(recorder.contents())


class GraphRecorder(TraceWriter):
    def __init__(self, source: Contents, program: Program) -> None:
        super().__init__(source)
        self._program, self._layers = program, Layers(program.extract.ops, source)
        self._infos = {info.name: info for info in self._layers.by_op.values()}
        self._to_activate: dict[Op, tuple[LayerCall, str]] = {}

    def run(self, inputs: Mapping[str, Array]) -> None:
        self.trace.example = self.keep("example", inputs)
        self.trace.outputs = self.keep("output", self._program(inputs, self.watch))

    def watch(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if op in self._layers.calls:
            self._add(op, inputs, outputs)
        elif op.type in ("Activation", "Softmax") and op.inputs[0].op in self._to_activate:
            step, activation = self._to_activate.pop(op.inputs[0].op)
            step.activation = activation
            step.outputs += self.keep(f"{step.outputs[0]}_activated", outputs)

    def _add(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        info = self._infos[self._layers.names[op]]
        parts = {weight.attributes["tensor"]: p for p, weight in self._layers.calls[op].items()}
        step = self.described(Facts(info.name, info.name, info.settings.get("epsilon")), parts)
        data = [x for edge, x in zip(op.inputs, inputs, strict=True) if edge.op.type != "Weight"]
        self.add(step, data[:1], outputs)
        activation = info.settings.get("activation", "linear")
        if activation != "linear" and op.type != "Recurrent":
            self._to_activate[op] = step, activation
