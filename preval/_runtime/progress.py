"""Report the progress and the deferred warnings of a fit."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")


class Progress:
    """If ``verbose``, shows a progress bar on stderr for each pass over X or over λ."""

    def __init__(self, verbose: bool) -> None:
        self._stage, self._tqdm = "", None
        self._warnings: dict[str, str] = {}
        if verbose:
            try:
                from tqdm import tqdm
            except ImportError:
                raise ImportError("verbose=True needs tqdm: pip install tqdm") from None
            self._tqdm = tqdm

    def defer_warning(self, topic: str, message: str) -> None:
        """A fit may repeat its steps, so only the last message on each topic is kept."""
        self._warnings[topic] = message

    def emit_warnings(self) -> None:
        for message in self._warnings.values():
            warnings.warn(message, stacklevel=2)

    def set_stage(self, name: str) -> None:
        self._stage = name

    def track(self, steps: Iterable[Item]) -> Iterable[Item]:
        """Wrap ``steps`` in a progress bar, if they are the first loop of the current stage."""
        stage, self._stage = self._stage, ""
        return self._tqdm(steps, desc=stage) if self._tqdm and stage else steps

    @contextmanager
    def report_stage(self, name: str) -> Iterator[None]:
        """Report a stage that consists of a single step."""
        self.set_stage(name)
        for _ in self.track([None]):
            yield


SILENT = Progress(False)
