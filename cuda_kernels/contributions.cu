// SHAP values without interactions, by the method of model/shap_plan.py.
// Variants: BLOCK_THREADS, MAX_POINTS, SHARED_STACK_ROWS, and those of packed_forest.cuh.
//
// The current node's products are in registers, and those of its pending siblings are on a stack. A
// row's state at a split indexes a table of factors, which avoids float64 select instructions.

#include "packed_forest.cuh"
#include "shap_steps.cuh"

// One thread's traversal state. The stacks and the states are (entry, thread of the block).
struct Traversal {
  const PackedNode* packed_nodes;
  const u8* category_bits;
  const CompactStep* steps;
  const Key* keys;
  f64* sums;  // of this range of trees
  u32 n_rows;
  u32 row;
  bool is_active;
  f64* shared_stack;
  f64* global_stack;  // of this block

  __device__ u8& get_state(u32 height) const {
    u8* states = (u8*)(shared_stack + SHARED_STACK_ROWS * BLOCK_THREADS);
    return states[height * BLOCK_THREADS + threadIdx.x];
  }

  // Call `visit(point, value)` with a reference to each value of the stack entry for `height`.
  template <i32 N_POINTS, class Visitor>
  __device__ void visit_stack_entry(u32 height, Visitor visit) const {
    const u32 offset = (height - 2) * N_POINTS * BLOCK_THREADS + threadIdx.x;
    if (height < 2 + SHARED_STACK_ROWS / N_POINTS) {
#pragma unroll
      for (i32 point = 0; point < N_POINTS; ++point) {
        visit(point, (shared_stack + offset)[point * BLOCK_THREADS]);
      }
    } else {
#pragma unroll
      for (i32 point = 0; point < N_POINTS; ++point) {
        visit(point, (global_stack + offset)[point * BLOCK_THREADS]);
      }
    }
  }
};

