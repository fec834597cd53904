"""Draws panels as PNGs."""

import dataclasses
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis, YAxis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from moekit.bench.harness.schema import OURS
from moekit.tools.report import panels
from moekit.tools.report.naming import labels
from moekit.tools.report.panels import Panel
from moekit.tools.report.result import Result

Styles = Mapping[str, dict[str, Any]]

_COLUMNS = 3
_PANELS_PER_FIGURE = 9
_PANEL_INCHES = (4.6, 3.5)
_DPI = 110
# Ours are blue. With the markers, the rest can be told apart by a colour-blind reader too.
_OUR_COLOURS = ("#0050c8", "#3fa7f0", "#00204d", "#7a6ff0", "#00b5c2", "#5a1f9e")
_PEER_COLOURS = ("#d55e00", "#009e73", "#cc79a7", "#e69f00", "#666666", "#8c510a", "#a6a600")
_MARKERS = "os^DvP*X<>"
_ROOF_COLOUR = "#444444"
_MIN_BAR_ROWS = 4
_MAX_LABEL = 48
# Text from records is never a formula.
_SETTINGS: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9}


@dataclasses.dataclass(frozen=True)
class Plot:
    kind: str
    caption: str
    png: bytes


def draw(results: Sequence[Result], title: str) -> Iterator[Plot]:
    """Every plot that the results of one benchmark on one machine have data for."""
    for kind, (caption, choose, paint) in _KINDS.items():
        chosen = choose(results)
        names = [name for panel in chosen for name in panel.series]
        styles = _styles([*labels(results).values(), *names])
        for start in range(0, len(chosen), _PANELS_PER_FIGURE):
            shown = chosen[start : start + _PANELS_PER_FIGURE]
            yield Plot(kind, caption, _figure(f"{caption}: {title}", shown, paint, styles))


def _styles(names: Iterable[str]) -> Styles:
    ours, peers = itertools.cycle(_OUR_COLOURS), itertools.cycle(_PEER_COLOURS)
    ordered = sorted(set(names), key=lambda name: (not name.startswith(OURS), name))
    return {
        name: {
            "color": next(ours if name.startswith(OURS) else peers),
            "marker": marker,
            "markersize": 5.5,
            "linewidth": 2.2 if name.startswith(OURS) else 1.3,
            "zorder": 4 if name.startswith(OURS) else 3,
        }
        for name, marker in zip(ordered, itertools.cycle(_MARKERS))
    }


def _figure(
    title: str, shown: Sequence[Panel], paint: Callable[[Axes, Panel, Styles], None], styles: Styles
) -> bytes:
    columns = 2 if len(shown) == 4 else min(len(shown), _COLUMNS)
    rows = math.ceil(len(shown) / columns)
    width = _PANEL_INCHES[0] * max(columns, 1.5)
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, _PANEL_INCHES[1] * rows + 0.9), layout="constrained")
        figure.suptitle(_wrap(title, int(11 * width)), fontweight="bold")
        for index, panel in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, index)
            axes.set_title(_wrap(panel.title, 44), fontsize=9)
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_axisbelow(True)
            paint(axes, panel, styles)
        names = [name for name in styles if any(name in panel.series for panel in shown)]
        figure.legend(
            [Line2D([], [], **styles[name]) for name in names],
            [_clip(name) for name in names],
            loc="outside lower center",
            ncols=max(1, min(len(names), int(12 * width / (8 + max(map(len, names)))))),
            frameon=False,
        )
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=_DPI, metadata={"Software": None})
    return png.getvalue()


def _paint_time(axes: Axes, panel: Panel, styles: Styles) -> None:
    sizes = sorted({point.x for points in panel.series.values() for point in points})
    if len(sizes) == 1:
        _paint_bars(axes, panel, styles)
        if panel.x_label:
            axes.set_xlabel(f"median time at {panel.x_label}={sizes[0]:.12g}")
        return
    _plot(axes, panel, styles, linestyle="-")
    if len(sizes) <= 8:
        axes.set_xticks(sizes, [f"{size:.7g}" for size in sizes])
    _label(axes.yaxis, ticker.EngFormatter("s"))
    axes.set(xlabel=panel.x_label, ylabel="median time (lower is better)")


