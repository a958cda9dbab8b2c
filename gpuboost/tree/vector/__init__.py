"""Grow trees with vector leaves, which fit all outputs with one set of splits.

``components``
    The gradient vectors that split search reads: the outputs, or a random projection of them.
``split_search``, ``category_order``
    Select each node's split from the sum of the components' gains.
``leaf_values``
    Compute every output's value in every node from the rows, and add them to the margins.
``grower``
    The ``TreeGrower`` that runs these stages.
"""
