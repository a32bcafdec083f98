"""Outputs that appear whole or not at all, and replace nothing but an earlier output, when asked.

They are written into `new` in a scratch folder. A plan is saved, the earlier files move into `old`, and the new ones
take their place. If that stops halfway, the plan undoes it: at once, or after a kill when the folder is next used.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from cbct_splat.errors import InputError
from cbct_splat.messages import notice

PARTIAL = ".cbct-splat-partial-"
_NEW, _OLD, _PLAN, _LOCK = "new", "old", "plan.json", "lock"
_FILLED_IN = ".toml"  # what the user typed into such a file is kept when it is replaced

Lister = Callable[[Path], list[str]]  # the files in a folder that an earlier output calls its own


def files_in(folder: Path) -> list[str]:
    """At any depth. A link counts as a file, and is not followed."""
    return sorted((place / name).relative_to(folder).as_posix() for place, _, names in folder.walk() for name in names)


def is_real_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def check_free(folder: Path, names: Iterable[str], overwrite: bool, earlier: Lister) -> None:
    """Fail now, not after the work, if those entries cannot go into `folder`."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write into {folder}: {nearest} is not a folder that you may change")
    recover(folder)
    ours = {name.split("/")[0] for name in earlier(folder)}
    for name in (name for name in names if os.path.lexists(folder / name)):
        if name not in ours:
            raise _in_the_way(folder / name)
        if not overwrite:
            raise InputError(
                f"{folder / name} exists already: choose another place, or ask to overwrite it (--overwrite)"
            )


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} exists already, and no earlier result lists it as its own, so it is never overwritten: "
        "choose another place, or move it away"
    )


@contextmanager
def staged(folder: Path, overwrite: bool, earlier: Lister | None = None, last: str = "") -> Iterator[Path]:
    """A scratch folder whose entries move into `folder` once the block has ended well.

    With `overwrite`, all that `earlier` lists makes way for them. Without `earlier`, the user has named each file.
    The entry `last` vouches for the others, so the old one goes first and the new one comes last.
    """
    recover(folder)
    scratch = folder / f"{PARTIAL}{secrets.token_hex(4)}"
    scratch.mkdir(parents=True)
    try:
        with FileLock(scratch / _LOCK):
            try:
                (scratch / _OLD).mkdir()
                (scratch / _NEW).mkdir()
                yield scratch / _NEW
                names = sorted(os.listdir(scratch / _NEW), key=lambda name: name == last)
                old = earlier(folder) if earlier else [name for name in names if (folder / name).is_file()]
                check_free(folder, names, overwrite, lambda _: old)
                for name in (name for name in old if overwrite and name.endswith(_FILLED_IN)):
                    _back_up(folder / name)
                _exchange(scratch, names, sorted(old, key=lambda name: name != last) if overwrite else [])
            finally:
                _settle(scratch)
    finally:
        if not (scratch / _PLAN).exists():
            shutil.rmtree(scratch, ignore_errors=True)


def recover(folder: Path) -> None:
    """Clear away what killed runs left in `folder`, and put back what they had begun to replace."""
    for scratch in folder.glob(f"{PARTIAL}*"):
        if all(map(is_real_folder, (scratch, scratch / _OLD, scratch / _NEW))) and os.access(scratch, os.W_OK):
            with suppress(Timeout):  # which a run that is still writing gives
                with FileLock(scratch / _LOCK, timeout=0):
                    _settle(scratch)
                shutil.rmtree(scratch, ignore_errors=True)


def _back_up(path: Path) -> None:
    backup = next(free for k in count(1) if not os.path.lexists(free := f"{path}.{k}.bak"))
    shutil.copy2(path, backup)
    notice(f"The earlier {path.name} is kept as {backup}")


def _arrivals(new: Path, folder: Path, name: str) -> list[str]:
    """A folder moves in whole, unless one of its name is there, which may hold files of the user's."""
    if not (is_real_folder(new / name) and is_real_folder(folder / name)):
        return [name]
    return [each for entry in os.listdir(new / name) for each in _arrivals(new, folder, f"{name}/{entry}")]


def _mark(path: Path) -> list[int]:
    """What tells a file from another that is later put in its place."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _exchange(scratch: Path, names: list[str], old: list[str]) -> None:
    folder, new = scratch.parent, scratch / _NEW
    plan = {each: _mark(new / each) for name in names for each in _arrivals(new, folder, name)}
    (draft := scratch / "draft").write_text(json.dumps(plan), encoding="utf-8")
    for path in [draft, *(new / name for name in files_in(new))] if old else ():
        _flush(path)  # or a power cut could leave neither the old nor the new
    draft.replace(scratch / _PLAN)
    for name in old:
        _move(name, folder, scratch / _OLD)
    for name in plan:
        _move(name, new, folder)


def _move(name: str, source: Path, target: Path) -> None:
    """Never over anything, and never through a link to another place."""
    for root in (source, target):
        if not (root / name).parent.resolve().is_relative_to(root.resolve()):
            raise _in_the_way((root / name).parent)
    if os.path.lexists(target / name):
        raise _in_the_way(target / name)
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).replace(target / name)


def _settle(scratch: Path) -> None:
    """Finish an exchange in which all has arrived, and undo any other. It can itself be stopped and run again."""
    if not (scratch / _PLAN).exists():
        return
    folder, new, old = scratch.parent, scratch / _NEW, files_in(scratch / _OLD)
    plan = json.loads((scratch / _PLAN).read_text(encoding="utf-8"))
    arrived = [name for name in plan if not os.path.lexists(new / name)]
    if len(arrived) == len(plan):
        for emptied in sorted({place for name in old for place in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (folder / emptied).rmdir()
    else:
        for name in arrived:
            if os.path.lexists(folder / name) and _mark(folder / name) == plan[name]:
                _move(name, folder, new)
        try:
            for name in sorted(old, key=lambda name: name == list(plan)[-1]):
                _move(name, scratch / _OLD, folder)
        except (InputError, OSError) as error:
            error.add_note(f"The rest of the earlier result is in {scratch / _OLD}, and goes back once it can.")
            raise
    (scratch / _PLAN).unlink()
