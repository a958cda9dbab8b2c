// The node that each row has reached. Variant: NodeId, which is u16 or u32.
//
// `node_ids` (n_trees, row_stride) holds a node index, plus UNSAMPLED if the row is not in the
// tree's sample. Every pass is in row order, so all accesses except those to bins are coalesced.
// For a page of a streamed matrix, `n_rows` is the page's row count and the arrays start at its
// first row.

constexpr u32 UNSAMPLED = 1u << (8 * sizeof(NodeId) - 1);
constexpr int ROWS_IN_FLIGHT = 4;  // per thread

// Load the node ids of rows `first_row + k * blockDim.x` into `ids`, and move each row whose node
// has children down one level. Ids beyond the last row are unspecified. The loops are separate so
// that the loads overlap.
template <class Entry>
DEVICE void route_rows(const NodeId* node_ids, i64 first_row, const Split* splits,
                       const u32* category_bitsets, i32 n_bitset_words,
                       const BinnedMatrix<Entry>& matrix, u32 (&ids)[ROWS_IN_FLIGHT]) {
  i32 rows[ROWS_IN_FLIGHT];
  Split row_splits[ROWS_IN_FLIGHT];
  u32 bins[ROWS_IN_FLIGHT];
#pragma unroll
  for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
    rows[k] = minimum(first_row + k * blockDim.x, matrix.n_rows - 1);
    ids[k] = first_row + k * blockDim.x < matrix.n_rows ? node_ids[rows[k]] : 0;
  }
#pragma unroll
  for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
    row_splits[k] = splits[ids[k] % UNSAMPLED];
  }
#pragma unroll
  for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
    bins[k] = row_splits[k].left < 0 ? 0 : matrix.get_bin(row_splits[k].feature, rows[k]);
  }
#pragma unroll
  for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
    if (row_splits[k].left < 0) {
      continue;
    }
    const u32 child =
        choose_child(row_splits[k], ids[k] % UNSAMPLED, bins[k], category_bitsets, n_bitset_words);
    ids[k] = (ids[k] & UNSAMPLED) | child;
  }
}
