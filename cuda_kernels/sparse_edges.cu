// Order the entries of a CSR matrix by column and value, for edges.cu. A 64-bit value key has no
// spare bits for the column, so an entry's sort key is (segment << 32) | (1 + the value's rank).

// Append the non-missing entries of the selected rows and columns, in unspecified order. Without
// `writes_entries`, only count them. A warp takes a row, and a lane an entry.
//   row_offsets     in      i64: the CSR offsets into `columns` and `values`
//   columns         in      i32 (n_entries)
//   values          in      f64 (n_entries)
//   rows            in      i64 (n_rows): the rows to read, if `has_rows`; otherwise all are read
//   row_weights     in      i64 (n_rows), if `has_weights`; otherwise each weight is 1
//   segments        in      i32 (n_columns): each column's segment, or -1 to skip it
//   counts          in/out  i64 (n_segments): non-missing entries; added to when counting
//   stored_weights  in/out  i64 (n_segments): weight of all stored entries, including missing
//                           values; added to when counting
//   n_appended      in/out  i64 (1): the next free index in the outputs
//   keys            out     u64 (n_selected)
//   entry_segments  out     i32 (n_selected)
//   entry_weights   out     i64 (n_selected)
KERNEL(BLOCK_THREADS) select_entries(
    const i64* row_offsets, const i32* columns, const f64* values, const i64* rows, i32 has_rows,
    const i64* row_weights, i32 has_weights, i64 n_rows, const i32* segments, Atomic<i64>* counts,
    Atomic<i64>* stored_weights, i32 writes_entries, Atomic<i64>* n_appended, u64* keys,
    i32* entry_segments, i64* entry_weights) {
  for (i64 index = get_thread_index() / WARP_SIZE; index < n_rows;
       index += get_thread_count() / WARP_SIZE) {
    const i64 row = has_rows ? rows[index] : index;
    const i64 weight = has_weights ? row_weights[index] : 1;
    for (i64 first_entry = row_offsets[row]; first_entry < row_offsets[row + 1];
         first_entry += WARP_SIZE) {
      const i64 entry = first_entry + get_lane_index();
      const i32 segment = entry < row_offsets[row + 1] ? segments[columns[entry]] : -1;
      const u64 key = segment < 0 ? 0 : encode_key64(values[entry], false);
      if (!writes_entries) {
        if (segment >= 0) {
          stored_weights[segment].add(weight);
        }
        if (key) {
          counts[segment].add(1);
        }
        continue;
      }
      const u32 ballot = __ballot_sync(ALL_LANES, key != 0);
      i64 output_index = get_lane_index() == 0 && ballot ? n_appended->add(__popc(ballot)) : 0;
      output_index = __shfl_sync(ALL_LANES, output_index, 0) + count_lower_lanes(ballot);
      if (!key) {
        continue;
      }
      keys[output_index] = key;
      entry_segments[output_index] = segment;
      entry_weights[output_index] = weight;
    }
  }
}

// Replace value keys with sort keys. A thread takes a key.
//   keys            in/out  u64 (count)
//   sorted_keys     in      u64 (count): a sorted copy of `keys`
//   entry_segments  in      i32 (count)
KERNEL(BLOCK_THREADS) rank_keys(
    u64* keys, i32 count, const u64* sorted_keys, const i32* entry_segments) {
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    keys[index] = (u64)entry_segments[index] << 32 |
                  (u64)(1 + find_floor_index(sorted_keys, count, keys[index]));
  }
}

// Replace sort keys with value keys. A thread takes a key.
//   keys         in/out  u64 (count)
//   sorted_keys  in      u64: the array that was passed to rank_keys
KERNEL(BLOCK_THREADS) restore_keys(u64* keys, i32 count, const u64* sorted_keys) {
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    keys[index] = sorted_keys[(u32)keys[index] - 1];
  }
}
