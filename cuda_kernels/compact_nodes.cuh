// The node format of the prediction kernels, which fetch a node with one load.
// Variants: Key, and HAS_NARROW_NODES for 8 bytes per node instead of 16.
//
// A numerical split sends a key left if `key - (fields & MISSING_RIGHT) < threshold`: with that
// flag, the missing key 0 wraps around. For a categorical split, `threshold` is the offset of a
// bitset in 32-bit words, which has a bit for each key up to the feature's `max_key`. A leaf sends
// every key left, and its child offset is 0. Feature indices refer to the forest's used features.

constexpr u32 MISSING_RIGHT = 1;
constexpr u32 CATEGORICAL = 2;

#if HAS_NARROW_NODES
struct alignas(8) CompactNode {
  Key threshold;
  u32 fields;  // 2 flags, 14 bits of feature index, 16 bits of child offset

  __device__ u32 get_feature_times_4() const { return fields & 0xfffc; }
  __device__ u32 get_child_offset() const { return fields >> 16; }
  __device__ void set_fields(u32 flags, u32 used_feature, u32 child_offset) {
    fields = flags | used_feature << 2 | child_offset << 16;
  }
};
#else
struct alignas(16) CompactNode {
  u64 threshold;
  u32 fields;  // 2 flags, 30 bits of feature index
  u32 left_offset;

  __device__ u32 get_feature_times_4() const { return fields & ~3u; }
  __device__ u32 get_child_offset() const { return left_offset; }
  __device__ void set_fields(u32 flags, u32 used_feature, u32 child_offset) {
    fields = flags | used_feature << 2;
    left_offset = child_offset;
  }
};
#endif
