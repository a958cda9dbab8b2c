// The traversal steps of model/shap_plan.py, in the format that contributions.cu reads.
//
// A split's *height* is its longest distance to a leaf. Heights decrease along a path, so they
// index the traversal stack, and the most frequently used entries have the lowest indices. A split
// of height 1 does its down and up steps together, and needs no stack entry.

// A row's state at a split: it takes one edge, or an earlier split on the feature excluded it.
constexpr u32 TAKES_LEFT = 0;
constexpr u32 TAKES_RIGHT = 1;
constexpr u32 EXCLUDED = 2;
constexpr u32 STATE_COUNT = 3;

// The bits of `CompactStep::get_flags`.
constexpr u32 POINT_COUNT_MASK = 31;
constexpr u32 IS_UP = 32;
constexpr u32 IS_ROOT = 64;
constexpr u32 IS_CATEGORICAL = 128;

struct alignas(16) CompactStep {
  // A key goes left if `key - get_missing_right() < threshold`. With IS_CATEGORICAL, this is the
  // index of the packed node instead.
  u64 threshold;
  u32 feature_and_missing;
  u32 fields;

  __device__ u32 get_used_feature() const { return feature_and_missing >> 1; }
  __device__ u32 get_missing_right() const { return feature_and_missing & 1; }
  __device__ u32 get_flags() const { return fields & 255; }
  __device__ u32 get_height() const { return fields >> 8 & 255; }
  // The parent's height, if the left sibling's subtree was traversed just before; otherwise 0.
  __device__ u32 get_swap_height() const { return fields >> 16 & 255; }
  // 2 * height + side of the nearest ancestor edge on the same feature; 0 if there is none.
  __device__ u32 get_earlier_edge() const { return fields >> 24; }
};

// The factors of a split's two children. A tree's pairs are stored as (step, point, state), so they
// are read sequentially.
struct alignas(16) FactorPair {
  f64 current;  // of the child whose products are in registers
  f64 stacked;  // of the child whose products are on the stack
};
