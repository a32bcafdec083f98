"""The `cbct-splat` command. Each command imports what it needs when it runs, so that --help is instant."""

from __future__ import annotations

from typing import Any

import click

from cbct_splat import __version__
from cbct_splat.cli.describe import info, init
from cbct_splat.cli.reconstruct import compare, reconstruct
from cbct_splat.cli.simulate import demo, simulate
from cbct_splat.errors import BackendError, InputError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, BackendError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException(f"out of memory: bin the scan (--bin) or take larger voxels. {error}") from error


@click.group(
    cls=_Commands,
    commands=[demo, reconstruct, compare, simulate, info, init],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Cone-beam CT reconstruction without metal artifacts."""
