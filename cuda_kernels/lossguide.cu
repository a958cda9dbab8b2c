// Best-first growth of one tree, level by level, with the queue in device memory.
//
// `queue` lists, in order, the first `max_splits` splits that a sequential best-first search would
// make among the nodes evaluated so far. Evaluating more nodes never reorders it. A node that the
// final tree splits is therefore queued from its own level on, and only queued nodes need children.
// Nodes that are evicted later are pruned at the end.
//
// Ties go to the node whose parent was split first, then to the left child.

struct QueueOrder {
  const Node* nodes;
  const i32* ranks;  // each node's position in the queue, or -1
  bool is_gain_ordered;

  __device__ f64 get_priority(i32 node) const {
    return is_gain_ordered ? nodes[node].gain : -nodes[node].depth;
  }

  __device__ bool precedes_on_tie(i32 node, i32 other_node) const {
    const i32 rank = ranks[nodes[node].parent];
    const i32 other_rank = ranks[nodes[other_node].parent];
    return rank < other_rank || (rank == other_rank && node < other_node);
  }
};

constexpr i32 NOT_QUEUED = 0x7fffffff;

// Insert the batch's nodes into the queue, and zero the gain of those that are not queued.
// One block runs. A thread takes a new node or a queued node.
//   batch_offsets  in       i32 (n_batches + 1)
//   nodes          in/out   Node (n_nodes)
//   ranks          in/out   i32 (n_nodes): each node's position in the queue, or -1
//   queue          in/out   i32 (2, max_splits); the second half is scratch
//   priorities     in/out   f64 (2, max_splits), of the nodes in `queue`
//   queue_size     in/out   i32 (1)
//   gaps           scratch  i32 (n_batch_nodes): the number of queued nodes that precede each new
//                           node
//   new_ranks      scratch  i32 (n_batch_nodes + max_splits): of new nodes, then of queued nodes
KERNEL(BLOCK_THREADS) select_splits(
    i32 batch, const i32* batch_offsets, i32 max_splits, i32 max_depth, i32 is_gain_ordered,
    Node* nodes, i32* ranks, i32* queue, f64* priorities, i32* queue_size, i32* gaps,
    i32* new_ranks) {
  if (blockIdx.x > 0) {
    return;
  }
  const i32 first_node = batch_offsets[batch];
  const i32 n_batch_nodes = batch_offsets[batch + 1] - first_node;
  if (n_batch_nodes == 0) {
    return;
  }
  const i32 old_size = batch ? *queue_size : 0;
  const QueueOrder order = {nodes, ranks, is_gain_ordered != 0};

  // A new node is inserted before the first queued node after its parent that it outranks.
  i32 n_inserted = 0;
  for (i32 index = threadIdx.x; index < n_batch_nodes; index += BLOCK_THREADS) {
    const i32 node = first_node + index;
    i32 gap = NOT_QUEUED;
    if (nodes[node].gain > 0 && (max_depth == 0 || nodes[node].depth < max_depth)) {
      const f64 priority = order.get_priority(node);
      gap = batch ? ranks[nodes[node].parent] + 1 : 0;
      while (gap < old_size &&
             (priorities[gap] > priority ||
              (priorities[gap] == priority && order.precedes_on_tie(queue[gap], node)))) {
        ++gap;
      }
      ++n_inserted;
    }
    gaps[index] = gap;
  }
  i64 new_size = old_size;
  block_exclusive_scan(n_inserted, new_size);  // also a barrier
  new_size = minimum(new_size, (i64)max_splits);

  // Merge the new and the queued nodes into the second half of `queue`.
  for (i32 index = threadIdx.x; index < n_batch_nodes; index += BLOCK_THREADS) {
    const i32 node = first_node + index;
    const i32 gap = gaps[index];
    new_ranks[index] = -1;
    if (gap >= max_splits) {
      continue;
    }
    const f64 priority = order.get_priority(node);
    i32 rank = gap;
    i32 n_same_gap = 0;
    for (i32 other_index = 0; other_index < n_batch_nodes; ++other_index) {
      rank += gaps[other_index] < gap;
      n_same_gap += gaps[other_index] == gap;
    }
    for (i32 other_index = 0; n_same_gap > 1 && other_index < n_batch_nodes; ++other_index) {
      if (gaps[other_index] != gap || other_index == index) {
        continue;
      }
      const f64 other_priority = order.get_priority(first_node + other_index);
      rank += other_priority > priority ||
              (other_priority == priority && order.precedes_on_tie(first_node + other_index, node));
    }
    if (rank >= max_splits) {
      continue;
    }
    new_ranks[index] = rank;
    queue[max_splits + rank] = node;
    priorities[max_splits + rank] = priority;
  }
  for (i32 position = threadIdx.x; position < old_size; position += BLOCK_THREADS) {
    i32 rank = position;
    for (i32 index = 0; index < n_batch_nodes; ++index) {
      rank += gaps[index] <= position;
    }
    new_ranks[n_batch_nodes + position] = rank < max_splits ? rank : -1;
    if (rank >= max_splits) {
      continue;
    }
    queue[max_splits + rank] = queue[position];
    priorities[max_splits + rank] = priorities[position];
  }
  __syncthreads();

  // Store the new ranks, and copy the merged queue to the first half.
  for (i32 index = threadIdx.x; index < n_batch_nodes; index += BLOCK_THREADS) {
    ranks[first_node + index] = new_ranks[index];
    if (new_ranks[index] < 0) {
      nodes[first_node + index].gain = 0;
    }
  }
  for (i32 position = threadIdx.x; position < new_size; position += BLOCK_THREADS) {
    if (position < old_size) {
      ranks[queue[position]] = new_ranks[n_batch_nodes + position];
    }
    queue[position] = queue[max_splits + position];
    priorities[position] = priorities[max_splits + position];
  }
  if (threadIdx.x == 0) {
    *queue_size = new_size;
  }
}