DEVICE void prefetch_to_l1(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

// Traverse the tree whose first step is `step_index`, and return the next tree's first step.
template <i32 N_POINTS>
DEVICE u32 explain_tree(const Traversal& traversal, u32 step_index,
                        const FactorPair* tree_factors) {
  constexpr u32 PAIRS_PER_STEP = STATE_COUNT * N_POINTS;
  // Each lane prefetches one 32-byte sector of the two steps after the next.
  const u32 prefetch_offset =
      2 * PAIRS_PER_STEP + minimum(2u * get_lane_index(), 2 * PAIRS_PER_STEP - 1);
  f64 current[N_POINTS];
#pragma unroll
  for (i32 point = 0; point < N_POINTS; ++point) {
    current[point] = 1.0;
  }
  const u32 first_step = step_index;
  CompactStep next_step = traversal.steps[step_index];
  while (true) {
    const CompactStep step = next_step;
    const u32 height = step.get_height();
    const FactorPair* factors = tree_factors + (step_index - first_step) * PAIRS_PER_STEP;
    prefetch_to_l1(factors + prefetch_offset);
    step_index += height == 1 ? 2 : 1;
    next_step = traversal.steps[step_index];
    const u32 offset = step.get_used_feature() * traversal.n_rows + traversal.row;
    f64 stacked[N_POINTS];
    f64 sum = 0;
    if (step.get_flags() & IS_UP) {
      sum = traversal.sums[offset];
      factors += traversal.get_state(height);
      traversal.visit_stack_entry<N_POINTS>(height,
                                            [&](i32 point, f64& value) { stacked[point] = value; });
    } else {
      const Key key = traversal.keys[offset];
      if (height == 1) {
        sum = traversal.sums[offset];
      }
      if (step.get_swap_height()) {
        traversal.visit_stack_entry<N_POINTS>(step.get_swap_height(), [&](i32 point, f64& value) {
          const f64 left_sum = current[point];
          current[point] = value;
          value = left_sum;
        });
      }
      const u32 earlier_edge = step.get_earlier_edge();
      const bool is_included = traversal.get_state(earlier_edge / 2) == earlier_edge % 2;
      bool is_left = key - step.get_missing_right() < step.threshold;
      if (step.get_flags() & IS_CATEGORICAL) {
        is_left = is_key_routed_left(traversal.packed_nodes[step.threshold], key,
                                     traversal.category_bits);
      }
      u32 state = EXCLUDED;
      if (is_included) {
        state = is_left ? TAKES_LEFT : TAKES_RIGHT;
      }
      factors += state;
#pragma unroll
      for (i32 point = 0; point < N_POINTS; ++point) {
        const FactorPair pair = factors[STATE_COUNT * point];
        stacked[point] = current[point] * pair.stacked;
        current[point] = current[point] * pair.current;
      }
      if (height > 1) {
        traversal.get_state(height) = state;
        traversal.visit_stack_entry<N_POINTS>(
            height, [&](i32 point, f64& value) { value = stacked[point]; });
        continue;
      }
      factors += PAIRS_PER_STEP;
    }
#pragma unroll
    for (i32 point = 0; point < N_POINTS; ++point) {
      const FactorPair pair = factors[STATE_COUNT * point];
      sum += current[point] * pair.current + stacked[point] * pair.stacked;
      current[point] += stacked[point];
    }
    if (traversal.is_active) {
      traversal.sums[offset] = sum;
    }
    if (step.get_flags() & IS_ROOT) {
      return step_index;
    }
  }
}

// Call the `explain_tree` instance for `point_count`, whose products are indexed at compile time.
template <i32 N_POINTS>
DEVICE u32 dispatch_tree(const Traversal& traversal, u32 step_index, const FactorPair* factors,
                         i32 point_count) {
  if constexpr (N_POINTS > 1) {
    if (point_count < N_POINTS) {
      return dispatch_tree<N_POINTS - 1>(traversal, step_index, factors, point_count);
    }
  }
  return explain_tree<N_POINTS>(traversal, step_index, factors);
}

// Add each range of trees' SHAP values to `sums`, in step order.
// A thread processes one row for one range. A block's rows share the range, so control flow is
// uniform.
//   keys            in       Key (n_used_features, n_rows), fewer than 2^32 in total
//   packed_nodes    in       PackedNode (n_nodes)
//   bits            in       u8: the packed forest's `category_bits`
//   step_words      in       u64: the CompactSteps, and one more that is loaded but not used
//   factor_offsets  in       i64: at each tree's first step, the index of its first FactorPair
//   factor_values   in       f64: the FactorPairs
//   range_offsets   in       i64 (n_ranges + 1): into the steps
//   global_stack    scratch  f64 (n_blocks, n_stack_rows, BLOCK_THREADS)
//   sums            in/out   f64 (n_ranges, n_used_features, n_rows)
KERNEL(BLOCK_THREADS) add_contributions(
    const Key* keys, u32 n_used_features, u32 n_rows, const PackedNode* packed_nodes,
    const u8* bits, const u64* step_words, const i64* factor_offsets, const f64* factor_values,
    const i64* range_offsets, u32 n_ranges, f64* global_stack, u32 n_stack_rows, f64* sums) {
  DYNAMIC_SHARED(f64, shared_memory);
  const CompactStep* steps = (const CompactStep*)step_words;
  const u32 n_tiles = (n_rows + BLOCK_THREADS - 1) / BLOCK_THREADS;
  for (u32 item = blockIdx.x; item < n_ranges * n_tiles; item += gridDim.x) {
    const u32 range_index = item / n_tiles;
    // Threads beyond the last row repeat it and store nothing, so that no branch diverges.
    const u32 row = item % n_tiles * BLOCK_THREADS + threadIdx.x;
    const Traversal traversal = {packed_nodes,
                                 bits,
                                 steps,
                                 keys,
                                 sums + (u64)range_index * (n_used_features * n_rows),
                                 n_rows,
                                 minimum(row, n_rows - 1),
                                 row < n_rows,
                                 shared_memory,
                                 global_stack + blockIdx.x * n_stack_rows * BLOCK_THREADS};
    traversal.get_state(0) = TAKES_LEFT;  // includes the row at splits whose earlier edge is 0
    const u32 end_step = range_offsets[range_index + 1];
    for (u32 step_index = range_offsets[range_index]; step_index < end_step;) {
      const FactorPair* factors = (const FactorPair*)factor_values + factor_offsets[step_index];
      const i32 point_count = steps[step_index].get_flags() & POINT_COUNT_MASK;
      step_index = dispatch_tree<MAX_POINTS>(traversal, step_index, factors, point_count);
    }
  }
}
