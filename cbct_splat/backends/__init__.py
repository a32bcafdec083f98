"""The three back ends, and the choice between them."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from cbct_splat.errors import BackendError
from cbct_splat.messages import notice

if TYPE_CHECKING:
    from cbct_splat.backends.protocol import Backend

NAMES = ("auto", "cuda", "cpu", "reference")


def get_backend(choice: str | Backend = "auto") -> Backend:
    """The back end of that name. "auto" is CUDA where it works, and the CPU elsewhere."""
    if hasattr(choice, "project") and not isinstance(choice, str):
        return choice
    if choice == "auto":
        return get_backend(_best_name())
    if choice == "cuda":
        from cbct_splat.backends.cuda import CudaBackend

        return CudaBackend()
    if choice == "cpu":
        from cbct_splat.backends.cpu import CpuBackend

        return CpuBackend()
    if choice == "reference":
        from cbct_splat.backends.reference import ReferenceBackend

        return ReferenceBackend()
    raise BackendError(f"there is no back end {choice!r}: choose from {', '.join(NAMES)}")


@cache
def _best_name() -> str:
    try:
        return get_backend("cuda").name
    except BackendError as error:
        notice(f"Running on the CPU: {error}")
        return "cpu"
