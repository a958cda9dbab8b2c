// Definitions shared by the dense and the sparse histogram kernels.
//
// `task_costs` (n_tasks + 1) is the exclusive prefix sum of each task's row count plus TASK_COST.
// The rows of task t therefore start at `task_costs[t] - t * TASK_COST` in the row lists.

constexpr i64 TASK_COST = 1024;  // of clearing and flushing shared memory, in rows

// Add a packed gradient pair to `histogram` (n_histogram_bins, 2), in global memory.
DEVICE void add_to_global_histogram(Atomic<i64>* histogram, i64 bin_index, i64 gradient_pair) {
  i64 grad;
  i64 hess;
  unpack_gradient_pair(gradient_pair, grad, hess);
  histogram[2 * bin_index].add(grad);
  histogram[2 * bin_index + 1].add(hess);
}
