"""When the log is written: neither engine has a call that tells a plug-in of a whole model."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .report import Report


class Finisher:
    """Comes before an engine's base of quantisation methods among a class's bases."""

    def process_weights_after_loading(self, ledger: "Ledger") -> None:
        ledger.finish()

    def create_weights(self, *_: Any, **__: Any) -> None:
        """There are none."""

    apply = create_weights


class Ledger(nn.Module):
    """A module without tensors, whose method is told when the model is whole.

    All layers hold it as their `mxfp4mm_ledger`, since an engine may drop some, such as a tower for images.
    """

    def __init__(self, report: Report, finisher: Finisher, holder: Any) -> None:
        """Until then it is the `holder`'s `mxfp4mm_ledger`."""
        super().__init__()
        self.report, self.quant_method, self.holder = report, finisher, holder
        self.when_whole: list[Callable[[], None]] = []  # They run only if we took some layer.
        holder.mxfp4mm_ledger = self

    def finish(self) -> None:
        del self.holder.mxfp4mm_ledger, self.quant_method  # With a method, the engine would list this among the layers.
        for step in self.when_whole if self.report.taken else ():
            step()
        self.when_whole.clear()
        self.report.write()
