// Add a forest's vector leaves to the margins of a tile of rows.
// Variants: OUTPUTS_PER_CHUNK, and those of traversal.cuh.
//
// `leaf_values` is f64 (n_chunks, n_nodes + 1, OUTPUTS_PER_CHUNK). A pass has two phases. First
// each thread traverses one group of trees for one row, and writes the leaf indices to shared
// memory. Then each thread adds those leaves, in tree order, for one row and one output. Adjacent
// threads take the outputs of a chunk, so that they read one cache line of each leaf.

#include "traversal.cuh"

// Write the margins of the tile that starts at `first_row`. All threads of the block must call it,
// after writing `keys`. It begins and ends with a barrier. A tile has fewer rows than the block has
// threads, so `leaf_buffer` has capacity for one GroupNodes per thread.
DEVICE void add_tile_vector_leaves(const CompactForest& forest, const Margins& margins, i64 n_nodes,
                                   i32 n_outputs, i64 first_row, i32 tile_shift, const Key* keys,
                                   GroupNodes* leaf_buffer) {
  const i32 row_mask = (1 << tile_shift) - 1;
  const i32 groups_per_pass = BLOCK_THREADS >> tile_shift;
  const i32 n_chunks = (n_outputs + OUTPUTS_PER_CHUNK - 1) / OUTPUTS_PER_CHUNK;
  const i32 n_items = n_chunks * OUTPUTS_PER_CHUNK << tile_shift;
  __syncthreads();
  for (i32 first_group = 0; first_group < forest.n_groups; first_group += groups_per_pass) {
    const i32 group_count = minimum(forest.n_groups - first_group, groups_per_pass);
    const i32 group_offset = threadIdx.x >> tile_shift;
    const i32 traversed_row = threadIdx.x & row_mask;
    if (first_row + traversed_row < margins.n_rows && group_offset < group_count) {
      const i32 group_index = first_group + group_offset;
      const GroupNodes leaves =
          find_leaves(forest, forest.roots[group_index], forest.groups[group_index].depth,
                      keys + traversed_row, tile_shift);
      leaf_buffer[threadIdx.x] = leaves;
    }
    __syncthreads();
    for (i32 item = threadIdx.x; item < n_items; item += BLOCK_THREADS) {
      const i32 lane = item % OUTPUTS_PER_CHUNK;
      const i32 tile_row = item / OUTPUTS_PER_CHUNK & row_mask;
      const i32 chunk = item / OUTPUTS_PER_CHUNK >> tile_shift;
      const i32 output = chunk * OUTPUTS_PER_CHUNK + lane;
      const i64 row = first_row + tile_row;
      if (row >= margins.n_rows || output >= n_outputs) {
        continue;
      }
      const f64* values = forest.leaf_values + chunk * (n_nodes + 1) * OUTPUTS_PER_CHUNK + lane;
      f64& margin = margins.get_value(output, row);
      f64 sum = first_group ? margin : margins.get_base(output, row);
#pragma unroll 2
      for (i32 step = 0; step < group_count; ++step) {
        const GroupNodes leaves = leaf_buffer[(step << tile_shift) + tile_row];
#pragma unroll
        for (i32 tree = 0; tree < TREES_PER_GROUP; ++tree) {
          sum += values[(i64)leaves.indices[tree] * OUTPUTS_PER_CHUNK];
        }
      }
      margin = sum;
    }
    __syncthreads();
  }
}
