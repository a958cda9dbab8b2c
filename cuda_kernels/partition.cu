// Route rows down the trees being grown, and add finished trees to the margins.
// Variants: Bin and NodeId.

#include "node_ids.cuh"

constexpr int CHUNK_ROWS = PARTITION_THREADS * ROWS_IN_FLIGHT;
constexpr int MAX_SHARED_COUNTS = 8192;

// Assign every row to each tree's root, and count the sampled rows. A thread takes a row.
// With `has_fine_grad`, also round the tree's gradients stochastically. Both depend on a row's
// global index: `first_row + row` or, if `has_global_row_indices`, that entry of the array.
//   tree_params         in      TreeParams (n_trees)
//   global_row_indices  in      i64: one for each row of this rank
//   gradients           in/out  f32 (n_outputs, 2, row_stride)
//   node_ids            out     NodeId (n_trees, row_stride)
//   row_counts          out     i64 (n_trees), zeroed by the caller
KERNEL(PARTITION_THREADS) assign_roots(
    i32 n_trees, const TreeParams* tree_params, i32 is_subsampled, f64 subsample,
    i32 skips_zero_gradients, i64 first_row, i32 has_global_row_indices,
    const i64* global_row_indices, f32* gradients, NodeId* node_ids, Atomic<i64>* row_counts,
    i64 n_rows, i64 row_stride) {
  for (i32 tree = 0; tree < n_trees; ++tree) {
    const TreeParams params = tree_params[tree];
    const u64 seed = params.seed;
    f32* tree_gradients = gradients + 2 * params.output * row_stride;
    i32 n_sampled = 0;
#pragma unroll 1  // unrolled, it spills registers on sm_120
    for (i64 row = get_thread_index(); row < n_rows; row += get_thread_count()) {
      const i64 global_row =
          has_global_row_indices ? global_row_indices[first_row + row] : first_row + row;
      const bool is_sampled =
          skips_zero_gradients ? tree_gradients[row] != 0 || tree_gradients[row_stride + row] != 0
                               : !is_subsampled || is_row_sampled(global_row, seed, subsample);
      node_ids[tree * row_stride + row] = is_sampled ? tree : tree | UNSAMPLED;
      n_sampled += is_sampled;
      if (params.has_fine_grad) {
        tree_gradients[row] =
            round_gradient_stochastically(tree_gradients[row], global_row, params);
      }
    }
    if (!is_subsampled) {
      if (get_thread_index() == 0) {
        row_counts[tree].store(n_rows);
      }
      continue;
    }
    i64 block_total = 0;
    block_exclusive_scan(n_sampled, block_total);
    if (threadIdx.x == 0 && block_total) {
      row_counts[tree].add(block_total);
    }
  }
}

// Move rows to the batch's nodes from their parents, and count each node's sampled rows.
// A block takes CHUNK_ROWS rows of one tree. It counts the first MAX_SHARED_COUNTS nodes in shared
// memory, and any others in global memory.
//   batch_offsets     in      i32 (n_batches + 1)
//   splits            in      Split (n_nodes)
//   category_bitsets  in      u32 (n_nodes, n_bitset_words)
//   columns           in      Bin (n_features, n_rows), or CSR entries: see BinnedMatrix
//   row_offsets       in      i64 (n_rows + 1), if sparse
//   sparse_features   in      Feature (n_features), if sparse
//   node_ids          in/out  NodeId (n_trees, row_stride)
//   row_counts        out     i64 (n_batch_nodes), zeroed by the caller
KERNEL(PARTITION_THREADS) partition_rows(
    i32 batch, const i32* batch_offsets, const Split* splits, const u32* category_bitsets,
    i32 n_bitset_words, const Bin* columns, const i64* row_offsets, const Feature* sparse_features,
    NodeId* node_ids, Atomic<i64>* row_counts, i64 n_rows, i64 row_stride) {
  __shared__ Atomic<i32> shared_counts[MAX_SHARED_COUNTS];
  const u32 first_node = batch_offsets[batch];
  const u32 n_batch_nodes = batch_offsets[batch + 1] - first_node;
  if (n_batch_nodes == 0) {
    return;
  }
  const u32 n_shared = minimum(n_batch_nodes, (u32)MAX_SHARED_COUNTS);
  for (u32 index = threadIdx.x; index < n_shared; index += PARTITION_THREADS) {
    shared_counts[index].store(0);
  }
  __syncthreads();

  const BinnedMatrix<Bin> matrix = {columns, row_offsets, sparse_features, n_rows};
  const u32 n_trees = batch_offsets[1];
  const u32 n_items = divide_rounding_up(n_rows, CHUNK_ROWS) * n_trees;
  for (u32 item = blockIdx.x; item < n_items; item += gridDim.x) {
    NodeId* tree_node_ids = node_ids + item % n_trees * row_stride;
    const i64 first_row = (i64)(item / n_trees) * CHUNK_ROWS + threadIdx.x;
    u32 ids[ROWS_IN_FLIGHT];
    route_rows(tree_node_ids, first_row, splits, category_bitsets, n_bitset_words, matrix, ids);
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
      const i64 row = first_row + k * PARTITION_THREADS;
      if (row >= n_rows || ids[k] % UNSAMPLED < first_node) {
        continue;
      }
      tree_node_ids[row] = ids[k];
      const u32 position = ids[k] - first_node;
      if (position >= n_batch_nodes) {
        continue;  // the row is not sampled
      }
      if (position < n_shared) {
        shared_counts[position].add(1);
      } else {
        row_counts[position].add(1);
      }
    }
  }
  __syncthreads();
  for (u32 index = threadIdx.x; index < n_shared; index += PARTITION_THREADS) {
    if (shared_counts[index].load()) {
      row_counts[index].add(shared_counts[index].load());
    }
  }
}

