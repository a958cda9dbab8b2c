// Convert a packed forest to the node format of compact_nodes.cuh.

#include "packed_forest.cuh"
#include "compact_nodes.cuh"

// A thread converts one node. Its warp then expands the category bitsets, one lane per key.
//   packed_nodes    in   PackedNode (n_nodes)
//   bits            in   u8: the packed forest's `category_bits`
//   bitset_offsets  in   u32 (n_nodes + 1): into `bitsets`; a single 0 unless `has_categories`
//   node_words      out  u64: n_nodes CompactNodes, and a leaf that pads the tree groups
//   bitsets         out  u32: bit k of a split's words is set if key k goes left
KERNEL(BLOCK_THREADS) compact_forest(
    const PackedNode* packed_nodes, i64 n_nodes, const u8* bits, const u32* bitset_offsets,
    i32 has_categories, u64* node_words, u32* bitsets) {
  CompactNode* nodes = (CompactNode*)node_words;
  for (i64 first_node = get_thread_index() - get_lane_index(); first_node <= n_nodes;
       first_node += get_thread_count()) {
    const i64 node_index = first_node + get_lane_index();
    CompactNode node;
    node.threshold = ~(Key)0;
    node.set_fields(0, 0, 0);
    bool is_categorical = false;
    if (node_index < n_nodes && packed_nodes[node_index].left != node_index) {
      const PackedNode packed_node = packed_nodes[node_index];
      is_categorical =
          has_categories && bitset_offsets[node_index + 1] > bitset_offsets[node_index];
      node.threshold = is_categorical ? bitset_offsets[node_index] : packed_node.span;
      u32 flags = CATEGORICAL;
      if (!is_categorical) {
        flags = packed_node.missing_left ? 0 : MISSING_RIGHT;
      }
      node.set_fields(flags, packed_node.used_feature, packed_node.left - node_index);
    }
    if (node_index <= n_nodes) {
      nodes[node_index] = node;
    }
    for (u32 pending_lanes = __ballot_sync(ALL_LANES, is_categorical); pending_lanes;
         pending_lanes &= pending_lanes - 1) {
      const i64 split_index = first_node + __ffs(pending_lanes) - 1;
      const PackedNode packed_node = packed_nodes[split_index];
      const u32 offset = bitset_offsets[split_index];
      const u32 word_count = bitset_offsets[split_index + 1] - offset;
      for (u32 word = 0; word < word_count; ++word) {
        const Key key = word * WARP_SIZE + get_lane_index();
        const u32 mask = __ballot_sync(ALL_LANES, is_key_routed_left(packed_node, key, bits));
        if (get_lane_index() == 0) {
          bitsets[offset + word] = mask;
        }
      }
    }
  }
}