def _paint_bars(axes: Axes, panel: Panel, styles: Styles) -> None:
    times = {name: panel.series[name][0].y for name in styles if name in panel.series}
    colours = [styles[name]["color"] for name in times]
    bars = axes.barh(range(len(times)), list(times.values()), height=0.6, color=colours)
    seconds = ticker.EngFormatter("s")
    axes.bar_label(bars, [seconds(float(f"{time:.3g}")) for time in times.values()], padding=3)
    axes.set_yticks(range(len(times)), [_wrap(_clip(name), 22) for name in times])
    axes.set_ylim(max(len(times), _MIN_BAR_ROWS) - 0.5, -0.5)
    axes.margins(x=0.25)
    axes.xaxis.set_major_formatter(seconds)
    axes.locator_params(axis="x", nbins=4)
    axes.set_xlabel("median time")


def _paint_error(axes: Axes, panel: Panel, styles: Styles) -> None:
    _plot(axes, panel, styles, linestyle="none", margin=0.2)
    for name, points in panel.series.items():
        # Ours are named on the left and peers on the right, so that near neighbours stay legible.
        ours = name.startswith(OURS)
        for point in points:
            axes.annotate(
                _clip(point.tag),
                (point.x, point.y),
                xytext=(-5, -9) if ours else (5, 3),
                textcoords="offset points",
                horizontalalignment="right" if ours else "left",
                fontsize=7.5,
                color=styles[name]["color"],
                in_layout=False,
            )
    _label(axes.xaxis, ticker.EngFormatter("s"))
    axes.set(xlabel="median time (lower left is better)", ylabel=panel.y_label)


def _paint_roofline(axes: Axes, panel: Panel, styles: Styles) -> None:
    intensities = [point.x for points in panel.series.values() for point in points]
    ridges = [peak / panel.bandwidth for peak in panel.peaks.values() if panel.bandwidth]
    low, high = min(intensities + ridges) / 2, max(intensities + ridges) * 4
    x = np.sort(np.array([low, high, *ridges]))
    roofs = {
        f"{name.removeprefix('peak_').removesuffix('_TOPS')} {peak / 1e12:.3g} TOPS": peak
        for name, peak in sorted(panel.peaks.items(), key=lambda item: -item[1])
    }
    slope = panel.bandwidth * x if panel.bandwidth else np.full_like(x, np.inf)
    for peak in roofs.values() or ([np.inf] if panel.bandwidth else []):
        axes.plot(x, np.minimum(slope, peak), color=_ROOF_COLOUR, linewidth=1.2)
    notes = [*roofs, *([f"memory {panel.bandwidth / 1e9:.4g} GB/s"] if panel.bandwidth else [])]
    text = "\n".join(["measured limits:", *map(_clip, notes)] if notes else ["no measured limits"])
    axes.text(0.98, 0.03, text, transform=axes.transAxes, ha="right", va="bottom", fontsize=8)
    _plot(axes, panel, styles, linestyle="none")
    _label(axes.yaxis, ticker.FuncFormatter(lambda rate, _: f"{rate / 1e12:g}"))
    axes.set(xlabel="operations per byte", ylabel="TOPS (the line is the limit)")


def _plot(axes: Axes, panel: Panel, styles: Styles, linestyle: str, margin: float = 0.06) -> None:
    axes.set(xscale="log", yscale="log")
    for name, points in panel.series.items():
        x, y = [point.x for point in points], [point.y for point in points]
        axes.plot(x, y, linestyle=linestyle, **styles[name])
    axes.margins(margin)
    axes.grid(color="#e6e6e6")
    for axis in (axes.xaxis, axes.yaxis):
        _label(axis, ticker.StrMethodFormatter("{x:g}"))


def _label(axis: Axis, formatter: ticker.Formatter) -> None:
    """Gives a logarithmic axis plain labels, and enough of them however short it is."""
    low, high = sorted(axis.get_data_interval())
    decades = math.log10(high / low)
    if decades < 0.6:
        axis.set_major_locator(ticker.MaxNLocator(4))
    else:
        steps = (1, 2, 5) if decades < (2.5 if isinstance(axis, YAxis) else 1.5) else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=steps))
    axis.set_major_formatter(formatter)
    axis.set_minor_locator(ticker.NullLocator())


def _clip(text: str, length: int = _MAX_LABEL) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= length else text[: length - 3] + "..."


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(_clip(text, 3 * width), width, break_on_hyphens=False)


_KINDS = {
    "time": ("Time against size", panels.time_against_size, _paint_time),
    "roofline": ("Roofline", panels.roofline, _paint_roofline),
    "error": ("Error against speed", panels.error_against_speed, _paint_error),
}