// Add the trees to the training rows' margins. A block takes CHUNK_ROWS rows of one tree.
//   nodes             in      Node (n_nodes)
//   splits            in      Split (n_nodes)
//   category_bitsets  in      u32 (n_nodes, n_bitset_words)
//   columns           in      Bin (n_features, n_rows), or CSR entries: see BinnedMatrix
//   row_offsets       in      i64 (n_rows + 1), if sparse
//   sparse_features   in      Feature (n_features), if sparse
//   node_ids          in      NodeId (n_trees, row_stride), before the last batch is partitioned
//   margins           in/out  f64 (n_trees, row_stride)
KERNEL(PARTITION_THREADS) add_leaf_values(
    u32 n_trees, const Node* nodes, const Split* splits, const u32* category_bitsets,
    i32 n_bitset_words, const Bin* columns, const i64* row_offsets, const Feature* sparse_features,
    const NodeId* node_ids, f64* margins, i64 n_rows, i64 row_stride) {
  const BinnedMatrix<Bin> matrix = {columns, row_offsets, sparse_features, n_rows};
  const u32 n_items = divide_rounding_up(n_rows, CHUNK_ROWS) * n_trees;
  for (u32 item = blockIdx.x; item < n_items; item += gridDim.x) {
    const i64 tree_offset = item % n_trees * row_stride;
    const i64 first_row = (i64)(item / n_trees) * CHUNK_ROWS + threadIdx.x;
    u32 ids[ROWS_IN_FLIGHT];
    route_rows(node_ids + tree_offset, first_row, splits, category_bitsets, n_bitset_words, matrix,
               ids);
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
      const i64 row = first_row + k * PARTITION_THREADS;
      if (row < n_rows) {
        margins[tree_offset + row] += nodes[ids[k] % UNSAMPLED].value;
      }
    }
  }
}

// Add the trees to the margins of another binned matrix. A thread routes one row through one tree.
//   nodes             in      Node (n_nodes)
//   splits            in      Split (n_nodes)
//   category_bitsets  in      u32 (n_nodes, n_bitset_words)
//   columns           in      Bin (n_features, n_rows), or CSR entries: see BinnedMatrix
//   row_offsets       in      i64 (n_rows + 1), if sparse
//   sparse_features   in      Feature (n_features), if sparse
//   margins           in/out  f64 (n_trees, n_rows)
KERNEL(BLOCK_THREADS) add_trees(
    i32 first_tree, i32 n_trees, const Node* nodes, const Split* splits,
    const u32* category_bitsets, i32 n_bitset_words, const Bin* columns, const i64* row_offsets,
    const Feature* sparse_features, f64* margins, i64 n_rows) {
  const BinnedMatrix<Bin> matrix = {columns, row_offsets, sparse_features, n_rows};
  for (i64 item = get_thread_index(); item < n_trees * n_rows; item += get_thread_count()) {
    const i64 tree = n_trees > 1 ? item / n_rows : 0;
    const i64 row = item - tree * n_rows;
    i32 node = first_tree + tree;
    for (Split split = splits[node]; split.left >= 0; split = splits[node]) {
      node = choose_child(split, node, matrix.get_bin(split.feature, row), category_bitsets,
                          n_bitset_words);
    }
    margins[item] += nodes[node].value;
  }
}
