// Histograms of a sparse matrix. Stored entries are added in global memory, because there are too
// many bins for shared memory and atomics on the same bin rarely collide.

#include "histogram_tasks.cuh"

// Add the stored entries of each task's rows to its histogram. A thread takes a row.
//   batch_offsets          in      i32 (n_batches + 1)
//   task_costs             in      i64 (n_tasks + 1), see histogram_tasks.cuh
//   listed_rows            in      i32 (n_listed_rows)
//   listed_gradient_pairs  in      i64 (n_listed_rows)
//   columns                in      i32 (n_entries): histogram bin indices
//   row_offsets            in      i64 (n_rows + 1): into `columns`
//   histograms             in/out  i64 (n_slots, n_histogram_bins, 2), cleared by plan_histograms
//   totals                 in/out  i64 (n_slots, 2): each task's sums over all its rows; zero
//                                  before the first call and after clear_totals
KERNEL(BLOCK_THREADS) add_entries(
    i32 batch, i32 first_task, i32 n_tasks, i32 first_slot, i32 uses_subtraction,
    const i32* batch_offsets, const i64* task_costs, const i32* listed_rows,
    const i64* listed_gradient_pairs, const i32* columns, const i64* row_offsets,
    Atomic<i64>* histograms, Atomic<i64>* totals, i64 n_histogram_bins) {
  n_tasks = count_tasks(batch_offsets, batch, first_task, n_tasks, uses_subtraction);
  // A task's cost ends in TASK_COST positions with no row, so a warp's rows are in its last task.
  static_assert(TASK_COST >= WARP_SIZE, "a warp must not hold rows of two tasks");
  for (i64 first_cost = get_thread_index() - get_lane_index(); first_cost < task_costs[n_tasks];
       first_cost += get_thread_count()) {
    const i32 task = find_floor_index(task_costs, n_tasks, first_cost + WARP_SIZE - 1);
    const i64 cost = first_cost + get_lane_index();
    i64 grad = 0;
    i64 hess = 0;
    if (cost >= task_costs[task] && cost < task_costs[task + 1] - TASK_COST) {
      const i64 position = cost - task * TASK_COST;
      const i64 gradient_pair = listed_gradient_pairs[position];
      const i32 row = listed_rows[position];
      const i64 end_entry = row_offsets[row + 1];
      for (i64 entry = row_offsets[row]; entry < end_entry; ++entry) {
        add_to_global_histogram(histograms + 2 * n_histogram_bins * (first_slot + task),
                                columns[entry], gradient_pair);
      }
      unpack_gradient_pair(gradient_pair, grad, hess);
    }
    grad = warp_inclusive_scan(grad);
    hess = warp_inclusive_scan(hess);
    if (get_lane_index() < WARP_SIZE - 1 || (grad | hess) == 0) {
      continue;
    }
    totals[2 * task].add(grad);
    totals[2 * task + 1].add(hess);
  }
}

// Add a task's total minus the sum of a feature's bins to that feature's `implicit_bin`.
// A group of LANES_PER_FEATURE lanes takes one feature of one task.
//   batch_offsets    in      i32 (n_batches + 1)
//   sparse_features  in      Feature (n_features)
//   totals           in      i64 (n_slots, 2)
//   histograms       in/out  i64 (n_slots, n_histogram_bins, 2)
KERNEL(BLOCK_THREADS) add_implicit_entries(
    i32 batch, i32 first_task, i32 n_tasks, i32 first_slot, i32 uses_subtraction,
    const i32* batch_offsets, const Feature* sparse_features, const i64* totals, i64* histograms,
    i64 n_histogram_bins, i32 n_features) {
  constexpr int LANES_PER_FEATURE = 8;  // even lanes sum gradients, and odd lanes hessians
  const i64 n_items =
      (i64)count_tasks(batch_offsets, batch, first_task, n_tasks, uses_subtraction) * n_features;
  const i32 lane = get_lane_index() % LANES_PER_FEATURE;
  for (i64 first_thread = get_thread_index() - get_lane_index();
       first_thread < n_items * LANES_PER_FEATURE; first_thread += get_thread_count()) {
    const i64 item = (first_thread + get_lane_index()) / LANES_PER_FEATURE;
    const i64 task = item / n_features;
    const Feature feature = sparse_features[item - task * n_features];
    const i64 offset = 2 * ((first_slot + task) * n_histogram_bins + feature.bin_offset);
    i64 sum = 0;
    for (i32 word = lane; item < n_items && word < 2 * feature.n_bins; word += LANES_PER_FEATURE) {
      sum += histograms[offset + word];
    }
    for (int distance = 2; distance < LANES_PER_FEATURE; distance *= 2) {
      sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
    if (item < n_items && lane < 2) {
      histograms[offset + 2 * feature.implicit_bin + lane] += totals[2 * task + lane] - sum;
    }
  }
}

// Zero the totals for the next histogram batch. A thread takes a word.
//   totals  out  i64 (n_tasks, 2)
KERNEL(BLOCK_THREADS) clear_totals(i32 n_tasks, i64* totals) {
  for (i64 index = get_thread_index(); index < 2 * n_tasks; index += get_thread_count()) {
    totals[index] = 0;
  }
}
