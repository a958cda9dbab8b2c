// Evaluate one split of a packed forest: see model/packed_forest.py.
// Variants: Key, PackedNode, and the formula is_routed_left.

DEVICE bool is_key_routed_left(const PackedNode& node, Key key, const u8* category_bits) {
  const bool is_left = is_routed_left(key, node.low, node.span, node.missing_left != 0);
  if (node.first_bit < 0 || !is_left || !key) {
    return is_left;
  }
  const u32 bit = node.first_bit + (u32)(key - node.low);
  return category_bits[bit / 8] >> bit % 8 & 1;
}
