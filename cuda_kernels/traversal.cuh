// Add a forest's leaf values to the margins of a tile of rows. backends/cuda/compact_forest.py
// describes the arrays.
// Variants: Key, TreeGroup, BLOCK_THREADS, TREES_PER_GROUP, HAS_CATEGORIES, HAS_SHARED_KEYS.
//
// A block holds the keys of 2^tile_shift rows as (used feature, row). A thread traverses the trees
// of a group together, so that their loads overlap. If a tile has fewer rows than the block has
// threads, the threads of a row take different groups and pass the leaf values through shared
// memory, because floating-point sums must be in tree order.

#include "compact_nodes.cuh"

// One node index for each tree of a group.
struct alignas(4 * TREES_PER_GROUP) GroupNodes {
  u32 indices[TREES_PER_GROUP];
};

struct CompactForest {
  const CompactNode* nodes;
  const u32* bitsets;
  const f64* leaf_values;
  const TreeGroup* groups;
  const GroupNodes* roots;
  i32 n_groups;
};

struct Margins {
  const f64* base_margins;  // (n_outputs, n_base_rows); n_base_rows is 1 or n_rows
  i64 n_base_rows;
  f64* values;  // (n_outputs, n_rows)
  i64 n_rows;

  __device__ f64 get_base(i32 output, i64 row) const {
    return base_margins[output * n_base_rows + (n_base_rows > 1 ? row : 0)];
  }
  __device__ f64& get_value(i32 output, i64 row) const { return values[output * n_rows + row]; }
};

// Shared memory holds the leaf buffer, if a row has several threads, and then the keys.
DEVICE Key* get_tile_keys(f64* shared_memory, Key* global_keys, i32 n_used_features,
                          i32 tile_shift) {
  if (!HAS_SHARED_KEYS) {
    return global_keys + ((i64)blockIdx.x * n_used_features << tile_shift);
  }
  return (Key*)(shared_memory +
                (1 << tile_shift < BLOCK_THREADS) * BLOCK_THREADS * TREES_PER_GROUP);
}

// The mapping of a block's threads to a tile while they load it. A warp takes up to 8 rows and at
// least 4 values of each, which bounds both its global memory sectors and its bank conflicts.
struct LoadLayout {
  i32 first_row;
  i32 row_stride;
  i32 first_value;
  i32 value_stride;

  __device__ explicit LoadLayout(i32 tile_shift) {
    const i32 warp_row_shift = minimum(tile_shift, 3);
    value_stride = maximum(BLOCK_THREADS >> tile_shift, 4);
    row_stride = BLOCK_THREADS / value_stride;
    const i32 position = threadIdx.x >> warp_row_shift;
    first_value = position & (value_stride - 1);
    first_row = (position / value_stride << warp_row_shift) + threadIdx.x % (1 << warp_row_shift);
  }
};

// `max_key` is 0 for a numerical feature. A category's key is clamped to it, to fit the bitsets.
template <class Value>
DEVICE Key compute_clamped_key(Value value, u32 max_key) {
  if (!HAS_CATEGORIES) {
    return encode_key(value, false);
  }
  const Key key = encode_key(value, max_key != 0);
  return max_key ? minimum(key, (Key)max_key) : key;
}

