"""Tests of ``plot_shap_summary`` and ``plot_waterfall``."""

import numpy as np
import pytest

from gpuboost import GPUBoostRegressor, plot_shap_summary, plot_waterfall
from tests.plotting.figure_assertions import (
    assert_legible,
    get_legend_labels,
    get_row_labels,
    get_strings,
)


def get_feature_collections(ax, feature_name):
    """Return the scatter collections of a feature: present values first, then missing values."""
    y = get_row_labels(ax).index(feature_name)
    return [
        collection
        for collection in ax.collections
        if (abs(collection.get_offsets()[:, 1] - y) < 0.5).all()
    ]


def get_sorted_x_values(collection):
    return np.sort(np.asarray(collection.get_offsets())[:, 0])


def get_bar_endpoints(ax):
    """Return the start and the end x coordinates of the waterfall bars, from the bottom."""
    start_xs = np.array([bar.get_x() for bar in ax.patches])
    widths = np.array([bar.get_width() for bar in ax.patches])
    return start_xs, start_xs + widths


def test_summary_plots_all_values_and_separates_missing(binary_classifier, X):
    shap_values = binary_classifier.explain(X).values
    is_missing = X["income"].isna().to_numpy()
    ax = plot_shap_summary(binary_classifier, X)
    assert get_row_labels(ax) == X.columns[np.abs(shap_values).mean(axis=0).argsort()].tolist()
    present, missing = get_feature_collections(ax, "income")
    assert np.array_equal(get_sorted_x_values(present), np.sort(shap_values[~is_missing, 0]))
    assert np.array_equal(get_sorted_x_values(missing), np.sort(shap_values[is_missing, 0]))
    assert np.corrcoef(present.get_offsets()[:, 0], present.get_array())[0, 1] > 0.7
    assert missing.get_array() is None
    assert get_legend_labels(ax) == ["category", "missing"]


def test_summary_colors_ordered_categories_and_annotates_unordered(binary_classifier, X):
    ax = plot_shap_summary(binary_classifier.get_booster(), X)
    assert get_feature_collections(ax, "job")[0].get_array() is None
    assert get_strings(ax.texts) == ["cook", "pilot"]
    assert len(set(get_feature_collections(ax, "grade")[0].get_array())) == 3
    negative_class_ax = plot_shap_summary(binary_classifier, X, output="no")
    assert get_strings(negative_class_ax.texts) == ["pilot", "cook"]


def test_unseen_category_is_plotted_as_missing_and_keeps_its_name(binary_classifier, X):
    explanation = binary_classifier.explain(X[:1].assign(job="judge", income=0.5))
    assert get_legend_labels(plot_shap_summary(explanation)) == ["missing"]
    assert "job = judge" in get_strings(plot_waterfall(explanation).get_yticklabels())


def test_summary_sample_includes_extreme_values(binary_classifier, X):
    explanation = binary_classifier.explain(X)[np.arange(100_000) % len(X)]
    explanation.values[[5, 77_777], 1] = [-40, 50]
    ax = plot_shap_summary(explanation, max_num_features=2)
    (collection,) = get_feature_collections(ax, "job")
    x_values = get_sorted_x_values(collection)
    assert len(x_values) == 3000
    assert (x_values[0], x_values[-1]) == (-40, 50)
    assert "3,000 of 100,000 rows" in ax.get_xlabel()
    assert ax.get_ylabel() == "Top 2 of 5"


@pytest.mark.parametrize("max_num_features", [None, 2])
def test_waterfall_spans_base_value_to_margin(binary_classifier, X, max_num_features):
    row_index = int(X["income"].isna().argmax())
    base_value = binary_classifier.explain(X).base_values[row_index]
    margin = binary_classifier.predict(X, output_margin=True)[row_index]
    ax = plot_waterfall(binary_classifier, X, row=row_index, max_num_features=max_num_features)

    start_xs, end_xs = get_bar_endpoints(ax)
    assert [*start_xs, margin] == pytest.approx([base_value, *end_xs])
    annotated_values = [float(text) for text in get_strings(ax.texts)]
    assert annotated_values == pytest.approx([*(end_xs - start_xs), base_value, margin], rel=1e-3)
    labels = get_strings(ax.get_yticklabels())
    if max_num_features is None:
        assert "income = missing" in labels
        assert f"day = {X['day'][row_index].date()}" in labels
        assert f"grade = {X['grade'][row_index]}" in labels
    else:
        assert labels[:2] == ["base value", "3 other features"]


def test_multiclass_waterfall_defaults_to_predicted_class(multiclass_classifier, X):
    X = X[:5]
    margins = multiclass_classifier.predict(X, output_margin=True)[-1]
    ax = plot_waterfall(multiclass_classifier, X, row=-1)
    assert ax.get_xlabel() == f"Margin of class {multiclass_classifier.predict(X)[-1]}"
    _, end_xs = get_bar_endpoints(ax)
    assert end_xs[-1] == pytest.approx(margins.max())
    _, end_xs = get_bar_endpoints(plot_waterfall(multiclass_classifier, X, row=4, output="mid"))
    assert end_xs[-1] == pytest.approx(margins[1])


def test_multiclass_summary_requires_output(multiclass_classifier, X):
    X = X[:5]
    ax = plot_shap_summary(multiclass_classifier, X, output="top")
    (collection,) = get_feature_collections(ax, "job")
    expected = np.sort(multiclass_classifier.explain(X).values[:, 1, 2])
    assert np.array_equal(get_sorted_x_values(collection), expected)
    with pytest.raises(ValueError, match=r"output must be one of \['low', 'mid', 'top'\]"):
        plot_shap_summary(multiclass_classifier, X)


@pytest.mark.parametrize("plot", [plot_shap_summary, plot_waterfall])
def test_model_without_splits_is_legible(plot):
    X = [[np.inf, np.nan], [1.0, np.nan]]
    model = GPUBoostRegressor(n_estimators=1).fit(X, [1, 1])
    assert_legible(plot(model, X).figure)


def test_invalid_arguments_raise(binary_classifier, X):
    explanation = binary_classifier.explain(X[:3])
    with pytest.raises(TypeError, match="rows to explain"):
        plot_waterfall(binary_classifier)
    with pytest.raises(TypeError, match="only with a model"):
        plot_shap_summary(explanation, X)
    with pytest.raises(ValueError, match="row must be from -3 to 2"):
        plot_waterfall(explanation, row=3)
    with pytest.raises(ValueError, match="no rows"):
        plot_shap_summary(explanation[:0])
