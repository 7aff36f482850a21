"""Options that several commands have."""

import json
from typing import Any

import click


def pairs(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, equals, value in (item.partition("=") for item in given):
        if not equals:
            raise click.BadParameter(f"expected {option.metavar}, found no '='")
        if found.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given twice")
    return found


def _storage(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    def parsed(value: str) -> Any:
        try:
            return json.loads(value) if value in ("true", "false") or value[:1] == "{" else value
        except ValueError:
            raise click.BadParameter("a value that starts with '{' must be JSON") from None

    return {key: parsed(value) for key, value in pairs(context, option, given).items()}


storage = click.option(
    "--storage-option",
    "storage_options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_storage,
    help="For the client of a URL, such as anon=true or endpoint_url=URL.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
pattern = click.option(
    "--pattern", help="The names of an older script's checkpoints, such as 'iter_{step}.model.npz'."
)
force = click.option("-f", "--force", is_flag=True, help="Replace the destination, in one step.")
compress = click.option("--compress", is_flag=True, help="Deflate an npz or an h5.")
format = click.option(
    "--format",
    metavar="FORMAT",
    help="directory, npz, h5, safetensors, pytorch or checkpoint, where the ending does not tell.",
)
include = click.option("--include", metavar="GLOB", multiple=True, help="Keep only these tensors.")
exclude = click.option("--exclude", metavar="GLOB", multiple=True, help="Leave out these tensors.")
graph = click.option(
    "--graph", metavar="FILE", help="The model's graph, for a source that carries none."
)
no_graph = click.option("--no-graph", is_flag=True, help="Leave out the model's graph.")
no_optimizer = click.option("--no-optimizer", is_flag=True, help="Keep only weights and averages.")
