"""Tests of ``plot_importance``."""

import pytest

from gpuboost import plot_importance
from gpuboost.model.importance import IMPORTANCE_TYPES
from tests.plotting.figure_assertions import assert_legible, get_row_labels, get_strings


def get_bar_widths(ax):
    """Return the bar widths by feature name, from the bottom."""
    widths = [bar.get_width() for bar in ax.patches]
    return dict(zip(get_row_labels(ax), widths, strict=True))


@pytest.mark.parametrize("importance_type", IMPORTANCE_TYPES)
def test_bars_equal_scores_with_largest_on_top(binary_classifier, importance_type):
    widths = get_bar_widths(plot_importance(binary_classifier, importance_type=importance_type))
    assert widths == binary_classifier.get_booster().get_score(importance_type=importance_type)
    assert list(widths.values()) == sorted(widths.values())


def test_xgboost_keywords_apply_to_score_dict():
    ax = plot_importance(
        {"a": 1, "b": 3.14159, "c": 2},
        max_num_features=2,
        values_format="{v:.2f}",
        title=None,
        xlabel="Score",
        xlim=(0, 9),
        height=0.2,
        color="red",
    )
    assert get_bar_widths(ax) == {"c": 2, "b": 3.14159}
    assert get_strings(ax.texts) == ["2.00", "3.14"]
    assert ax.get_title() == ""
    assert ax.get_xlabel() == "Score"
    assert ax.get_ylabel() == "Top 2 of 3"
    assert ax.get_xlim() == (0, 9)
    assert ax.patches[0].get_facecolor() == (1, 0, 0, 1)


def test_show_values_false_omits_annotations():
    assert not plot_importance({"a": 1}, show_values=False).texts


def test_many_signed_scores_are_legible_on_small_axes(plt):
    scores = {f"feature {index}": 1000.0 * (index - 10) for index in range(35)}
    figure, ax = plt.subplots(figsize=(5, 4))
    plot_importance(scores, ax)
    assert_legible(figure)


@pytest.mark.parametrize(
    ("scores", "kwargs", "message"),
    [
        ({}, {}, "no feature is used"),
        ({"a": float("nan")}, {}, "'a' is nan"),
        ({"a": 1}, {"xlim": (1,)}, "xlim"),
        ({"a": 1}, {"max_num_features": 0}, "max_num_features"),
    ],
)
def test_invalid_arguments_raise(scores, kwargs, message):
    with pytest.raises(ValueError, match=message):
        plot_importance(scores, **kwargs)
