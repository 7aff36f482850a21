"""A checkpoint's prefix, which is no file itself but the start of its files' names."""

from weightpack._formats.foreign.tensorflow import bundle, v1
from weightpack._storage import Location


def is_prefix(location: Location) -> bool:
    return (
        location.plus(".index").is_file()
        or bundle.data_file(location, 0, 1).is_file()
        or bool(shard_counts(location))
    )


def shard_counts(prefix: Location) -> set[str]:
    return {match["count"] for match in prefix.parts(v1.SHARD)}
