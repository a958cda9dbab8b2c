// Sum every output's quantized gradients and hessians over the rows of each node of a tree.

constexpr int CHUNK_ROWS = BLOCK_THREADS * 16;
constexpr int MAX_SHARED_NODES = 2048;
// A value has at most 38 bits. Shared memory has only 32-bit atomics, so it is added as two halves.
constexpr int HALF_BITS = 19;
static_assert((i64)CHUNK_ROWS << HALF_BITS <= 1LL << 31, "a chunk's sums must fit 32 bits");

DEVICE void add_halves(Atomic<i32>& low_sum, Atomic<i32>& high_sum, i64 value) {
  low_sum.add(value & ((1 << HALF_BITS) - 1));
  high_sum.add(value >> HALF_BITS);
}

// Add each row to its leaf. A block takes CHUNK_ROWS rows of one output. It sums the first
// MAX_SHARED_NODES nodes in shared memory, and any others in global memory.
//   gradients   in   f32 (n_outputs, 2, n_rows)
//   row_leaves  in   i32 (n_rows); -1 skips a row
//   scales      in   f64 (n_outputs, 2)
//   n_nodes     in   i32 (1)
//   node_sums   out  i64 (n_nodes, n_outputs, 2), zeroed by the caller
KERNEL(BLOCK_THREADS) sum_leaf_gradients(
    const f32* gradients, const i32* row_leaves, const f64* scales, const i32* n_nodes,
    Atomic<i64>* node_sums, i64 n_outputs, i64 n_rows) {
  __shared__ Atomic<i32> low_sums[2][MAX_SHARED_NODES];
  __shared__ Atomic<i32> high_sums[2][MAX_SHARED_NODES];
  const i32 n_shared = minimum(*n_nodes, MAX_SHARED_NODES);
  const i64 n_items = divide_rounding_up(n_rows, CHUNK_ROWS) * n_outputs;
  for (i64 item = blockIdx.x; item < n_items; item += gridDim.x) {
    const i64 output = item % n_outputs;
    const i64 first_row = item / n_outputs * CHUNK_ROWS;
    const i64 end_row = minimum(first_row + CHUNK_ROWS, n_rows);
    const f32* output_gradients = gradients + 2 * output * n_rows;
    const f64 grad_scale = scales[2 * output];
    const f64 hess_scale = scales[2 * output + 1];
    // A thread clears the same entries that it read for the previous item.
    for (i32 index = threadIdx.x; index < 2 * n_shared; index += BLOCK_THREADS) {
      low_sums[index % 2][index / 2].store(0);
      high_sums[index % 2][index / 2].store(0);
    }
    __syncthreads();
    for (i64 row = first_row + threadIdx.x; row < end_row; row += BLOCK_THREADS) {
      const i32 leaf = row_leaves[row];
      i64 grad;
      i64 hess;
      quantize_leaf_pair(output_gradients[row], output_gradients[n_rows + row], grad_scale,
                         hess_scale, grad, hess);
      if (leaf >= n_shared) {
        node_sums[2 * (leaf * n_outputs + output)].add(grad);
        node_sums[2 * (leaf * n_outputs + output) + 1].add(hess);
      } else if (leaf >= 0) {
        add_halves(low_sums[0][leaf], high_sums[0][leaf], grad);
        add_halves(low_sums[1][leaf], high_sums[1][leaf], hess);
      }
    }
    __syncthreads();
    for (i32 index = threadIdx.x; index < 2 * n_shared; index += BLOCK_THREADS) {
      const i32 statistic = index % 2;
      const i32 node = index / 2;
      const i64 sum = (i64)high_sums[statistic][node].load() * (1 << HALF_BITS) +
                      low_sums[statistic][node].load();
      if (sum) {
        node_sums[2 * (node * n_outputs + output) + statistic].add(sum);
      }
    }
  }
}

// Add each leaf's sums to its ancestors'. A thread takes one sum of one node.
//   nodes      in      Node (n_nodes)
//   n_nodes    in      i32 (1)
//   node_sums  in/out  i64 (n_nodes, n_outputs, 2)
KERNEL(BLOCK_THREADS) add_to_ancestors(
    const Node* nodes, const i32* n_nodes, Atomic<i64>* node_sums, i64 n_outputs) {
  const i64 sums_per_node = 2 * n_outputs;
  for (i64 item = get_thread_index(); item < *n_nodes * sums_per_node; item += get_thread_count()) {
    const i64 node = item / sums_per_node;
    if (nodes[node].left >= 0) {
      continue;
    }
    const i64 sum = node_sums[item].load();
    for (i32 ancestor = nodes[node].parent; ancestor >= 0; ancestor = nodes[ancestor].parent) {
      node_sums[item + (ancestor - node) * sums_per_node].add(sum);
    }
  }
}
