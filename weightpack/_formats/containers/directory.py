"""Our directory container: `weightpack.json`, and one `.npy` file for each tensor."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from weightpack import names
from weightpack._core.contents import Contents
from weightpack._core.dtypes import Array, DType, Shape
from weightpack._core.errors import (
    ExistsError,
    NotFoundError,
    StorageError,
    WeightpackError,
    damaged,
    some,
)
from weightpack._core.tensor import Bytes, Tensor
from weightpack._formats import header
from weightpack._formats.foreign import npy
from weightpack._formats.foreign.tensorflow import graph_packing
from weightpack._formats.payloads import Stored, WriteOptions, payload_size, pour
from weightpack._storage import UNFINISHED, File, Location

if TYPE_CHECKING:
    from concurrent.futures import Executor

HEADER = "weightpack.json"
ATTACHMENTS = "weightpack.attachments"

_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_BATCH_BYTES = 64 << 20
_BATCH_TENSORS = 500
_MOST_MAPS = 512  # each map holds a descriptor, and a process often has only 1,024

_Job = tuple[str, str, Tensor]  # name, file name, tensor
_Receipt = tuple[int, int, int]  # payload size, checksum, offset


class _Member(Tensor):
    """A tensor whose file is opened only when needed, so `ls` reads the header alone."""

    __slots__ = ("_folder", "_stored", "mappable_by", "name", "offset", "place")

    def __init__(
        self, folder: Location, entry: header.Entry, dtype: DType, shape: Shape, size: int, crc: int
    ) -> None:
        super().__init__(dtype, shape, size, crc)
        self._folder = folder
        self.name, self.place, self.offset = entry["name"], entry["place"], entry["offset"]
        self.mappable_by: File | None = None
        """The header's file if this tensor may be mapped, to check that it is still current."""
        self._stored: Stored | None = None
        if "/" in self.place or "\\" in self.place:
            raise damaged(
                folder, f"the file of {self.name!r} is {self.place!r}, outside the folder"
            )

    def stored(self) -> Stored:
        if self._stored is None:
            try:
                file = self._folder.member(self.place).open_sized(self.offset + self.nbytes)
            except NotFoundError:
                problem = f"the file {self.place!r} of tensor {self.name!r} is missing"
                raise damaged(self._folder, problem) from None
            self._stored = Stored(
                file, self.offset, self.name, self.dtype, self.shape, self.nbytes, self.checksum
            )
        return self._stored

    def announce(self) -> None:
        if not self._folder.is_local:
            self.stored().announce()

    def chunks(self) -> Iterator[Bytes]:
        return self.stored().chunks()

    def read(self) -> Array:
        return self.stored().read()

    def blank(self) -> Array:
        return self.stored().blank()

    def read_into(self, target: memoryview) -> None:
        self.stored().read_into(target)

    def map(self) -> Array:
        if self.mappable_by is None:
            return self.read()
        array = self.stored().map()
        if not self.mappable_by.is_current():  # no checksum will tell us of another save's file
            raise self.mappable_by.changed()
        return array

    def audit(self) -> None:
        """Checks that the `.npy` preamble, which NumPy goes by, agrees with our header."""
        file = self.stored().file
        expected = npy.make_preamble(self.dtype, self.shape, self.nbytes)
        if file.peek(0, self.offset) != expected or file.size != self.offset + self.nbytes:
            raise damaged(file, f"it does not agree with the header about tensor {self.name!r}")


def read(folder: Location) -> Contents:
    file = (folder / HEADER).open(hold=False)
    open_tensor, find_block = partial(_Member, folder), partial(_find_block, folder)
    contents = header.decode(file.read_whole(), folder, "directory", open_tensor, find_block)
    contents.has_file_per_tensor = True
    members = [tensor for tensor in contents.tensors.values() if isinstance(tensor, _Member)]
    for member in sorted(members, key=lambda member: -member.nbytes)[:_MOST_MAPS]:
        member.mappable_by = file
    contents.audits.extend(member.audit for member in members)
    return contents


def _find_block(folder: Location) -> tuple[File, int]:
    try:
        file = folder.member(ATTACHMENTS).open(hold=False)
    except NotFoundError:
        raise damaged(folder, f"its file {ATTACHMENTS!r} is missing") from None
    return file, file.size


