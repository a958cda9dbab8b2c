"""Behavior common to all plot functions: layout, literal text, validation and lazy imports."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import gpuboost
from tests.plotting.figure_assertions import assert_legible, get_rendered_texts, get_strings

# Each plot function, adapted to the signature (model, X, **kwargs).
PLOT_FUNCTIONS = {
    "tree": lambda model, X, **kwargs: gpuboost.plot_tree(model, **kwargs),
    "importance": lambda model, X, **kwargs: gpuboost.plot_importance(model, **kwargs),
    "learning_curve": lambda model, X, **kwargs: gpuboost.plot_learning_curve(model, **kwargs),
    "summary": gpuboost.plot_shap_summary,
    "waterfall": gpuboost.plot_waterfall,
}
parametrize_plot = pytest.mark.parametrize("plot", PLOT_FUNCTIONS.values(), ids=PLOT_FUNCTIONS)


@parametrize_plot
def test_text_is_legible_on_new_figure(plot, binary_classifier, X):
    assert_legible(plot(binary_classifier, X).figure)


@parametrize_plot
@pytest.mark.parametrize("layout", [None, "constrained"])
def test_text_is_legible_on_user_axes(plot, binary_classifier, X, plt, layout):
    figure, (adjacent_ax, ax) = plt.subplots(1, 2, figsize=(9, 3.5), layout=layout)
    assert plot(binary_classifier, X, ax=ax) is ax
    assert_legible(figure)
    assert ax.get_tightbbox().x0 > adjacent_ax.bbox.x1
    assert plt.get_fignums() == [figure.number]


def test_text_is_legible_after_tight_layout(binary_classifier, plt):
    figure, ax = plt.subplots()
    gpuboost.plot_importance(binary_classifier, ax=ax)
    figure.tight_layout()
    assert_legible(figure)


def test_text_is_legible_on_axes_without_gridspec(binary_classifier, plt):
    ax = plt.figure().add_axes((0.05, 0.05, 0.9, 0.9))
    assert_legible(gpuboost.plot_importance(binary_classifier, ax=ax).figure)


def test_user_text_is_not_parsed_as_mathtext():
    pd = pytest.importorskip("pandas")
    name = "_a $x^$\n<b>"
    category = r"$\no$ \$5"
    label = "_$<50K_$"
    X = pd.DataFrame({name: pd.Categorical([category, "z"] * 20, [category, "z"], ordered=True)})
    X_unordered = X.astype(str)
    y = ["A", label] * 20
    model = gpuboost.GPUBoostClassifier(n_estimators=1).fit(X, y)
    unordered_model = gpuboost.GPUBoostClassifier(n_estimators=1).fit(X_unordered, y)
    all_strings = [name, category, label]
    for ax, expected_strings in [
        (gpuboost.plot_tree(model), all_strings),
        (gpuboost.plot_importance(model, title=category, xlabel=label), all_strings),
        (gpuboost.plot_learning_curve({name: {category: [1, 2]}}), [name, category]),
        (gpuboost.plot_shap_summary(unordered_model, X_unordered), all_strings),
        (gpuboost.plot_waterfall(model, X), all_strings),
    ]:
        texts = get_rendered_texts(ax.figure)
        literal_text = " ".join(get_strings(text for text in texts if not text.get_parse_math()))
        for expected in expected_strings:
            assert expected in literal_text


@parametrize_plot
def test_invalid_model_or_axes_raises(plot, binary_classifier, X):
    with pytest.raises(NotFittedError):
        plot(gpuboost.GPUBoostClassifier(), X)
    with pytest.raises(TypeError, match="Expected a fitted"):
        plot("model.json", X)
    with pytest.raises(TypeError, match="ax must be one Matplotlib Axes"):
        plot(binary_classifier, X, ax=np.empty(2))


@parametrize_plot
def test_missing_matplotlib_raises_import_error(plot, binary_classifier, X, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        with pytest.raises(ImportError, match="pip install matplotlib"):
            plot(binary_classifier, X)


def test_importing_gpuboost_does_not_import_matplotlib():
    code = "import sys, gpuboost; sys.exit('matplotlib' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert process.returncode == 0
