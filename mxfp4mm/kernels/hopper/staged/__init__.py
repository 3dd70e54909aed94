"""For more work: through shared memory to warpgroup MMAs."""

from .config import HopperStaged

__all__ = ["HopperStaged"]
