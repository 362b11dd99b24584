"""The seam between the library and a kind of asynchronous work. It is provisional."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from aiotensor._markers import Marker


class Backend(ABC):
    """Places markers for one kind of leaf. It knows nothing of event loops."""

    @abstractmethod
    def claims(self, leaf: Any) -> bool:
        """Whether this back end can tell when `leaf` is ready."""

    @abstractmethod
    def place(self, leaves: Sequence[Any], stream: torch.Stream | None) -> list[Marker]:
        """Markers that cover the work queued so far for `leaves`, all of which it has claimed.

        It runs on the caller's thread, so it must not wait. Every marker must finish, from any
        thread, and a failure of the work belongs in the marker and is not raised here.
        """

    def fetch(self, leaves: Sequence[Any], values: dict[int, Any]) -> Marker | None:
        """Starts copies to the host, which are in `values`, by id, when the marker finishes.

        None leaves the copies to the transfers, which know tensors on streams.
        """
        return None
