// Kernels that allow a whole boosting round to be replayed as a graph.

// Store the values that change between replays. One thread runs.
//   round_state  out  RoundState (1)
KERNEL(WARP_SIZE) write_round_state(
    RoundState* round_state, u64 first_counter, f64 learning_rate, u64 pair_seed, i64 store_index,
    i64 log_index) {
  if (get_thread_index() == 0) {
    *round_state = {first_counter, learning_rate, pair_seed, store_index, log_index};
  }
}

// Append a tree group's nodes and category bitsets to the tree buffer. A thread copies a word.
//   nodes             in      Node (n_nodes)
//   category_bitsets  in      u32 (n_nodes, n_bitset_words)
//   n_nodes           in      i32 (1)
//   round_state       in      RoundState (1)
//   offsets           in/out  i64: the first node of each stored tree group, and then the total
//   stored_nodes      out     Node (capacity)
//   stored_bitsets    out     u32 (capacity, n_bitset_words)
KERNEL(BLOCK_THREADS) store_trees(
    const Node* nodes, const u32* category_bitsets, i32 n_bitset_words, const i32* n_nodes,
    const RoundState* round_state, i32 tree_group_index, i64* offsets, Node* stored_nodes,
    u32* stored_bitsets) {
  constexpr i64 WORDS_PER_NODE = sizeof(Node) / 8;
  const i64 store_index = round_state->store_index + tree_group_index;
  const i64 offset = offsets[store_index];
  const i64 node_count = *n_nodes;
  for (i64 word = get_thread_index(); word < node_count * WORDS_PER_NODE;
       word += get_thread_count()) {
    ((u64*)(stored_nodes + offset))[word] = ((const u64*)nodes)[word];
  }
  for (i64 word = get_thread_index(); word < node_count * n_bitset_words;
       word += get_thread_count()) {
    stored_bitsets[offset * n_bitset_words + word] = category_bitsets[word];
  }
  if (get_thread_index() == 0) {
    offsets[store_index + 1] = offset + node_count;
  }
}
