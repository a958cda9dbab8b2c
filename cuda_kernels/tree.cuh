// Helpers for the stages that work on the trees being grown, and the arrays that they share.
//   nodes             Node (n_nodes)   the tree group's nodes, batch by batch
//   splits            Split (n_nodes)  the routing fields of `nodes`; `left` is -1 in a leaf
//   batch_offsets     i32              batch b is nodes [batch_offsets[b], batch_offsets[b + 1])
//   category_bitsets  u32 (n_nodes, n_bitset_words)  bit b is set if bin b goes left

DEVICE void initialize_node(Node& node, Split& split, i32 tree, i32 parent, i32 depth, i64 grad,
                            i64 hess) {
  split = {-1};
  node.tree = tree;
  node.parent = parent;
  node.depth = depth;
  node.grad = grad;
  node.hess = hess;
  node.left = -1;
  node.gain = 0;
}

// Return the true task count of a histogram batch. The host's `max_tasks` is only an upper bound.
DEVICE i32 count_tasks(const i32* batch_offsets, i32 batch, i32 first_task, i32 max_tasks,
                       i32 uses_subtraction) {
  const i32 n_batch_nodes = batch_offsets[batch + 1] - batch_offsets[batch];
  return maximum(minimum((n_batch_nodes >> uses_subtraction) - first_task, max_tasks), 0);
}

// Return the child of node `node_index`, whose split is `split`, that a row in `bin` goes to.
DEVICE i32 choose_child(const Split& split, i64 node_index, u32 bin, const u32* category_bitsets,
                        i32 n_bitset_words) {
  const bool is_left =
      split.has_bitset && bin
          ? category_bitsets[node_index * n_bitset_words + bin / 32] >> bin % 32 & 1
          : is_routed_left32(bin, split.low, split.span, split.missing_left);
  return split.left + !is_left;
}

// Binned data. If Entry has 8 or 16 bits, the matrix is dense and `columns` holds its bins as
// (n_features, n_rows). If Entry has 32 bits, the matrix is CSR: from `row_offsets[row]`, `columns`
// holds the histogram bin indices of the row's stored entries, in ascending order.
template <class Entry>
struct BinnedMatrix {
  const Entry* columns;
  const i64* row_offsets;          // (n_rows + 1), if sparse
  const Feature* sparse_features;  // (n_features), if sparse
  i64 n_rows;

  __device__ u32 get_bin(i32 feature_index, i64 row) const {
    if constexpr (sizeof(Entry) < 4) {
      return columns[feature_index * n_rows + row];
    } else {
      const Feature feature = sparse_features[feature_index];
      const Entry* entries = columns + row_offsets[row];
      const i32 n_entries = row_offsets[row + 1] - row_offsets[row];
      if (n_entries == 0) {
        return feature.implicit_bin;
      }
      const Entry last_bin = feature.bin_offset + feature.n_bins - 1;
      const u32 bin = entries[find_floor_index(entries, n_entries, last_bin)] - feature.bin_offset;
      return bin < (u32)feature.n_bins ? bin : feature.implicit_bin;
    }
  }
};
