// SHAP values and interaction values, with all state in global memory. model/shap_plan.py describes
// the method, TraversalStep and QuadraturePoint.
// Variants: those two structs, and those of packed_forest.cuh.

#include "packed_forest.cuh"

// One thread's slots. The entries of adjacent threads are adjacent, so that accesses coalesce.
struct PathSlots {
  u8* flags;
  f64* products;
  i64 stride;
  i32 max_points;

  __device__ u8& is_on_path(i32 slot) const { return flags[slot * stride]; }
  __device__ f64& get_product(i32 slot, i32 point_index) const {
    return products[((i64)slot * max_points + point_index) * stride];
  }
};

// Return an edge's factor for a row that takes the edge, takes its sibling, or is excluded.
DEVICE f64 select_factor(bool is_on_path, bool is_on_sibling_path, f64 on_path, f64 sibling_path,
                         f64 excluded) {
  if (is_on_path) {
    return on_path;
  }
  return is_on_sibling_path ? sibling_path : excluded;
}

// Write the flags and the products of both children of the step's split.
DEVICE void run_down_step(const TraversalStep& step, const QuadraturePoint* points,
                          bool is_routed_left, const PathSlots& slots) {
  const bool is_included = slots.is_on_path(step.earlier_slot);
  const bool is_left = is_included && is_routed_left;
  const bool is_right = is_included && !is_routed_left;
  slots.is_on_path(step.child_slot) = is_left;
  slots.is_on_path(step.child_slot + 1) = is_right;
  for (i32 point_index = 0; point_index < step.n_points; ++point_index) {
    const QuadraturePoint point = points[step.first_point + point_index];
    const f64 product = slots.get_product(step.slot, point_index);
    slots.get_product(step.child_slot, point_index) =
        product * select_factor(is_left, is_right, point.on_path_left, point.sibling_path_left,
                                step.excluded_left);
    slots.get_product(step.child_slot + 1, point_index) =
        product * select_factor(is_right, is_left, point.on_path_right, point.sibling_path_right,
                                step.excluded_right);
  }
}

// Return `sum` plus each point's term, and store the terms in the left child's slot.
DEVICE f64 run_up_step(const TraversalStep& step, const QuadraturePoint* points,
                       const PathSlots& slots, f64 sum) {
  const bool is_left = slots.is_on_path(step.child_slot);
  const bool is_right = slots.is_on_path(step.child_slot + 1);
  for (i32 point_index = 0; point_index < step.n_points; ++point_index) {
    const QuadraturePoint& point = points[step.first_point + point_index];
    const f64 left_sum = slots.get_product(step.child_slot, point_index);
    const f64 right_sum = slots.get_product(step.child_slot + 1, point_index);
    const f64 left_term = left_sum * select_factor(is_left, is_right, point.coefficient_delta_left,
                                                   point.coefficient_delta_sibling, 0.0);
    const f64 right_term =
        right_sum * select_factor(is_right, is_left, point.coefficient_delta_right,
                                  point.coefficient_delta_sibling, 0.0);
    const f64 term = left_term + right_term;
    slots.get_product(step.slot, point_index) = left_sum + right_sum;
    slots.get_product(step.child_slot, point_index) = term;
    sum += term;
  }
  return sum;
}

// Add the interaction of the step's split with each ancestor edge on a different feature.
DEVICE void add_interactions(const TraversalStep& step, const TraversalStep* steps,
                             const QuadraturePoint* points, const PathSlots& slots, f64* row_sums,
                             i64 n_rows) {
  i32 slot = step.slot;
  i32 parent = step.parent;
  while (parent >= 0) {
    const TraversalStep& ancestor = steps[parent];
    const bool is_on_path = slots.is_on_path(slot);
    const bool is_on_sibling_path = slots.is_on_path(slot ^ 1);
    if (ancestor.used_feature != step.used_feature) {
      f64 sum = row_sums[ancestor.used_feature * n_rows];
      for (i32 point_index = 0; point_index < step.n_points; ++point_index) {
        const QuadraturePoint& point = points[ancestor.first_point + point_index];
        const f64 on_path_delta =
            slot & 1 ? point.coefficient_delta_right : point.coefficient_delta_left;
        sum += slots.get_product(step.child_slot, point_index) *
               select_factor(is_on_path, is_on_sibling_path, on_path_delta,
                             point.coefficient_delta_sibling, 0.0);
      }
      row_sums[ancestor.used_feature * n_rows] = sum;
    }
    slot = ancestor.slot;
    parent = ancestor.parent;
  }
}

// Add each range of trees' SHAP values or interaction values to `sums`, in step order.
// A thread processes one row for one range. A warp's rows share the range, so they read the same
// step and do not diverge. Only the first `n_active_threads` threads have slots and run.
//   keys           in       Key (n_used_features, n_rows)
//   packed_nodes   in       PackedNode (n_nodes)
//   bits           in       u8: the packed forest's `category_bits`
//   steps          in       TraversalStep (n_steps)
//   points         in       QuadraturePoint (n_points)
//   range_offsets  in       i64 (n_ranges + 1): into the steps
//   flags          scratch  u8 (n_slots, n_active_threads)
//   products       scratch  f64 (n_slots, max_points, n_active_threads)
//   sums           in/out   f64 (n_ranges, sums_per_row, n_rows); `sums_per_row` is
//                           n_used_features, or its square for interactions
KERNEL(BLOCK_THREADS) accumulate_shap_values(
    const Key* keys, i64 n_used_features, i64 n_rows, const PackedNode* packed_nodes,
    const u8* bits, const TraversalStep* steps, const QuadraturePoint* points,
    const i64* range_offsets, i64 n_ranges, u8* flags, f64* products, i64 n_active_threads,
    i32 max_points, i64 sums_per_row, f64* sums) {
  const i64 stride = minimum(n_active_threads, get_thread_count());
  if (get_thread_index() >= stride) {
    return;
  }
  const PathSlots slots = {flags + get_thread_index(), products + get_thread_index(), stride,
                           max_points};
  slots.is_on_path(1) = true;
  for (i32 point_index = 0; point_index < max_points; ++point_index) {
    slots.get_product(1, point_index) = 1.0;
  }
  const bool has_interactions = sums_per_row > n_used_features;
  for (i64 item = get_thread_index(); item < n_ranges * n_rows; item += stride) {
    const i64 range_index = item / n_rows;
    const i64 row = item % n_rows;
    for (i64 index = range_offsets[range_index]; index < range_offsets[range_index + 1]; ++index) {
      const TraversalStep step = steps[index];
      if (!step.is_up) {
        const Key key = keys[step.used_feature * n_rows + row];
        const bool is_routed_left = is_key_routed_left(packed_nodes[step.node], key, bits);
        run_down_step(step, points, is_routed_left, slots);
        continue;
      }
      const i64 first_sum =
          range_index * sums_per_row + has_interactions * step.used_feature * n_used_features;
      f64* row_sums = sums + first_sum * n_rows + row;
      row_sums[step.used_feature * n_rows] =
          run_up_step(step, points, slots, row_sums[step.used_feature * n_rows]);
      if (has_interactions) {
        add_interactions(step, steps, points, slots, row_sums, n_rows);
      }
    }
  }
}
