"""The structured dtypes and constants of all backends. The CUDA structs are generated from them.

CUDA kernels refer to the fields by name, and every integer constant becomes a CUDA macro.
Sums of gradients and hessians are integers, in units of ``grad_unit`` or ``hess_unit``.
In every feature, bin 0 holds the missing values.
"""

import numpy as np

from gpuboost.parameters.model_params import MODEL_PARAMETERS


def _define_struct(**fields: str) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


def view_as_bytes(array: np.ndarray) -> np.ndarray:
    """Return a view of a structured ``array`` that NumPy copies by record instead of by field."""
    return array.view(f"V{array.itemsize}") if array.dtype.names else array


# The values of a feature's `kind`, which selects its type of split.
ORDERED = 0  # at a threshold
ONE_HOT = 1  # one category against the rest
PARTITION = 2  # a prefix of the categories, sorted by weight, against the rest

TILE_WIDTH = 32  # features stored contiguously for the histogram loop: one per shared memory bank
TILE_BINS = 256  # a feature with more bins is "wide" and is read from its column instead
N_EXPONENTS = 256  # of a float32
N_BUCKETS = 256  # of an exact sum: see `formulas.exact_sum`

# The histogram layout and the split constraints of one feature.
FEATURE = _define_struct(
    bin_offset="i4",  # offset of bin 0 in a node's histogram
    n_bins="i4",
    kind="i4",
    implicit_bin="i4",  # in a sparse matrix, the bin of an entry that is not stored
    direction="i4",  # of a monotone constraint: 1, -1 or 0
)

# The training parameters that split search reads unchanged: those with a `kernel_dtype`.
KERNEL_PARAMETER_DTYPES = {
    name: parameter.kernel_dtype
    for name, parameter in MODEL_PARAMETERS.items()
    if parameter.kernel_dtype
}

# The parameters of one tree.
TREE_PARAMS = _define_struct(
    **KERNEL_PARAMETER_DTYPES,
    min_hess="f8",  # the minimum cover of a child
    max_abs_weight="f8",  # max_delta_step, or infinity
    is_bounded="i8",  # whether max_delta_step or a monotone constraint limits any weight
    hess_factor="f8",  # true hessian = stored float32 hessian * hess_factor
    min_weight="f8",  # a lower bound on the positive row weights of all ranks
    n_rows="i8",  # over all ranks
    # Written by the backend in `initialize_trees`.
    output="i8",  # the index of the output whose gradients the tree fits; CUDA only
    seed="u8",
    learning_rate="f8",
    grad_unit="f8",  # true gradient = integer * grad_unit
    hess_unit="f8",
    grad_scale="f4",  # integer = round(stored gradient * grad_scale)
    hess_scale="f4",
    # log2 of the scale over the coarse scale. See `formulas.quantize`.
    grad_extra_bits="i4",
    hess_extra_bits="i4",
    has_fine_grad="i4",  # if set, `initialize_trees` rounds the stored gradients stochastically
    has_fine_hess="i4",
)

# A node of a tree being grown. A row goes left if its bin is missing and `missing_left` is set,
# or if its bin is in [low, low + span) and, with `has_bitset`, in the node's category bitset.
NODE = _define_struct(
    grad="i8",
    hess="i8",
    left_grad="i8",
    left_hess="i8",
    gain="f8",  # of the best split; 0 if no split is accepted
    lower="f8",  # bounds on the weights of this node and its descendants
    upper="f8",
    cover="f8",
    value="f8",
    tree="i4",  # the index in the tree group, and so in the TREE_PARAMS array
    parent="i4",
    left="i4",  # the right child is left + 1; -1 in a leaf
    depth="i4",
    slot="i4",  # the index of this node's histogram
    feature="i4",
    low="u4",
    span="u4",
    missing_left="i4",
    has_bitset="i4",
)

# The fields of a NODE that route rows, sized for one 16-byte load. CUDA only.
SPLIT = _define_struct(
    left="i4", feature="i4", low="u2", span="u2", missing_left="u2", has_bitset="u2"
)

# The values that change between replays of a round. The host writes them before each replay.
ROUND_STATE = _define_struct(
    first_counter="u8",  # of the first tree; see `protocol.TreeGroup`
    learning_rate="f8",
    pair_seed="u8",  # for the random pairs of ranking objectives
    store_index="i8",  # of the first tree group, in the tree buffer
    log_index="i8",  # of the round, in the metric log
)

# The best split of one node on one feature.
SPLIT_CANDIDATE = _define_struct(
    score="f8",  # the sum of the children's similarities; negative if there is no valid split
    grad="i8",
    hess="i8",
    left_grad="i8",
    left_hess="i8",
    split_bin="i4",  # the last bin added to the left child; 0 if only missing values go left
    missing_left="i4",
    is_descending="i4",  # PARTITION: whether categories are added in order of descending weight
)

# One histogram to build from rows, and the sibling (or -1) that is derived by subtraction.
HISTOGRAM_TASK = _define_struct(node="i4", sibling="i4")

# The parameters of one output's loss or metric.
LOSS_PARAMS = _define_struct(
    output="f8",
    # A power of two that scales gradients in the unit of the label into the range of float32.
    gradient_scale="f8",
    alpha="f8",  # the quantile or expectile
    parameter="f8",  # the slope, power, scale or threshold
    residual_scale="f8",  # a typical magnitude of this round's residuals
    positive_weight="f4",
)
