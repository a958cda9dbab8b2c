"""One boosting round on seven loan applications, small enough to verify by hand. Requires pandas.

The initial probability of every row is 0.5, so every residual is +-0.5 and every hessian is 0.25:

    similarity = (sum of residuals)**2 / (sum of hessians)
    gain       = similarity(left) + similarity(right) - similarity(parent)
    weight     = (sum of residuals) / (sum of hessians)
"""

import pandas as pd

from gpuboost import GPUBoostClassifier

LEARNING_RATE = 0.3
loans = pd.DataFrame(
    {
        "salary": ["<=50K", "<=50K", "<=50K", ">50K", ">50K", ">50K", "<=50K"],
        "credit": ["bad", "good", "good", "bad", "good", "normal", "normal"],
        "approved": [0, 1, 1, 0, 1, 1, 0],
    }
)


def print_subtree(nodes: pd.DataFrame, node_id: str, depth: int, edge_label: str) -> None:
    """Print node ``node_id`` of a ``trees_to_dataframe`` table, and its descendants."""
    node = nodes.loc[node_id]
    prefix = "    " * depth + edge_label
    if node.Feature == "Leaf":
        weight = node.Gain / LEARNING_RATE  # for a leaf, the Gain column is the leaf value
        print(f"{prefix}weight {weight:+.3f}, similarity {weight**2 * node.Cover:.3f}")
    else:
        print(f"{prefix}{node.Feature} in {node.Category}? gain {node.Gain:.3f}")
        print_subtree(nodes, node.Yes, depth + 1, "yes: ")
        print_subtree(nodes, node.No, depth + 1, "no:  ")


def fit_and_print_tree(title: str, X: pd.DataFrame, max_depth: int) -> None:
    model = GPUBoostClassifier(
        n_estimators=1,
        max_depth=max_depth,
        learning_rate=LEARNING_RATE,
        base_score=0.5,
        reg_lambda=0,
        min_child_weight=0,
    ).fit(X, loans["approved"])
    nodes = model.get_booster().trees_to_dataframe().set_index("ID")
    print(f"\n{title}")
    print_subtree(nodes, "0-0", depth=0, edge_label="")
    print("probability of approval:", model.predict_proba(X)[:, 1].round(3))


print(loans.to_string(index=False))
fit_and_print_tree("1. Salary alone is a weak predictor.", loans[["salary"]], max_depth=1)
binary_credit = loans["credit"].where(loans["credit"] == "bad", "ok")
fit_and_print_tree(
    "2. A split on bad credit has a higher gain, and enables a split on salary.",
    loans[["salary"]].assign(credit=binary_credit),
    max_depth=2,
)
fit_and_print_tree(
    "3. Searching all three grades finds a better split.",
    loans[["salary", "credit"]],
    max_depth=1,
)
print(f"\nA row's log-odds move by {LEARNING_RATE} times its leaf's weight: down for bad credit.")
