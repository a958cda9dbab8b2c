// Predict the rows of a CSR matrix, a block for each tile of rows. Only a tile is ever dense.
// Variants: Value, UsedFeature, the formula encode_key, and those of traversal.cuh.

#include "traversal.cuh"

//   row_offsets    in       (n_rows + 1), into `columns` and `values`
//   column_to_used_feature  in       each column's input index or -1; the last entry covers later columns
//   global_keys    scratch  (n_blocks, n_used_features, tile rows), unless SHARED_KEYS
KERNEL(BLOCK_THREADS) predict_sparse(
    const i64* row_offsets, const i32* columns, const Value* values, Value implicit_value,
    const i32* column_to_used_feature, i32 last_column, const UsedFeature* used_features, i32 n_used_features,
    Key* global_keys, i32 tile_shift, const u64* node_words, const u32* bitsets, const f64* leaf_values,
    const TreeGroup* groups, const u32* roots, i32 n_groups, const f64* base_margins,
    i64 n_base_rows, f64* margins, i64 n_rows) {
  DYNAMIC_SHARED(f64, shared_memory);
  Key* keys = get_tile_keys(shared_memory, global_keys, n_used_features, tile_shift);
  const CompactForest forest = {(const CompactNode*)node_words, bitsets, leaf_values, groups,
                                (const GroupNodes*)roots, n_groups};
  for (i64 tile = blockIdx.x; tile << tile_shift < n_rows; tile += gridDim.x) {
    for (i32 index = threadIdx.x; index < n_used_features << tile_shift; index += BLOCK_THREADS)
      keys[index] = compute_clamped_key(implicit_value, used_features[index >> tile_shift].max_key);
    __syncthreads();
    const LoadLayout layout(tile_shift);
    const i64 first_row = tile << tile_shift;
    const i32 row_count = lesser(n_rows - first_row, (i64)1 << tile_shift);
    for (i32 row = layout.first_row; row < row_count; row += layout.row_stride) {
      const i64 end = row_offsets[first_row + row + 1];
      for (i64 entry = row_offsets[first_row + row] + layout.first_value; entry < end;
           entry += layout.value_step) {
        const i32 input = column_to_used_feature[lesser(columns[entry], last_column)];
        const Value value = values[entry];
        if (input >= 0)
          keys[(input << tile_shift) + row] = compute_clamped_key(value, used_features[input].max_key);
      }
    }
    add_tile_leaves(forest, {base_margins, n_base_rows, margins, n_rows}, first_row, tile_shift,
                    keys, shared_memory);
  }
}
