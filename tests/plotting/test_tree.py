"""Tests of ``plot_tree``."""

import re

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor, plot_tree
from tests.plotting.figure_assertions import (
    assert_legible,
    find_overlapping_pairs,
    get_strings,
    is_inside,
)

pd = pytest.importorskip("pandas")

GRADES = pd.Categorical(list("DCBA"), list("DCBA"), ordered=True)


def get_box_texts(ax):
    """Return the Text artists of the node boxes, without the edge labels."""
    return [text for text in ax.texts if not re.fullmatch("(yes|no)(, missing)?", text.get_text())]


def count_leaves(ax):
    """Count the leaf boxes plus the leaves of the collapsed subtrees."""
    all_text = "\n".join(get_strings(ax.texts))
    n_collapsed_leaves = sum(int(count) for count in re.findall(r"(\d+) leaves", all_text))
    n_leaf_boxes = len(re.findall(r"^[-+]\S+\ncover", all_text, re.MULTILINE))
    return n_collapsed_leaves + n_leaf_boxes


def test_labels_match_analytic_gain_cover_and_leaf_values():
    X = pd.DataFrame({"credit": ["bad", "good", "good", "bad", "good", "normal", "normal"]})
    model = GPUBoostClassifier(
        n_estimators=1, max_depth=1, base_score=0.5, reg_lambda=0, min_child_weight=0
    ).fit(X, [0, 1, 1, 0, 1, 1, 0])
    assert get_strings(plot_tree(model).texts) == [
        "credit = good\ngain 3.857\ncover 1.75",
        "+0.6\ncover 0.75",
        "yes",
        "-0.3\ncover 1",
        "no, missing",
    ]


@pytest.mark.parametrize(
    ("values", "condition_pattern", "expected_edge_labels"),
    [
        ([0.1, 0.2, 0.3, 0.4], "x < 0.3", ["yes", "no, missing"]),
        ([None, 1, 2, 3], "x < 2", ["yes, missing", "no"]),
        ([None, None, 2, 3], "x is missing", ["yes", "no"]),
        (GRADES, "x ≤ C", ["yes", "no, missing"]),
        (pd.Categorical([None, None, "B", "A"], GRADES.categories, True), "x is missing", None),
        (pd.date_range("2024-02-28", periods=4), "x < 2024-03-01", None),
        (pd.to_datetime([None, None, "2024-01-01", "2024-01-02"]), "x is missing", None),
        (["a", "b", None, None], "x is (missing|present)", ["yes", "no"]),
        (list("abcd"), r"x in \{(a, b|c, d)\}", None),
        (["<5", "<5", ">5", ">5"], r"x in \{[<>]5\}", None),
    ],
)
def test_split_condition_format(values, condition_pattern, expected_edge_labels):
    model = GPUBoostRegressor(n_estimators=1, max_depth=1, max_cat_to_onehot=1)
    model.fit(pd.DataFrame({"x": values}), [0, 0, 1, 1])
    texts = get_strings(plot_tree(model.get_booster(), with_stats=False).texts)
    assert re.fullmatch(condition_pattern, texts[0])
    if expected_edge_labels is not None:
        assert texts[2::2] == expected_edge_labels


def test_thresholds_that_round_to_same_text_use_full_precision():
    model = GPUBoostRegressor(n_estimators=1, reg_lambda=0)
    model.fit([[1e6], [1e6 + 0.125], [1e6 + 0.25]], [0, 1, 3])
    texts = get_strings(plot_tree(model, with_stats=False).texts)
    assert {"f0 < 1000000.125", "f0 < 1000000.25"} <= set(texts)


def test_category_list_is_truncated_at_max_categories():
    town_codes = np.arange(400) % 40
    model = GPUBoostRegressor(n_estimators=1, max_depth=1, max_cat_to_onehot=1)
    model.fit(pd.DataFrame({"town": [f"town {code}" for code in town_codes]}), town_codes < 20)
    root_text = plot_tree(model).texts[0].get_text()
    assert len(re.findall(r"town \d+", root_text)) == 6
    assert "… 14 more}" in root_text
    assert max(len(line) for line in root_text.splitlines()) < 32
    assert "more" not in plot_tree(model, max_categories=20).texts[0].get_text()


