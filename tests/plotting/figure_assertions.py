"""Inspect the rendered text of a figure, and assert that it is legible."""

from unittest import mock

import numpy as np


def get_strings(text_artists):
    return [artist.get_text() for artist in text_artists]


def get_legend_labels(ax):
    return get_strings(ax.get_legend().get_texts())


def get_row_labels(ax):
    """Return the y tick labels from the bottom, with line wrapping undone."""
    return [label.replace("\n", " ") for label in get_strings(ax.get_yticklabels())]


def get_rendered_texts(figure):
    """Return the visible, non-empty Text artists that a draw of ``figure`` renders."""
    from matplotlib.text import Text

    figure.draw_without_rendering()
    with mock.patch.object(Text, "draw", autospec=True, side_effect=Text.draw) as draw:
        figure.set_layout_engine("none")
        figure.draw_without_rendering()
    texts = dict.fromkeys(call.args[0] for call in draw.call_args_list)
    return [text for text in texts if text.get_visible() and text.get_text()]


def find_overlapping_pairs(bboxes):
    """Return the index pairs of the bounding boxes that overlap by more than 0.01 pixels."""
    extents = np.array([bbox.extents for bbox in bboxes])
    starts_before_end = (extents[:, None, :2] < extents[None, :, 2:] - 0.01).all(axis=2)
    return np.argwhere(np.triu(starts_before_end & starts_before_end.T, 1)).tolist()


def is_inside(inner, outer):
    """Return whether the bounding box ``inner`` is within ``outer``, to half a pixel."""
    return (inner.min >= outer.min - 0.5).all() and (inner.max <= outer.max + 0.5).all()


def assert_legible(figure):
    """Assert that no text overlaps another, or is clipped by the figure or its Axes."""
    texts = get_rendered_texts(figure)
    bboxes = {text: text.get_window_extent() for text in texts}
    overlapping_texts = [
        (texts[first].get_text(), texts[second].get_text())
        for first, second in find_overlapping_pairs(bboxes.values())
    ]
    assert overlapping_texts == []
    assert get_strings(text for text in texts if not is_inside(bboxes[text], figure.bbox)) == []
    for ax in figure.axes:
        assert get_strings(text for text in ax.texts if not is_inside(bboxes[text], ax.bbox)) == []
