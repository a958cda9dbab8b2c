"""The estimate of position bias in Unbiased LambdaMART (Hu et al., 2019).

A row's *display position* is its index in its query in the input: where the user saw it. Each
tracked position has two propensities, relative to position 0: of being the more relevant row of a
pair, and of being the less relevant one. A pair's gradient is divided by those of its two rows, and
each round estimates them again from the pairs' losses.

Every array here has two values per item, one for each of these *sides*.
"""

import numpy as np

from gpuboost.backends.protocol import Array
from gpuboost.codegen.tracer import F64, I64, F64Array, I32Array, I64Array, repeat_step
from gpuboost.formulas.math import exp, log, minimum
from gpuboost.objectives.query_groups import QueryGroups, get_group_extent

_GROUPS_PER_BLOCK = 64
_LOSS_BITS = 20  # a row's loss is clamped to 2**20, so that an int64 holds any sum over queries


def _write_rank_weights(
    rank: I64,
    row_group_ids: I32Array,
    group_offsets: I32Array,
    ranked_rows: I32Array,
    inverse_propensities: F64Array,
    n_positions: I64,
    rank_weights: F64Array,
) -> None:
    position = (ranked_rows[rank] - group_offsets[row_group_ids[rank]]).astype(np.int64)
    for side in range(2):
        weight = inverse_propensities[2 * minimum(position, n_positions - 1) + side]
        rank_weights[2 * rank + side] = np.where(position < n_positions, weight, 0.0)


def _sum_block_losses(
    index: I64,
    group_offsets: I32Array,
    row_losses: F64Array,
    n_groups: I64,
    n_positions: I64,
    loss_scale: F64,
    block_sums: I64Array,
) -> None:
    """Sum the losses of one side and position over a block of queries, in fixed point."""

    def add_loss(group_index: I64, total: I64, first_group: I64, column: I64) -> tuple[I64]:
        offset, size = get_group_extent(group_offsets, first_group + group_index)
        loss = row_losses[2 * offset + minimum(column, 2 * size - 1)]
        addend = np.rint(minimum(loss, 2.0**_LOSS_BITS) * loss_scale).astype(np.int64)
        return (total + np.where(column < 2 * size, addend, 0),)

    first_group = index // (2 * n_positions) * _GROUPS_PER_BLOCK
    n_block_groups = minimum(n_groups - first_group, _GROUPS_PER_BLOCK)
    column = index % (2 * n_positions)
    (block_sums[index],) = repeat_step(n_block_groups, add_loss, (index * 0,), first_group, column)


def _sum_blocks(
    column: I64, block_sums: I64Array, n_blocks: I64, n_positions: I64, loss_sums: I64Array
) -> None:
    def add_block(block: I64, total: I64, column: I64) -> tuple[I64]:
        return (total + block_sums[block * 2 * n_positions + column],)

    (loss_sums[column],) = repeat_step(n_blocks, add_block, (column * 0,), column)


def _write_inverse_propensities(
    column: I64, loss_sums: I64Array, exponent: F64, inverse_propensities: F64Array
) -> None:
    """0 marks a position without any loss. Without one at position 0, nothing changes."""
    loss = loss_sums[column].astype(np.float64)
    first_loss = loss_sums[column & 1].astype(np.float64)
    inverse = np.where(loss > 0.0, exp(exponent * (log(first_loss) - log(loss))), 0.0)
    inverse_propensities[column] = np.where(first_loss > 0.0, inverse, inverse_propensities[column])


class PositionBias:
    """The propensities of one fit, which start at 1, and the buffers that the pair kernel uses.

    Attributes
    ----------
    rank_weights : float64 array of shape (n_rows, 2)
        By rank, the inverse propensities of the row, or 0 if its position is not tracked.
    row_losses : float64 array of shape (n_rows, 2)
        By row, the sum of its pairs' losses, each times the partner's inverse propensity.
    """

    def __init__(self, query_groups: QueryGroups, max_positions: int, bias_norm: float) -> None:
        backend = query_groups.backend
        self._query_groups = query_groups
        self._n_positions = min(max_positions, 1 << query_groups.index_bits)
        self._exponent = 1 / (1 + bias_norm)
        self._n_blocks = -(-query_groups.n_groups // _GROUPS_PER_BLOCK)
        self._inverse_propensities = backend.upload_array(np.ones((self._n_positions, 2)))
        self._block_sums = backend.zeros((self._n_blocks, self._n_positions, 2), np.int64)
        self._loss_sums = backend.zeros((self._n_positions, 2), np.int64)
        self.rank_weights = backend.zeros((query_groups.n_rows, 2), np.float64)
        self.row_losses = backend.zeros((query_groups.n_rows, 2), np.float64)

    def write_rank_weights(self, ranked_rows: Array) -> None:
        query_groups = self._query_groups
        query_groups.backend.launch_elementwise(
            _write_rank_weights,
            query_groups.n_rows,
            query_groups.row_group_ids,
            query_groups.group_offsets,
            ranked_rows,
            self._inverse_propensities,
            self._n_positions,
            self.rank_weights,
            cost=2,
        )

    def update_propensities(self) -> None:
        """Estimate them from ``row_losses``. A collective operation."""
        query_groups = self._query_groups
        backend = query_groups.backend
        n_columns = 2 * self._n_positions
        backend.launch_elementwise(
            _sum_block_losses,
            self._n_blocks * n_columns,
            query_groups.group_offsets,
            self.row_losses,
            query_groups.n_groups,
            self._n_positions,
            2.0 ** (62 - _LOSS_BITS - query_groups.group_bits),
            self._block_sums,
            cost=2 * _GROUPS_PER_BLOCK,
        )
        backend.launch_elementwise(
            _sum_blocks,
            n_columns,
            self._block_sums,
            self._n_blocks,
            self._n_positions,
            self._loss_sums,
            cost=self._n_blocks,
        )
        query_groups.communicator.allreduce_sum_in_place(backend, self._loss_sums)
        backend.launch_elementwise(
            _write_inverse_propensities,
            n_columns,
            self._loss_sums,
            self._exponent,
            self._inverse_propensities,
        )