def test_collapsed_subtrees_account_for_all_leaves(large_tree_regressor):
    ax = plot_tree(large_tree_regressor)
    assert_legible(ax.figure)
    assert count_leaves(ax) == 255
    assert max(ax.figure.get_size_inches()) < 16
    assert min(text.get_fontsize() for text in ax.texts) > 8

    collapsed_match = re.search(r"node (\d+) …\n(\d+)", "".join(get_strings(ax.texts)))
    node_index, n_leaves = map(int, collapsed_match.groups())
    assert count_leaves(plot_tree(large_tree_regressor, root=node_index, max_depth=2)) == n_leaves


def test_max_depth_none_draws_all_nodes(binary_classifier):
    nodes = binary_classifier.get_booster().trees_to_dataframe().query("Tree == 2")
    ax = plot_tree(binary_classifier, tree_idx=2, max_depth=None, with_stats=False)
    texts = get_strings(get_box_texts(ax))
    assert len(texts) == len(nodes)
    leaf_values = sorted(float(text) for text in texts if text[0] in "+-")
    assert leaf_values == pytest.approx(sorted(nodes.query("Feature == 'Leaf'")["Gain"]), rel=1e-3)


@pytest.mark.parametrize(
    ("rankdir", "depth_axis", "expected_sign"),
    [("TB", 1, -1), ("BT", 1, 1), ("LR", 0, 1), ("RL", 0, -1)],
)
def test_text_stays_inside_boxes_after_resize(
    large_tree_regressor, plt, rankdir, depth_axis, expected_sign
):
    figure, ax = plt.subplots(figsize=(9, 7))
    plot_tree(large_tree_regressor, ax=ax, max_depth=3, rankdir=rankdir)
    figure.set_size_inches(4, 3)
    assert_legible(figure)
    bboxes = [patch.get_window_extent() for patch in ax.patches]
    texts = get_box_texts(ax)
    assert find_overlapping_pairs(bboxes) == []
    for text, bbox in zip(texts, bboxes, strict=True):
        assert is_inside(text.get_window_extent(), bbox)
    root_position = texts[0].get_position()[depth_axis]
    child_position = texts[1].get_position()[depth_axis]
    assert np.sign(child_position - root_position) == expected_sign


def test_xgboost_keywords_are_applied(multiclass_classifier):
    ax = plot_tree(
        multiclass_classifier,
        num_trees=4,
        yes_color="#00ff00",
        condition_node_params={"shape": "box", "fillcolor": "#ff0000"},
    )
    assert ax.get_title() == "Tree 4, class mid"
    assert ax.patches[0].get_facecolor() == (1, 0, 0, 1)
    assert ax.texts[2].get_color() == "#00ff00"


def test_negative_tree_idx_counts_from_end(multiclass_classifier):
    assert plot_tree(multiclass_classifier, tree_idx=-1).get_title() == "Tree 8, class top"


def test_single_leaf_tree_is_legible():
    ax = plot_tree(GPUBoostRegressor(n_estimators=1).fit([[0], [0]], [1, 1]))
    assert get_strings(ax.texts) == ["+0\ncover 2"]
    assert_legible(ax.figure)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"tree_idx": 9},
        {"root": 99},
        {"rankdir": "up"},
        {"max_depth": -1},
        {"num_trees": 1, "tree_idx": 2},
    ],
)
def test_invalid_argument_raises_before_creating_figure(multiclass_classifier, plt, kwargs):
    parameter_name = next(iter(kwargs))
    with pytest.raises(ValueError, match=parameter_name):
        plot_tree(multiclass_classifier, **kwargs)
    assert plt.get_fignums() == []
