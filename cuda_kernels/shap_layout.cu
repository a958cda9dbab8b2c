// Convert between the user's array layouts and those of the SHAP kernels. Variant: Value.

DEVICE f64 convert_to_float64(f64 value) { return value; }

// A plain cast would flush a subnormal value to zero.
DEVICE f64 convert_to_float64(f32 value) {
  const u32 bits = bit_cast<u32>(value);
  if (bits & 0x7f800000) {
    return value;
  }
  return (bits & 0x7fffff) * (bits >> 31 ? -0x1p-149 : 0x1p-149);
}

// A warp transposes a tile of 8 rows by 4 columns, so that it reads and writes whole sectors.
constexpr i32 WARP_TILE_ROWS = 8;
constexpr i32 WARP_TILE_COLUMNS = WARP_SIZE / WARP_TILE_ROWS;

struct Position {
  i64 row;
  i64 column;
};

// Return the number of elements of a matrix that is padded to whole warp tiles.
DEVICE i64 count_padded_items(i64 n_rows, i64 n_columns) {
  return divide_rounding_up(n_rows, WARP_TILE_ROWS) *
         divide_rounding_up(n_columns, WARP_TILE_COLUMNS) * WARP_SIZE;
}

DEVICE Position get_position(i64 item, i64 n_rows) {
  const i64 tile = item / WARP_SIZE;
  const i64 tiles_per_column = divide_rounding_up(n_rows, WARP_TILE_ROWS);
  return {tile % tiles_per_column * WARP_TILE_ROWS + get_lane_index() % WARP_TILE_ROWS,
          tile / tiles_per_column * WARP_TILE_COLUMNS + get_lane_index() / WARP_TILE_ROWS};
}

// Compute the keys of a dense matrix's used features. A thread takes an element of a warp tile.
//   values         in   Value (n_rows, n_columns), with `row_stride` and `column_stride`
//   used_features  in   PackedFeature (n_used_features)
//   keys           out  u64 (n_used_features, n_rows), of the values as float64
KERNEL(BLOCK_THREADS) compute_keys(
    const Value* values, i64 row_stride, i64 column_stride, const PackedFeature* used_features,
    i64 n_used_features, i64 n_rows, u64* keys) {
  for (i64 item = get_thread_index(); item < count_padded_items(n_rows, n_used_features);
       item += get_thread_count()) {
    const Position position = get_position(item, n_rows);
    if (position.row >= n_rows || position.column >= n_used_features) {
      continue;
    }
    const PackedFeature feature = used_features[position.column];
    const f64 value =
        convert_to_float64(values[position.row * row_stride + feature.column * column_stride]);
    keys[position.column * n_rows + position.row] = encode_key64(value, feature.is_category != 0);
  }
}

// Compute the keys of a CSR matrix's used features.
// A block fills 32 rows with the keys of `implicit_value`. A warp then writes one row's entries.
//   row_offsets             in   i64 (n_rows + 1): into `columns` and `values`
//   columns                 in   i32 (n_entries)
//   values                  in   Value (n_entries)
//   column_to_used_feature  in   i32 (n_columns), -1 if unused
//   used_features           in   PackedFeature (n_used_features)
//   keys                    out  u64 (n_used_features, n_rows), of the values as float64
KERNEL(BLOCK_THREADS) compute_sparse_keys(
    const i64* row_offsets, const i32* columns, const Value* values, Value implicit_value,
    const i32* column_to_used_feature, const PackedFeature* used_features, i64 n_used_features,
    i64 n_rows, u64* keys) {
  constexpr i32 WARP_COUNT = BLOCK_THREADS / WARP_SIZE;
  const i32 warp_index = threadIdx.x / WARP_SIZE;
  for (i64 first_row = blockIdx.x * WARP_SIZE; first_row < n_rows;
       first_row += gridDim.x * WARP_SIZE) {
    const i64 end_row = minimum(first_row + WARP_SIZE, n_rows);
    const i64 lane_row = first_row + get_lane_index();
    if (lane_row < end_row) {
      for (i64 used_feature = warp_index; used_feature < n_used_features;
           used_feature += WARP_COUNT) {
        keys[used_feature * n_rows + lane_row] = encode_key64(
            convert_to_float64(implicit_value), used_features[used_feature].is_category != 0);
      }
    }
    __syncthreads();
    for (i64 row = first_row + warp_index; row < end_row; row += WARP_COUNT) {
      for (i64 entry = row_offsets[row] + get_lane_index(); entry < row_offsets[row + 1];
           entry += WARP_SIZE) {
        const i32 used_feature = column_to_used_feature[columns[entry]];
        if (used_feature >= 0) {
          keys[used_feature * n_rows + row] = encode_key64(
              convert_to_float64(values[entry]), used_features[used_feature].is_category != 0);
        }
      }
    }
  }
}

// Sum each output's ranges of trees in order, and append the bias.
// A thread takes an element of a warp tile of `results`.
//   sums                    in   f64 (n_outputs, n_ranges, n_used_features, n_rows)
//   column_to_used_feature  in   i32 (n_features), -1 if unused
//   biases                  in   f64 (n_bias_rows, n_outputs); `n_bias_rows` is 1 or n_rows
//   results                 out  f64 (n_rows, n_outputs, n_features + 1)
KERNEL(BLOCK_THREADS) gather_contributions(
    const f64* sums, i64 n_outputs, i32 n_ranges, i64 n_used_features, i64 n_rows,
    const i32* column_to_used_feature, i64 n_features, const f64* biases, i64 n_bias_rows,
    f64* results) {
  const i64 n_columns = n_outputs * (n_features + 1);
  for (i64 item = get_thread_index(); item < count_padded_items(n_rows, n_columns);
       item += get_thread_count()) {
    const Position position = get_position(item, n_rows);
    if (position.row >= n_rows || position.column >= n_columns) {
      continue;
    }
    const i64 output = position.column / (n_features + 1);
    const i64 feature = position.column % (n_features + 1);
    f64 total = 0;
    if (feature == n_features) {
      total = biases[(n_bias_rows > 1 ? position.row : 0) * n_outputs + output];
    } else if (const i32 used_feature = column_to_used_feature[feature]; used_feature >= 0) {
      const f64* terms =
          sums + (output * n_ranges * n_used_features + used_feature) * n_rows + position.row;
      for (i32 range_index = 0; range_index < n_ranges; ++range_index) {
        total += terms[range_index * n_used_features * n_rows];
      }
    }
    results[position.row * n_columns + position.column] = total;
  }
}
