"""Draw a ``TreeLayout`` with Matplotlib artists.

This module imports Matplotlib at the top level, so it must itself be imported lazily.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from gpuboost.plotting.axes import POINTS_PER_INCH, Axes, get_size_in_points
from gpuboost.plotting.text import LITERAL_TEXT
from gpuboost.plotting.tree_layout import FONT_SIZE, TreeLayout

_TEXT_STYLE = {"ha": "center", "va": "center", "fontsize": FONT_SIZE, **LITERAL_TEXT}
_MIN_FONT_SIZE = 1.0  # the smallest that Matplotlib renders


def create_text_measurer() -> Callable[[str], np.ndarray]:
    """Return a cached function that gives the (width, height) of a string in points."""
    figure = Figure(dpi=200)
    text_artist = figure.text(0, 0, "", **_TEXT_STYLE)

    @cache
    def measure_text(text: str) -> np.ndarray:
        text_artist.set_text(text)
        return get_size_in_points(text_artist)

    return measure_text


class FontScaler(Artist):
    """An invisible artist that scales ``texts`` to fit their boxes on every draw.

    It is drawn before the texts, so the font size follows any resize, layout change or zoom.
    ``max_sizes`` has shape (n_texts, 2): the width and height available to each text, in data
    units. The texts are hidden if they do not fit at the minimum font size.
    """

    def __init__(self, texts: list[Any], max_sizes: np.ndarray) -> None:
        super().__init__()
        self._texts = texts
        self._max_sizes = max_sizes
        self.set(zorder=-1, in_layout=False)

    def draw(self, renderer: Any) -> None:
        unit_corners = self.get_transform().transform([(0, 0), (1, 1)])
        pixels_per_unit = np.abs(unit_corners[1] - unit_corners[0])
        font_size = FONT_SIZE * pixels_per_unit.min() * POINTS_PER_INCH / self.figure.dpi
        # Glyphs snap to pixels, so text width is not exactly proportional to font size.
        while font_size >= _MIN_FONT_SIZE:
            for text in self._texts:
                text.set(fontsize=font_size, visible=True)
            pixel_sizes = [text.get_window_extent(renderer).size for text in self._texts]
            if (pixel_sizes <= self._max_sizes * pixels_per_unit).all():
                return
            font_size *= 0.9
        for text in self._texts:
            text.set_visible(False)


def _add_text(ax: Axes, center: np.ndarray, text: str, color: Any) -> Any:
    x, y = center
    return ax.text(x, y, text, color=color, clip_on=True, in_layout=False, **_TEXT_STYLE)


def draw_tree(
    ax: Axes,
    layout: TreeLayout,
    box_styles: Mapping[str, Mapping[str, Any]],
    branch_colors: Mapping[str, Any],
) -> None:
    """Add the boxes, edges and labels of ``layout`` to ``ax``.

    ``box_styles`` maps each ``NodeBox.kind`` to its "fillcolor", "color" and "fontcolor".
    ``branch_colors`` has the keys "yes" and "no".
    """
    texts = []
    max_text_sizes = []
    edges = []
    edge_colors = []
    for box_index, box in enumerate(layout.boxes):
        style = box_styles[box.kind]
        center = layout.box_centers[box_index]
        size = layout.box_sizes[box_index]
        patch = FancyBboxPatch(
            center - size / 2,
            width=size[0],
            height=size[1],
            boxstyle="round,pad=0,rounding_size=3",
            facecolor=style["fillcolor"],
            edgecolor=style["color"],
            linestyle="--" if box.kind == "collapsed" else "-",
            linewidth=0.8,
        )
        ax.add_artist(patch)
        texts.append(_add_text(ax, center, box.text, style["fontcolor"]))
        max_text_sizes.append(size)
        if box.edge_label:
            edge_color = branch_colors[box.edge_label.removesuffix(", missing")]
            edges.append(layout.edge_vertices[box_index])
            edge_colors.append(edge_color)
            label_center = layout.edge_label_centers[box_index]
            texts.append(_add_text(ax, label_center, box.edge_label, edge_color))
            max_text_sizes.append(layout.edge_label_sizes[box_index])
    ax.add_collection(LineCollection(edges, colors=edge_colors, linewidths=1), autolim=False)
    ax.add_artist(FontScaler(texts, np.array(max_text_sizes)))
