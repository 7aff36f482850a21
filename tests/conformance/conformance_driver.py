"""What the conformance tests need from an adapter. They use nothing else.

To cover another adapter, subclass `Driver` and list it in `conformance_suite.DRIVERS`.
"""

from abc import ABC, abstractmethod

INCIDENTAL = "incidental_"


class UnwritableError(Exception):
    """The framework itself can't write this model to this kind of file."""


class Driver(ABC):
    """A row is named after its class, with any variant after a hyphen: `Adam-amsgrad`.

    Results are dicts of arrays. Those whose names start with `INCIDENTAL`, such as random draws and
    a loss scale, may start afresh in silence where the framework's own loader lets them.
    No framework is imported until a test needs it.
    """

    name: str
    files: tuple
    """The framework's own kinds of file."""
    layers: dict
    optimizers: dict
    exempt_layers: dict
    """From a reason to the patterns of the built-in layers that need no row for that reason."""
    exempt_optimizers: dict

    @property
    @abstractmethod
    def adapter(self):
        """The module that has `capture` and `restore`."""

    def capture(self, model, optimizer=None):
        return self.adapter.capture(model, optimizer)

    def restore(self, source, model, optimizer=None, **options):
        return self.adapter.restore(source, model, optimizer, **options)

    @abstractmethod
    def builtin_layers(self):
        """Names, asked of the framework. Skips the test if that is not installed."""

    @abstractmethod
    def builtin_optimizers(self):
        """Likewise."""

    def covered_layers(self):
        return {row.partition("-")[0] for row in self.layers}

    @abstractmethod
    def model(self, row):
        """A fresh model around the layer of this row."""

    @abstractmethod
    def unsettle(self, row, model):
        """Move all of the model's state away from where a fresh one starts."""

    @abstractmethod
    def outputs(self, row, model):
        """What the model gives for the input of this row."""

    @abstractmethod
    def trainee(self):
        """A small fresh model, with weights of its own."""

    @abstractmethod
    def optimizer(self, row, model):
        """A new optimizer, unbuilt where the framework builds them late."""

    @abstractmethod
    def train(self, model, optimizer, steps):
        """Take steps whose gradients depend only on the weights, and return the weights."""

    @abstractmethod
    def state(self, model, optimizer):
        """All that a restore could change, in a form that `==` compares."""

    @abstractmethod
    def write(self, kind, folder, model, optimizer=None):
        """Save as the framework does, and return the source, or raise `UnwritableError`."""

    @abstractmethod
    def load(self, kind, source, model, optimizer=None):
        """Load as the framework does, and return the model and the optimizer."""

    def files_that_name(self, row):
        """Kinds of file that hold both the state and the name of this optimizer."""
        return ()