// Renumber `source_batch` as `batch`, so that a loop body can reuse its arguments. One thread runs.
//   batch_offsets   in/out  i32 (n_batches + 1)
//   has_open_nodes  out     i32 (1): whether the batch has any node
KERNEL(WARP_SIZE) renumber_batch(
    i32 batch, i32 source_batch, i32* batch_offsets, i32* has_open_nodes) {
  if (get_thread_index() > 0) {
    return;
  }
  const i32 first_node = batch_offsets[source_batch];
  const i32 end_node = batch_offsets[source_batch + 1];
  batch_offsets[batch] = first_node;
  batch_offsets[batch + 1] = end_node;
  *has_open_nodes = end_node > first_node;
}

// Write the final tree, numbered in the order of its splits. A thread takes a node.
// Rows have already been routed to the removed nodes, so each gets its ancestor leaf's value.
//   batch_offsets     in      i32 (n_batches + 1)
//   queue             in      i32 (queue_size)
//   queue_size        in      i32 (1)
//   ranks             in      i32 (n_nodes): each node's position in the queue, or -1
//   nodes             in/out  Node (n_nodes)
//   category_bitsets  in      u32 (n_nodes, n_bitset_words)
//   pruned_nodes      out     Node (2 * max_splits + 1): the final tree
//   pruned_bitsets    out     u32 (2 * max_splits + 1, n_bitset_words)
//   n_pruned          out     i32 (1): the node count of the final tree
KERNEL(BLOCK_THREADS) prune_tree(
    i32 last_batch, const i32* batch_offsets, const i32* queue, const i32* queue_size,
    const i32* ranks, Node* nodes, const u32* category_bitsets, i32 n_bitset_words,
    Node* pruned_nodes, u32* pruned_bitsets, i32* n_pruned) {
  const i32 n_final_nodes = 1 + 2 * *queue_size;
  const i32 n_ranked_nodes = batch_offsets[last_batch];
  for (i64 index = get_thread_index(); index < n_final_nodes; index += get_thread_count()) {
    const i64 node = index ? nodes[queue[(index - 1) / 2]].left + (index - 1) % 2 : 0;
    const i32 rank = node < n_ranked_nodes ? ranks[node] : -1;
    pruned_nodes[index] = nodes[node];
    pruned_nodes[index].left = rank < 0 ? -1 : 1 + 2 * rank;
    for (i32 word = 0; word < n_bitset_words; ++word) {
      pruned_bitsets[index * n_bitset_words + word] =
          category_bitsets[node * n_bitset_words + word];
    }
  }
  for (i64 node = 1 + get_thread_index(); node < batch_offsets[last_batch + 1];
       node += get_thread_count()) {
    i32 leaf = node;
    while (ranks[nodes[leaf].parent] < 0) {
      leaf = nodes[leaf].parent;
    }
    if (leaf != node) {
      nodes[node].value = nodes[leaf].value;
    }
  }
  if (get_thread_index() == 0) {
    *n_pruned = n_final_nodes;
  }
}
