// Tabulate the steps and factors of shap_steps.cuh. The arithmetic matches the quadrature points of
// model/shap_plan.py operation for operation, and that module defines t, z, f and g.

#include "shap_steps.cuh"

DEVICE FactorPair make_factor_pair(f64 left, f64 right, bool is_left_current) {
  return {is_left_current ? left : right, is_left_current ? right : left};
}

// Write each split's down and up steps and their factors. A thread takes a node.
// The arrays from `parents` to `point_offsets` are the fields of `NodePlan`.
//   packed_nodes      in   PackedNode (n_nodes)
//   used_features     in   PackedFeature (n_used_features)
//   leaf_values       in   f64 (n_nodes)
//   parents           in   i64 (n_nodes)
//   earlier_edges     in   i64 (n_nodes)
//   fractions         in   f64 (n_nodes)
//   path_fractions    in   f64 (n_nodes)
//   down_steps        in   i64 (n_nodes)
//   step_counts       in   i64 (n_nodes)
//   heights           in   i32 (n_nodes)
//   point_offsets     in   i64 (n_nodes + 1)
//   quadrature_rules  in   f64: Gauss-Legendre (point, weight) pairs for 1, 2, ... points
//   step_words        out  u64: the CompactSteps
//   factor_offsets    out  i64: at each tree's first step, the index of its first FactorPair
//   factor_values     out  f64: the FactorPairs, as (step, point, state) for each tree
KERNEL(BLOCK_THREADS) tabulate_steps(
    const PackedNode* packed_nodes, const PackedFeature* used_features, const f64* leaf_values,
    i64 n_nodes, const i64* parents, const i64* earlier_edges, const f64* fractions,
    const f64* path_fractions, const i64* down_steps, const i64* step_counts, const i32* heights,
    const i64* point_offsets, const f64* quadrature_rules, u64* step_words, i64* factor_offsets,
    f64* factor_values) {
  CompactStep* steps = (CompactStep*)step_words;
  for (i64 node = get_thread_index(); node < n_nodes; node += get_thread_count()) {
    const u32 height = heights[node];
    if (height == 0) {
      continue;
    }
    const i64 left = packed_nodes[node].left;
    const i64 parent = parents[node];
    const i64 earlier_edge = earlier_edges[node];
    const bool is_left_split = heights[left] > 0;
    const bool is_right_split = heights[left + 1] > 0;
    const u32 point_count = point_offsets[node + 1] - point_offsets[node];

    u32 fields = point_count | (parent < 0 ? IS_ROOT : 0) | height << 8;
    if (parent >= 0 && packed_nodes[parent].left != node && heights[node - 1] > 0) {
      fields |= (u32)heights[parent] << 16;
    }
    if (earlier_edge >= 0) {
      const i64 ancestor = parents[earlier_edge];
      fields |= (u32)(2 * heights[ancestor] + earlier_edge - packed_nodes[ancestor].left) << 24;
    }
    const PackedNode packed_node = packed_nodes[node];
    const bool is_categorical = used_features[packed_node.used_feature].is_category;
    if (is_categorical) {
      fields |= IS_CATEGORICAL;
    }
    const u64 threshold = is_categorical ? node : packed_node.span;
    const u32 feature_and_missing = packed_node.used_feature << 1 | !packed_node.missing_left;
    steps[down_steps[node]] = {threshold, feature_and_missing, fields};
    steps[down_steps[node] + step_counts[node] - 1] = {threshold, feature_and_missing,
                                                       fields | IS_UP};

    i64 root = node;
    while (parents[root] >= 0) {
      root = parents[root];
    }
    const i64 pairs_per_step = STATE_COUNT * point_count;
    const i64 down_offset = 2 * STATE_COUNT * point_offsets[root] +
                            (down_steps[node] - down_steps[root]) * pairs_per_step;
    const i64 up_offset = down_offset + (step_counts[node] - 1) * pairs_per_step;
    if (parent < 0) {
      factor_offsets[down_steps[node]] = down_offset;
    }

    const f64 z = earlier_edge < 0 ? 1.0 : path_fractions[earlier_edge];
    const bool is_left_first = is_left_split || !is_right_split;
    for (u32 point = 0; point < point_count; ++point) {
      const f64* point_and_weight = quadrature_rules + point_count * (point_count - 1) + 2 * point;
      const f64 t = point_and_weight[0];
      const f64 f = z * (1 - t) + t;
      const f64 g = (1 - z) / f;
      const f64 scale = (parent < 0 ? point_and_weight[1] : 1.0) / f;
      f64 on_path[2];
      f64 sibling_path[2];
      f64 excluded[2];
      f64 on_path_delta[2];
#pragma unroll
      for (i32 side = 0; side < 2; ++side) {
        const f64 value = heights[left + side] > 0 ? 1.0 : leaf_values[left + side];
        const f64 child_z = z * fractions[left + side];
        const f64 child_f = child_z * (1 - t) + t;
        const f64 factor = scale * value;
        on_path[side] = child_f * factor;
        sibling_path[side] = child_z * (1 - t) * factor;
        excluded[side] = fractions[left + side] * value;
        on_path_delta[side] = (1 - child_z) / child_f - g;
      }
      const f64 sibling_delta = -1 / (1 - t) - g;
      FactorPair* down_factors = (FactorPair*)factor_values + down_offset + STATE_COUNT * point;
      down_factors[TAKES_LEFT] = make_factor_pair(on_path[0], sibling_path[1], is_left_first);
      down_factors[TAKES_RIGHT] = make_factor_pair(sibling_path[0], on_path[1], is_left_first);
      down_factors[EXCLUDED] = make_factor_pair(excluded[0], excluded[1], is_left_first);
      FactorPair* up_factors = (FactorPair*)factor_values + up_offset + STATE_COUNT * point;
      up_factors[TAKES_LEFT] = make_factor_pair(on_path_delta[0], sibling_delta, !is_right_split);
      up_factors[TAKES_RIGHT] = make_factor_pair(sibling_delta, on_path_delta[1], !is_right_split);
      up_factors[EXCLUDED] = {0.0, 0.0};
    }
  }
}