def write(contents: Contents, destination: Location, options: WriteOptions) -> None:
    _check_replaceable(destination, options.overwrite)
    contents, block = graph_packing.set_aside(contents)
    places = names.file_names(contents.tensors)
    jobs = [(name, places[name], tensor) for name, tensor in contents.tensors.items()]
    with destination.commit_folder(replace=options.overwrite, last=HEADER) as folder:
        if options.executor is None:
            receipts = _write_batch(folder, jobs)
        else:
            receipts = _write_by_workers(folder, jobs, options.executor)
        entries = [
            header.entry(contents, name, size, crc, place, offset)
            for (name, place, _), (size, crc, offset) in zip(jobs, receipts, strict=True)
        ]
        if block.entries:
            with (folder / ATTACHMENTS).create(len(block.data)) as sink:
                sink.write(block.data)
            folder.sync([ATTACHMENTS])
        with (folder / HEADER).create() as sink:
            sink.write(header.encode(contents, entries, block.entries))
        folder.sync([HEADER])


def _write_batch(folder: Location, jobs: list[_Job]) -> list[_Receipt]:
    """Writes these tensors' files. It is safe to run twice, as after a cluster loses a worker."""
    for _, _, tensor in jobs:
        tensor.announce()
    receipts = []
    for name, place, tensor in jobs:
        size = payload_size(name, tensor)
        preamble = npy.make_preamble(tensor.dtype, tensor.shape, size)
        with (folder / place).create(size) as sink:
            sink.write(preamble)
            receipts.append((size, pour(tensor, sink), len(preamble)))
    folder.sync(place for _, place, _ in jobs)
    return receipts


def _write_by_workers(folder: Location, jobs: list[_Job], executor: "Executor") -> list[_Receipt]:
    from concurrent.futures import wait

    futures = []
    try:
        for batch in _batches(jobs):
            # As one opaque callable, so that no scheduler looks for its own syntax in the batch.
            futures.append(executor.submit(partial(_write_batch, folder, batch)))
        return [receipt for future in futures for receipt in future.result()]
    except WeightpackError:
        raise
    except Exception as error:
        raise StorageError(
            f"Can't write {folder}: the executor failed ({error!r}). Check that each worker has "
            "weightpack installed, and can reach both the source and the destination."
        ) from error
    finally:  # nobody may still be writing when the folder is cleared away
        wait([future for future in futures if not future.cancel()])


def _batches(jobs: list[_Job]) -> Iterator[list[_Job]]:
    batch: list[_Job] = []
    size = 0
    for job in jobs:
        batch.append(job)
        size += job[2].nbytes
        if size >= _BATCH_BYTES or len(batch) == _BATCH_TENSORS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _check_replaceable(destination: Location, overwrite: bool) -> None:
    if destination.is_file():
        raise ExistsError(
            f"{destination} is a file, and a directory archive can't replace it. "
            "Choose another destination, or give it an ending such as .npz."
        )
    if destination.plus(".index").is_file():
        raise ExistsError(
            f"{destination} is a TensorFlow checkpoint, which would be read in place of a "
            "directory of that name. Choose another destination."
        )
    present = set(destination.names() or ()) - _DESKTOP_LITTER
    # We leave that mark only on storage that can't rename. Elsewhere it came with a copy.
    is_abandoned = not destination.is_local and UNFINISHED in present and HEADER not in present
    if not present or is_abandoned:
        return
    if HEADER not in present:
        raise ExistsError(
            f"{destination} is a directory that is not an archive, so it is never replaced. "
            f"Choose a new name, such as {destination / 'weights'}."
        )
    if not overwrite:
        raise destination.already_exists()
    if not destination.is_local:
        raise ExistsError(
            f"{destination} can't be replaced in one step on this storage, so a failure would lose "
            "it. Write to a new name, or use an .npz or .h5, which can be."
        )
    try:
        others = strangers(destination)
    except WeightpackError as error:
        raise ExistsError(
            f"{destination} is never replaced, since we can't tell that it is an archive. "
            f"Delete it yourself, or choose another destination. ({error})"
        ) from None
    if others:
        raise ExistsError(
            f"{destination} holds {some(others)} beside the archive, and replacing it would "
            "delete them. Move them out, or choose another destination."
        )


def strangers(folder: Location) -> list[str]:
    """What else an archive's folder holds, which we must not delete with it."""
    entries = header.parse((folder / HEADER).read_whole(), folder)["tensors"]
    places = (str(entry.get("place")) for entry in entries)
    own = {HEADER, ATTACHMENTS, UNFINISHED, *_DESKTOP_LITTER, *places}
    return [name for name in folder.names() or () if name not in own]
