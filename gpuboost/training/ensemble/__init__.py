"""Train a weighted sum of boosted members, and store it as one ordinary forest.

``host_data``
    A dataset's bins and gradients on the host, from which the other modules compute.
``exact_algebra``
    Matrix products and sums whose results are the same on every machine and number of ranks.
``additive_basis``, ``additive_base``, ``base_trees``
    A penalized additive model that a member may boost from, and its one-feature trees.
``derived_features``
    Target statistics and random thresholds as extra columns, and the splits that they stand for.
``members``, ``state``
    The training state of each member, and of the model that interleaves their rounds.
"""
