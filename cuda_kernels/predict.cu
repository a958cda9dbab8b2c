// Predict the rows of a dense matrix.
// Variants: Value, UsedFeature, HAS_VECTOR_LEAVES, the formula encode_key, and those of
// vector_traversal.cuh.

#include "vector_traversal.cuh"

// Write the base margins plus the leaf values, added in tree order.
// A block converts a tile of 2^tile_shift rows to keys, and then traverses the forest.
//   values         in       Value (n_rows, n_columns), with `row_stride` and `column_stride`
//   used_features  in       UsedFeature (n_used_features)
//   global_keys    scratch  Key (n_blocks, n_used_features, 2^tile_shift), unless HAS_SHARED_KEYS
//   node_words     in       u64: n_nodes + 1 CompactNodes
//   bitsets        in       u32: see compact_nodes.cuh
//   leaf_values    in       f64 (n_nodes + 1), unless HAS_VECTOR_LEAVES
//   groups         in       TreeGroup (n_groups)
//   roots          in       u32 (n_groups, TREES_PER_GROUP)
//   base_margins   in       f64 (n_outputs, n_base_rows); `n_base_rows` is 1 or n_rows
//   margins        out      f64 (n_outputs, n_rows)
KERNEL(BLOCK_THREADS) predict_dense(
    const Value* values, i64 row_stride, i64 column_stride, const UsedFeature* used_features,
    i32 n_used_features, Key* global_keys, i32 tile_shift, const u64* node_words,
    const u32* bitsets, const f64* leaf_values, const TreeGroup* groups, const u32* roots,
    i32 n_groups, const f64* base_margins, i64 n_base_rows, f64* margins, i64 n_rows,
    i64 n_nodes, i32 n_outputs) {
  DYNAMIC_SHARED(f64, shared_memory);
  Key* keys = get_tile_keys(shared_memory, global_keys, n_used_features, tile_shift);
  const CompactForest forest = {(const CompactNode*)node_words, bitsets, leaf_values, groups,
                                (const GroupNodes*)roots,       n_groups};
  for (i64 tile = blockIdx.x; tile << tile_shift < n_rows; tile += gridDim.x) {
    const LoadLayout layout(tile_shift);
    const i64 first_row = tile << tile_shift;
    const i32 row_count = minimum(n_rows - first_row, (i64)1 << tile_shift);
    for (i32 row = layout.first_row; row < row_count; row += layout.row_stride) {
      const Value* row_values = values + (first_row + row) * row_stride;
#pragma unroll 4
      for (i32 index = layout.first_value; index < n_used_features; index += layout.value_stride) {
        const UsedFeature feature = used_features[index];
        keys[(index << tile_shift) + row] =
            compute_clamped_key(row_values[feature.column * column_stride], feature.max_key);
      }
    }
    const Margins results = {base_margins, n_base_rows, margins, n_rows};
    if (HAS_VECTOR_LEAVES) {
      add_tile_vector_leaves(forest, results, n_nodes, n_outputs, first_row, tile_shift, keys,
                             (GroupNodes*)shared_memory);
    } else {
      add_tile_leaves(forest, results, first_row, tile_shift, keys, shared_memory);
    }
  }
}
