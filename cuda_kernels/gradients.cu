// Compute weighted gradients and hessians from margins.
// Variants: Bin, NodeId, Label, IS_SOFTMAX, and the formula loss.

#include "exponents.cuh"
#include "node_ids.cuh"

// Write the gradients of all outputs. A thread takes a row.
//   margins       in   f64 (n_outputs, n_rows)
//   labels        in   Label (n_labels, n_rows); `n_labels` is 1 or n_outputs
//   upper_labels  in   Label (n_labels, n_rows)
//   weights       in   f32 (n_rows), if `has_weights`
//   loss_params   in   LossParams (n_outputs)
//   gradients     out  f32 (n_outputs, 2, n_rows): gradients, then hessians
KERNEL(BLOCK_THREADS) compute_gradients(
    const f64* margins, const Label* labels, const Label* upper_labels, i32 n_labels,
    const f32* weights, i32 has_weights, const LossParams* loss_params, f32* gradients, i64 n_rows,
    i32 n_outputs) {
  for (i64 row = get_thread_index(); row < n_rows; row += get_thread_count()) {
    const f32 weight = has_weights ? weights[row] : 1.0f;
#if IS_SOFTMAX
    f64 max_margin = margins[row];
    for (i32 output = 1; output < n_outputs; ++output) {
      max_margin = maximum(margins[output * n_rows + row], max_margin);
    }
    f32 total = 0;
    for (i32 output = 0; output < n_outputs; ++output) {
      total += compute_softmax_term(margins[output * n_rows + row], max_margin);
    }
#endif
    for (i32 output = 0; output < n_outputs; ++output) {
      const f64 margin = margins[output * n_rows + row];
      f32 grad;
      f32 hess;
#if IS_SOFTMAX
      loss(compute_softmax_term(margin, max_margin), total, labels[row] == output, grad, hess);
#else
      const i64 label_index = (n_labels > 1 ? output : 0) * n_rows + row;
      loss(margin, labels[label_index], upper_labels[label_index], loss_params[output], grad, hess);
#endif
      gradients[2 * output * n_rows + row] = grad * weight;
      gradients[(2 * output + 1) * n_rows + row] = hess * weight;
    }
  }
}

// For rounds of one tree, in one pass: add that tree to the margins if `adds_tree`, compute the
// gradients, and count their exponents. A thread takes ROWS_IN_FLIGHT rows at a time.
//   margins           in/out  f64 (n_rows)
//   labels            in      Label (n_rows)
//   upper_labels      in      Label (n_rows)
//   weights           in      f32 (n_rows), if `has_weights`
//   loss_params       in      LossParams (1)
//   gradients         out     f32 (2, n_rows): gradients, then hessians
//   exponent_counts   in/out  i64 (2, N_EXPONENTS), added to
//   node_ids          in      NodeId (n_rows), before the last level is partitioned
//   nodes             in      Node (n_nodes)
//   splits            in      Split (n_nodes)
//   category_bitsets  in      u32 (n_nodes, n_bitset_words)
//   columns           in      Bin (n_features, n_rows), or CSR entries: see BinnedMatrix
//   row_offsets       in      i64 (n_rows + 1), if sparse
//   sparse_features   in      Feature (n_features), if sparse
KERNEL(BLOCK_THREADS) update_single_output(
    f64* margins, const Label* labels, const Label* upper_labels, const f32* weights,
    i32 has_weights, const LossParams* loss_params, f32* gradients, Atomic<i64>* exponent_counts,
    i64 n_rows, i32 adds_tree, const NodeId* node_ids, const Node* nodes, const Split* splits,
    const u32* category_bitsets, i32 n_bitset_words, const Bin* columns, const i64* row_offsets,
    const Feature* sparse_features) {
#if !IS_SOFTMAX
  __shared__ ExponentCounts counts;
  counts.clear();
  const BinnedMatrix<Bin> matrix = {columns, row_offsets, sparse_features, n_rows};
  const LossParams output_params = loss_params[0];
  for (i64 first_row = (i64)blockIdx.x * BLOCK_THREADS * ROWS_IN_FLIGHT + threadIdx.x;
       first_row < n_rows;
       first_row += get_thread_count() * ROWS_IN_FLIGHT) {
    f64 row_margins[ROWS_IN_FLIGHT];
    Label row_labels[ROWS_IN_FLIGHT];
    Label row_upper_labels[ROWS_IN_FLIGHT];
    f32 row_weights[ROWS_IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
      const i64 row =
          first_row + k * BLOCK_THREADS < n_rows ? first_row + k * BLOCK_THREADS : first_row;
      row_margins[k] = margins[row];
      row_labels[k] = labels[row];
      row_upper_labels[k] = upper_labels[row];
      row_weights[k] = has_weights ? weights[row] : 1.0f;
    }
    if (adds_tree) {
      u32 ids[ROWS_IN_FLIGHT];
      route_rows(node_ids, first_row, splits, category_bitsets, n_bitset_words, matrix, ids);
#pragma unroll
      for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
        row_margins[k] += nodes[ids[k] % UNSAMPLED].value;
      }
    }
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
      const i64 row = first_row + k * BLOCK_THREADS;
      if (row >= n_rows) {
        break;
      }
      f32 grad;
      f32 hess;
      loss(row_margins[k], row_labels[k], row_upper_labels[k], output_params, grad, hess);
      if (adds_tree) {
        margins[row] = row_margins[k];
      }
      grad *= row_weights[k];
      gradients[row] = grad;
      hess *= row_weights[k];
      gradients[n_rows + row] = hess;
      counts.add(grad, hess);
    }
  }
  counts.flush(exponent_counts);
#endif
}
