// Read a block of a raw matrix (data/raw_matrix.py), whose columns may differ in element type.
// Variants: Value, Key, Bin, ColumnSource, FLAGS_PER_PAGE, TYPE_*, and the formula encode_key.
//
// Every kernel receives the block as:
//   base         the address that each ColumnSource's `offset` is relative to
//   sources      in  ColumnSource (n_sources)  the block's columns
//   row_indices  in  i32 (n_block_rows)        each row's source row, if `has_row_indices`
//   first_row    the output row of the block's first row
// A thread takes one row of up to 32 columns, so stores are coalesced, and the cache lines that it
// reads from a row-major matrix stay in L1.

// CuPy compiles with -ftz=true, under which a cast would flush subnormal values to zero.
DEVICE Value convert_float32(u32 bits) {
  if (sizeof(Value) == 4 || (bits & 0x7f800000u)) {
    return bit_cast<f32>(bits);
  }
  const f64 magnitude = (f64)(bits & 0x7fffffu) * 0x1p-149;
  return bits >> 31 ? -magnitude : magnitude;
}

DEVICE Value load_value(u64 address, i32 type) {
  if (type == TYPE_f4) {
    return convert_float32(*(const u32*)address);
  }
  switch (type) {
    case TYPE_f8:
      return *(const f64*)address;
    case TYPE_i1:
      return *(const signed char*)address;
    case TYPE_i2:
      return *(const short*)address;
    case TYPE_i4:
      return *(const i32*)address;
    case TYPE_i8:
      return *(const i64*)address;
    case TYPE_u2:
      return *(const u16*)address;
    case TYPE_u4:
      return *(const u32*)address;
    case TYPE_u8:
      return *(const u64*)address;
    default:
      return *(const u8*)address;
  }
}

struct Element {
  Value value;
  Key key;   // 0 if missing
  i32 code;  // the value if it is an integer in [0, n_codes); otherwise -1
};

// Call `visit(source, row, element)` for each element of the block.
template <class Visitor>
DEVICE void visit_block(u64 base, const ColumnSource* sources, i32 n_sources,
                        const i32* row_indices, i32 has_row_indices, i64 n_block_rows,
                        Visitor visit) {
  const i64 n_items = n_block_rows * divide_rounding_up(n_sources, WARP_SIZE);
  for (i64 item = get_thread_index(); item < n_items; item += get_thread_count()) {
    const i64 row = item % n_block_rows;
    const i64 source_row = has_row_indices ? row_indices[row] : row;
    const i32 first_source = item / n_block_rows * WARP_SIZE;
    for (i32 index = first_source; index < minimum(first_source + WARP_SIZE, n_sources); ++index) {
      const ColumnSource& source = sources[index];
      const u64 address = base + source.offset + source_row * source.stride;
      const Value value = load_value(address, source.type);
      Element element = {value, encode_key(value, false), -1};
      if (element.key == source.missing_key) {
        element.key = 0;
      }
      if (source.n_codes && element.key && value >= 0 && value < source.n_codes &&
          encode_key((Value)(i32)value, false) == element.key) {
        element.code = (i32)value;
      }
      visit(source, row, element);
    }
  }
}

// Flag the category codes that occur. Flags are only ever set to 1, so write order is irrelevant.
//   is_present    in/out  u8: 1 at `code_offset + code` for each code that occurs
//   is_page_used  out     u8: 1 for each page of FLAGS_PER_PAGE entries of `is_present` that has a
//                         1
//   has_invalid_values   in/out  u8 (n_targets): 1 if a value is neither missing nor a code
KERNEL(BLOCK_THREADS) mark_codes(
    u64 base, const ColumnSource* sources, i32 n_sources, const i32* row_indices,
    i32 has_row_indices, i64 first_row, i64 n_block_rows, u8* is_present, u8* is_page_used,
    u8* has_invalid_values) {
  const auto mark_code = [=](const ColumnSource& source, i64 row, Element element) {
    const i64 index = source.code_offset + element.code;
    if (element.code >= 0) {
      if (!is_present[index]) {
        is_page_used[index / FLAGS_PER_PAGE] = 1;
        is_present[index] = 1;
      }
    } else if (element.key && !has_invalid_values[source.target]) {
      has_invalid_values[source.target] = 1;
    }
  };
  visit_block(base, sources, n_sources, row_indices, has_row_indices, n_block_rows, mark_code);
}

