// List a histogram batch's tasks, and gather each task's rows with their quantized gradient pairs.
// Variant: NodeId.
//
// A list is written in chunks of consecutive rows. The order of the chunks is unspecified, which
// does not affect integer sums.

#include "histogram_tasks.cuh"
#include "node_ids.cuh"

constexpr int ROWS_PER_THREAD = 8;
constexpr int CHUNK_ROWS = PARTITION_THREADS * ROWS_PER_THREAD;
constexpr int MAX_SHARED_TASKS = 4096;

// Clear the tasks' histograms, list the tasks, and assign the nodes' slots.
// All blocks clear bins. In block 0, a thread then takes a task.
//   batch_offsets    in      i32 (n_batches + 1)
//   node_row_counts  in      i64 (n_batch_nodes), over all pages and ranks
//   row_counts       in      i64 (n_batch_nodes), of this page of this rank's rows
//   nodes            in/out  Node (n_nodes)
//   tasks            out     HistogramTask (n_tasks)
//   task_costs       out     i64 (n_tasks + 1), see histogram_tasks.cuh
//   cursors          out     i32 (n_tasks): the start of each task's row list
//   histograms       out     i64 (n_slots, n_cleared_bins, 2)
KERNEL(BLOCK_THREADS) plan_histograms(
    i32 batch, i32 first_task, i32 n_tasks, i32 first_slot, i32 uses_subtraction,
    const i32* batch_offsets, const i64* node_row_counts, const i64* row_counts, Node* nodes,
    HistogramTask* tasks, i64* task_costs, i32* cursors, i64* histograms, i64 n_cleared_bins) {
  n_tasks = count_tasks(batch_offsets, batch, first_task, n_tasks, uses_subtraction);
  uint4* bins = (uint4*)histograms + n_cleared_bins * first_slot;
  for (i64 index = get_thread_index(); index < n_cleared_bins * n_tasks;
       index += get_thread_count()) {
    bins[index] = make_uint4(0, 0, 0, 0);
  }
  if (blockIdx.x > 0) {
    return;
  }

  i64 total_cost = 0;
  for (i32 first_index = 0; first_index < n_tasks; first_index += BLOCK_THREADS) {
    const i32 task_index = first_index + threadIdx.x;
    i64 cost = 0;
    if (task_index < n_tasks) {
      const i32 position = (first_task + task_index) << uses_subtraction;
      HistogramTask task = {batch_offsets[batch] + position, -1};
      const bool is_right_built =
          uses_subtraction && node_row_counts[position + 1] < node_row_counts[position];
      if (uses_subtraction) {
        task = {task.node + is_right_built, task.node + !is_right_built};
        nodes[task.sibling].slot = nodes[nodes[task.sibling].parent].slot;
      }
      nodes[task.node].slot = first_slot + task_index;
      tasks[task_index] = task;
      cost = row_counts[position + is_right_built] + TASK_COST;
    }
    const i64 cost_offset = block_exclusive_scan(cost, total_cost);
    if (task_index >= n_tasks) {
      continue;
    }
    task_costs[task_index] = cost_offset;
    cursors[task_index] = cost_offset - task_index * TASK_COST;
  }
  if (threadIdx.x == 0) {
    task_costs[n_tasks] = total_cost;
  }
}

// Append each sampled row of a task's built node to that task's row list.
// A block takes CHUNK_ROWS rows of one tree. It counts them by task in shared memory, and then
// reserves list entries with one global atomic per task.
//   batch_offsets          in      i32 (n_batches + 1)
//   tasks                  in      HistogramTask (n_tasks)
//   tree_params            in      TreeParams (n_trees)
//   node_ids               in      NodeId (n_trees, row_stride)
//   gradients              in      f32 (n_outputs, 2, row_stride)
//   cursors                in/out  i32 (n_tasks): the next free entry of each task's list
//   listed_rows            out     i32 (n_listed_rows): the tasks' concatenated lists
//   listed_gradient_pairs  out     i64 (n_listed_rows), quantized and packed
KERNEL(PARTITION_THREADS) gather_rows(
    i32 batch, i32 first_task, i32 n_tasks, i32 uses_subtraction, const i32* batch_offsets,
    const HistogramTask* tasks, const TreeParams* tree_params, const NodeId* node_ids,
    const f32* gradients, Atomic<i32>* cursors, i32* listed_rows, i64* listed_gradient_pairs,
    i64 n_rows, i64 row_stride) {
  __shared__ Atomic<i32> shared_counts[MAX_SHARED_TASKS];
  __shared__ i32 list_offsets[MAX_SHARED_TASKS];
  n_tasks = count_tasks(batch_offsets, batch, first_task, n_tasks, uses_subtraction);
  if (n_tasks == 0) {
    return;
  }
  const i32 n_shared = minimum(n_tasks, MAX_SHARED_TASKS);
  for (i32 task = threadIdx.x; task < n_shared; task += PARTITION_THREADS) {
    shared_counts[task].store(0);
  }
  __syncthreads();

  const u32 first_node = batch_offsets[batch] + (first_task << uses_subtraction);
  const u32 n_trees = batch_offsets[1];
  const u32 n_items = divide_rounding_up(n_rows, CHUNK_ROWS) * n_trees;
  for (u32 item = blockIdx.x; item < n_items; item += gridDim.x) {
    const TreeParams& params = tree_params[item % n_trees];
    const i32 first_row = item / n_trees * CHUNK_ROWS + threadIdx.x;
    const NodeId* tree_node_ids = node_ids + item % n_trees * row_stride + first_row;
    const f32* tree_gradients = gradients + 2 * params.output * row_stride + first_row;
    u32 ids[ROWS_PER_THREAD];
    i32 row_tasks[ROWS_PER_THREAD];  // -1 for a row that is in no list
    i32 ranks[ROWS_PER_THREAD];
    f32 row_gradients[ROWS_PER_THREAD];
    f32 row_hessians[ROWS_PER_THREAD];
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; ++k) {
      const i32 row_offset = k * PARTITION_THREADS;
      ids[k] = first_row + row_offset < n_rows ? tree_node_ids[row_offset] : UNSAMPLED;
    }
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; ++k) {
      const u32 task = (ids[k] - first_node) >> uses_subtraction;
      row_tasks[k] = task < (u32)n_tasks && (u32)tasks[task].node == ids[k] ? (i32)task : -1;
    }
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; ++k) {
      row_gradients[k] = row_tasks[k] < 0 ? 0 : tree_gradients[k * PARTITION_THREADS];
      row_hessians[k] = row_tasks[k] < 0 ? 0 : tree_gradients[row_stride + k * PARTITION_THREADS];
    }
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; ++k) {
      const i32 task = row_tasks[k];
      i32 rank = 0;
      if (task >= 0) {
        rank = task < n_shared ? shared_counts[task].add(1) : cursors[task].add(1);
      }
      ranks[k] = rank;
    }
    __syncthreads();
    for (i32 task = threadIdx.x; task < n_shared; task += PARTITION_THREADS) {
      const i32 count = shared_counts[task].load();
      if (count) {
        list_offsets[task] = cursors[task].add(count);
      }
      shared_counts[task].store(0);
    }
    __syncthreads();
    const TreeParams local_params = params;
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; ++k) {
      if (row_tasks[k] < 0) {
        continue;
      }
      const i32 position = ranks[k] + (row_tasks[k] < n_shared ? list_offsets[row_tasks[k]] : 0);
      listed_rows[position] = first_row + k * PARTITION_THREADS;
      listed_gradient_pairs[position] =
          quantize_gradient_pair(row_gradients[k], row_hessians[k], local_params);
    }
  }
}
