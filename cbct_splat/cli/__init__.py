"""The `cbct-splat` command. Each command imports what it needs when it runs, so that --help is instant."""

from __future__ import annotations

from typing import Any

import click

from cbct_splat import __version__
from cbct_splat.cli.batch import batch
from cbct_splat.cli.describe import info, init
from cbct_splat.cli.reconstruct import compare, reconstruct
from cbct_splat.cli.simulate import demo, simulate
from cbct_splat.errors import MENDABLE, explained
from cbct_splat.messages import printed


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with printed():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except MENDABLE as error:
            raise click.ClickException(explained(error)) from error


@click.group(
    cls=_Commands,
    commands=[demo, reconstruct, batch, compare, simulate, info, init],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Cone-beam CT reconstruction without metal artifacts."""