// Descend at most `depth` levels from the nodes `current`, and return the leaf indices. `row_keys`
// points to the row's key for used feature 0.
DEVICE GroupNodes find_leaves(const CompactForest& forest, GroupNodes current, i32 depth,
                              const Key* row_keys, i32 tile_shift) {
  const u32 quarter_stride = sizeof(Key) / 4 << tile_shift;  // bytes between features, divided by 4
  CompactNode nodes[TREES_PER_GROUP];
#pragma unroll
  for (i32 tree = 0; tree < TREES_PER_GROUP; ++tree) {
    nodes[tree] = forest.nodes[current.indices[tree]];
  }
#pragma unroll 1
  while (true) {
    Key keys[TREES_PER_GROUP];
    u32 bitset_words[TREES_PER_GROUP];
#pragma unroll
    for (i32 tree = 0; tree < TREES_PER_GROUP; ++tree) {
      const u32 byte_offset = nodes[tree].get_feature_times_4() * quarter_stride;
      keys[tree] = *(const Key*)((const u8*)row_keys + byte_offset);
      bitset_words[tree] = 0;
      if (HAS_CATEGORIES && nodes[tree].fields & CATEGORICAL) {
        bitset_words[tree] = forest.bitsets[(u32)nodes[tree].threshold + (u32)keys[tree] / 32];
      }
    }
    u32 child_offset_bits = 0;  // stays 0 if every node is a leaf
#pragma unroll
    for (i32 tree = 0; tree < TREES_PER_GROUP; ++tree) {
      const CompactNode& node = nodes[tree];
      u32 is_right = (Key)(keys[tree] - (node.fields & MISSING_RIGHT)) >= (Key)node.threshold;
      if (HAS_CATEGORIES && node.fields & CATEGORICAL) {
        is_right = ~bitset_words[tree] >> (u32)keys[tree] % 32 & 1;
      }
      current.indices[tree] += node.get_child_offset() + is_right;
      child_offset_bits |= node.get_child_offset();
    }
    if (--depth <= 0 || !child_offset_bits) {
      return current;
    }
#pragma unroll
    for (i32 tree = 0; tree < TREES_PER_GROUP; ++tree) {
      nodes[tree] = forest.nodes[current.indices[tree]];
    }
  }
}

// Write the margins of the tile that starts at `first_row`. All threads of the block must call it,
// after writing `keys`. It begins and ends with a barrier.
DEVICE void add_tile_leaves(const CompactForest& forest, const Margins& margins, i64 first_row,
                            i32 tile_shift, const Key* keys, f64* leaf_buffer) {
  const i32 tile_row = threadIdx.x & ((1 << tile_shift) - 1);
  const i32 group_offset = threadIdx.x >> tile_shift;
  const i32 groups_per_pass = BLOCK_THREADS >> tile_shift;
  const i64 row = first_row + tile_row;
  f64 sum = 0;
  __syncthreads();
  for (i32 first_group = 0; first_group < forest.n_groups; first_group += groups_per_pass) {
    const i32 group_index = first_group + group_offset;
    const bool is_active = row < margins.n_rows && group_index < forest.n_groups;
    TreeGroup group = {};
    f64 leaf_values[TREES_PER_GROUP] = {};
    if (is_active) {
      group = forest.groups[group_index];
      const GroupNodes leaves =
          find_leaves(forest, forest.roots[group_index], group.depth, keys + tile_row, tile_shift);
#pragma unroll
      for (i32 tree = 0; tree < TREES_PER_GROUP; ++tree) {
        leaf_values[tree] = forest.leaf_values[leaves.indices[tree]];
      }
    }
    const bool is_first_of_output = group_index == group.output_begin;
    if (groups_per_pass == 1) {
      if (!is_active) {
        continue;
      }
      if (is_first_of_output) {
        sum = margins.get_base(group.output, row);
      }
#pragma unroll
      for (i32 tree = 0; tree < TREES_PER_GROUP; ++tree) {
        sum += leaf_values[tree];
      }
      if (group_index + 1 == group.output_end) {
        margins.get_value(group.output, row) = sum;
      }
      continue;
    }
    __syncthreads();
#pragma unroll
    for (i32 tree = 0; tree < TREES_PER_GROUP; ++tree) {
      leaf_buffer[tree * BLOCK_THREADS + threadIdx.x] = leaf_values[tree];
    }
    __syncthreads();
    // The thread with an output's first group in this pass adds all of that output's leaf values.
    if (!is_active || !(is_first_of_output || group_offset == 0)) {
      continue;
    }
    f64& margin = margins.get_value(group.output, row);
    sum = is_first_of_output ? margins.get_base(group.output, row) : margin;
    const i32 group_count = minimum(group.output_end - group_index, groups_per_pass - group_offset);
#pragma unroll 2
    for (i32 step = 0; step < group_count; ++step) {
#pragma unroll
      for (i32 tree = 0; tree < TREES_PER_GROUP; ++tree) {
        sum += leaf_buffer[tree * BLOCK_THREADS + threadIdx.x + (step << tile_shift)];
      }
    }
    margin = sum;
  }
  __syncthreads();
}
