"""A home-made layout: `.npy` files, and an `info.json` from variable name to file name."""

from weightpack._core import limits, plain_json
from weightpack._core.contents import Contents
from weightpack._core.errors import UnsupportedError
from weightpack._core.tensor import Tensor
from weightpack._formats.foreign import npy
from weightpack._storage import Location

INDEX = "info.json"


def read(folder: Location) -> Contents:
    index = plain_json.parse_object(
        (folder / INDEX).read_whole(), folder / INDEX, folder.packed_size
    )
    limits.check(folder / INDEX, "the number of tensors", len(index), limits.TENSORS)
    tensors: dict[str, Tensor] = {}
    for name, file_name in index.items():
        if not isinstance(file_name, str):
            raise UnsupportedError(
                f"{folder / INDEX}: expected the name of a .npy file for {name!r}, found "
                f"{file_name!r:.40}. It should map each variable's name to its file, and no more."
            )
        location = folder.member(file_name)
        if not location.is_file() and location.plus(".npy").is_file():  # np.save adds the ending
            location = folder.member(f"{file_name}.npy")
        tensors |= npy.read_file(location.open(hold=False), name)
    step = int(folder.name) if folder.name.isdecimal() else None
    is_tensorflow = all(name.endswith(":0") for name in index)  # as only it names variables
    return Contents(tensors, format="npy folder", step=step, layout="tf" if is_tensorflow else None)
