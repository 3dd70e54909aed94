"""The picture that `--plot` draws."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..bench.cases import InputError
from .export import require_new_file, write_new_file


def require_drawable(file: Path) -> None:
    """Refuse now what would fail after the measurements."""
    require_new_file(file)
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise InputError("--plot needs matplotlib: pip install matplotlib") from None
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{file} needs the suffix of a picture, such as .png, .svg or .pdf")


def draw(
    file: Path,
    title: str,
    labels: Sequence[str],
    names: Sequence[str],
    panels: Mapping[str, Sequence[Mapping[str, float]]],
    axis: str,
) -> None:
    """For each quantity in `panels`, a cluster of bars for each label, and in it a bar for each name."""
    from matplotlib.figure import Figure

    size = max(7.0, 0.42 * len(labels) * len(names) * len(panels)), 4.2
    figure, width = Figure(figsize=size, layout="constrained"), 0.84 / len(names)
    for axes, (quantity, values) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for index, name in enumerate(names):
            positions = [place + (index - (len(names) - 1) / 2) * width for place in range(len(labels))]
            bars = axes.bar(positions, [row.get(name, math.nan) for row in values], width, label=name)
            axes.bar_label(bars, fmt=lambda value: f"{value:.{1 if value < 100 else 0}f}", fontsize=7)
        axes.set_xticks(range(len(labels)), labels)
        axes.set(xlabel=axis, ylabel=quantity)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, dpi=130, format=file.suffix[1:].lower())
    write_new_file(file, picture.getvalue())
