"""Whether an engine's weights are whole, so that it may serve."""

import torch.distributed as dist

import commpool
from commpool.torch._engines.parameters import Marks, Parameters, some_of
from commpool.torch._weights.team import Team


class Integrity:
    """Lost parameters are whole again once each has been written, by whatever loader."""

    def __init__(self, ranks: dist.ProcessGroup) -> None:
        self._ranks = ranks
        self._lost: Parameters = {}
        self._cause = ""
        self._marks: Marks | None = None  # Only while the memory is on the GPU.

    def lose(self, parameters: Parameters, cause: str) -> None:
        self._lost, self._cause, self._marks = parameters, cause, None

    def fail(self, parameters: Parameters, cause: str) -> None:
        """A load has failed, and may have changed these. The memory is on the GPU."""
        if parameters:
            self.lose(parameters, cause)
            self.watch()
        self._cause = cause

    def restore(self) -> None:
        """A load that makes its own checks has gone well."""
        self.lose({}, "")

    def watch(self) -> None:
        """The memory is on the GPU, where anybody may load into it."""
        if self._lost and self._marks is None:
            self._marks = Marks(self._lost)

    def look_away(self) -> None:
        """The memory is about to leave."""
        self._update()
        self._marks = None

    @property
    def whole(self) -> bool:
        self._update()
        return not self._lost

    def check(self) -> None:
        """Raise unless this rank's weights are whole."""
        if not self.whole:
            raise commpool.FailedPrecondition(
                "the engine's weights are incomplete until an update succeeds, which must come "
                f"before the KV cache wakes. It lacks {some_of(self._lost)}. "
                f"The cause: {self._cause}"
            )

    def check_together(self) -> None:
        """Every rank raises if any has to."""
        team = Team(self._ranks)
        with team.attempt():
            self.check()
        team.gather(None)

    def _update(self) -> None:
        if self._marks is not None:
            self._lost = {name: self._lost[name] for name in self._marks.left() & set(self._lost)}
            if not self._lost:
                self.restore()