// Write each element's order-preserving key.
//   keys  out  Key (n_targets, n_rows), with 0 for missing
KERNEL(BLOCK_THREADS) gather_keys(
    u64 base, const ColumnSource* sources, i32 n_sources, const i32* row_indices,
    i32 has_row_indices, i64 first_row, i64 n_block_rows, Key* keys, i64 n_rows) {
  const auto store_key = [=](const ColumnSource& source, i64 row, Element element) {
    keys[source.target * n_rows + first_row + row] = element.key;
  };
  visit_block(base, sources, n_sources, row_indices, has_row_indices, n_block_rows, store_key);
}

// Write each element as a Value, with category codes replaced by their level indices.
//   level_indices  in   f32: the level index of each code, or NaN, at `code_offset + code`
//   values         out  Value (n_targets, n_rows), with NaN for missing
KERNEL(BLOCK_THREADS) gather_values(
    u64 base, const ColumnSource* sources, i32 n_sources, const i32* row_indices,
    i32 has_row_indices, i64 first_row, i64 n_block_rows, const f32* level_indices, Value* values,
    i64 n_rows) {
  const auto store_value = [=](const ColumnSource& source, i64 row, Element element) {
    Value value = bit_cast<f32>(0x7fc00000u);  // NaN
    if (element.code >= 0) {
      value = level_indices[source.code_offset + element.code];
    } else if (element.key && !source.n_codes) {
      value = element.value;
    }
    values[source.target * n_rows + first_row + row] = value;
  };
  visit_block(base, sources, n_sources, row_indices, has_row_indices, n_block_rows, store_value);
}

// Write each element's bin, and flag the features that have a value the bins do not expect.
//   code_bins          in      u16: the bin of each code, at `code_offset + code`
//   edges              in      Key (n_histogram_bins): each bin's lowest key
//   exact_keys         in      Key (n_histogram_bins): the only key expected in each bin
//   features           in      Feature (n_features)
//   has_unknown_codes  in/out  u8 (n_features): set if a value is an unknown code or differs from
//                              `exact_keys`; a feature whose flag is already set is not checked
//   columns            out     Bin (n_features, n_rows)
KERNEL(BLOCK_THREADS) bin_values(
    u64 base, const ColumnSource* sources, i32 n_sources, const i32* row_indices,
    i32 has_row_indices, i64 first_row, i64 n_block_rows, const u16* code_bins, const Key* edges,
    const Key* exact_keys, const Feature* features, u8* has_unknown_codes, Bin* columns,
    i64 n_rows) {
  const auto store_bin = [=](const ColumnSource& source, i64 row, Element element) {
    const i32 target = source.target;
    i32 bin;
    if (source.n_codes) {
      bin = element.code < 0 ? 0 : code_bins[source.code_offset + element.code];
      if (element.key && !bin && !has_unknown_codes[target]) {
        has_unknown_codes[target] = 1;
      }
    } else {
      const i32 bin_offset = features[target].bin_offset;
      bin = find_floor_index(edges + bin_offset, features[target].n_bins, element.key);
      if (!has_unknown_codes[target] && exact_keys[bin_offset + bin] != element.key) {
        has_unknown_codes[target] = 1;
      }
    }
    columns[target * n_rows + first_row + row] = bin;
  };
  visit_block(base, sources, n_sources, row_indices, has_row_indices, n_block_rows, store_bin);
}
