"""The entry point, and how errors, warnings and signals reach the user."""

import gc
import io
import os
import sys
import warnings
from typing import Any, NoReturn

import click

from weightpack import __version__
from weightpack._cli import inspecting, running, runs, writing
from weightpack._cli.output import tell
from weightpack._cli.signals import end_on_signals
from weightpack._core.errors import WeightpackError, WeightpackWarning

_ERROR, _INTERRUPTED = 2, 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="weightpack", message="%(prog)s %(version)s")
def weightpack() -> None:
    """Inspect, convert, run and port trained models, with no TensorFlow installed.

    A SOURCE is a path or a URL: a TensorFlow checkpoint (its folder, its prefix or any of its
    files), a SavedModel, a frozen graph, a Keras file, a TensorFlow.js or TFLite model, a PyTorch
    file, safetensors, .npz, .npy, HDF5 or a weightpack directory; or a tar or ZIP file of these.

    \b
    Examples:
      weightpack ls run/ --tree
      weightpack convert run/ model.npz
      weightpack convert model.npz out/model.ckpt
      weightpack port model.keras ported/

    The exit status is 0, or 1 when diff or verify finds something, or 2 for an error.
    """


for command in (
    *(writing.convert, writing.average),
    *(inspecting.ls, inspecting.show, inspecting.verify, inspecting.diff),
    *(running.run, running.port),
    *(runs.prune, runs.projector, runs.summaries),
):
    weightpack.add_command(command)


def main() -> NoReturn:
    # A closed stream's number would go to the next file that we open, and so would its text.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(null)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    warnings.simplefilter("always", WeightpackWarning)
    warnings.showwarning = _show_warning
    end_on_signals()
    gc.freeze()  # or the last collection, at exit, would walk through all that was imported
    gc.set_threshold(200_000)  # many small tensors are many objects, and none of them is garbage
    try:
        sys.exit(weightpack.main(prog_name="weightpack", standalone_mode=False))
    except click.ClickException as error:
        error.show()
    except (WeightpackError, OSError) as error:
        message = f"error: {error}"
        for line in message.split("\n") if getattr(error, "_has_lines", False) else [message]:
            tell(line)
    except MemoryError:
        tell("error: there is not enough memory. No destination was changed.")
    except (click.Abort, KeyboardInterrupt):
        tell("interrupted")
        sys.exit(_INTERRUPTED)
    sys.exit(_ERROR)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    tell(f"warning: {message}")
