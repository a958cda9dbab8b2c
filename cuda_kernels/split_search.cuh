// Definitions shared by the numerical and the categorical split search. Variant: IS_BOUNDED.

#include "gradient_sum.cuh"

constexpr i32 NO_BIN = 0x7fffffff;

// The best split so far of one node on one feature. Ties go to the lowest position.
struct SplitSearch {
  GradientSum missing;  // of the node's rows in bin 0
  GradientSum total;    // of all of the node's rows
  f64 lower;            // bounds on the node's weight
  f64 upper;
  i32 direction;  // of the feature's monotone constraint
  SplitCandidate best;
  i32 best_position;

  // Evaluate the left child `left` without the missing rows, and then with them.
  __device__ void evaluate_split(GradientSum left, i32 split_bin, i32 is_descending, i32 position,
                                 const TreeParams& params) {
    for (i32 missing_left = 0; missing_left <= !missing.is_zero(); ++missing_left) {
      if (missing_left) {
        left = left + missing;
      }
      // A `split_bin` of 0 separates only the missing rows, so no monotone constraint applies.
      const f64 score =
          IS_BOUNDED ? compute_bounded_split_score(left.grad, left.hess, total.grad, total.hess,
                                                   lower, upper, split_bin ? direction : 0, params)
                     : compute_split_score(left.grad, left.hess, total.grad, total.hess, params);
      if (score > best.score || (score == best.score && position < best_position)) {
        best = {score,     total.grad, total.hess,   left.grad,
                left.hess, split_bin,  missing_left, is_descending};
        best_position = position;
      }
    }
  }
};

// Return whether this lane has the warp's best split: the highest score, then the lowest position.
DEVICE bool is_best_lane(const SplitSearch& search) {
  const bool has_max_score = search.best.score == warp_reduce_max(search.best.score);
  const i32 position = has_max_score ? search.best_position : NO_BIN;
  const u32 best_lanes = __ballot_sync(ALL_LANES, position == -warp_reduce_max(-position));
  return get_lane_index() == __ffs(best_lanes) - 1;
}

// One feature of one node.
struct SearchItem {
  const Node* node;
  Feature feature;
  GradientSum* histogram;         // the feature's bins in the node's slot
  const GradientSum* subtrahend;  // the built sibling's bins, if `histogram` is still the parent's
  bool is_allowed;                // by the feature mask
};

// Items are ordered as (task, built node or sibling, sampled feature). Without `uses_subtraction`,
// a task has no sibling.
DEVICE SearchItem get_search_item(i64 item_index, i32 uses_subtraction, const HistogramTask* tasks,
                                  const Node* nodes, const Feature* features,
                                  const i32* sampled_features, i32 n_sampled_features,
                                  i32 sampled_features_stride, const u8* feature_mask,
                                  i32 has_feature_mask, i64* histograms, i64 n_histogram_bins) {
  const i32 node_position = item_index / n_sampled_features;
  const i32 feature_position = item_index - (i64)node_position * n_sampled_features;
  const HistogramTask task = tasks[node_position >> uses_subtraction];
  const bool is_sibling = node_position & uses_subtraction;
  const Node* node = nodes + (is_sibling ? task.sibling : task.node);
  const Feature feature =
      features[sampled_features[node->tree * sampled_features_stride + feature_position]];
  GradientSum* feature_bins = (GradientSum*)histograms + feature.bin_offset;
  // The feature mask is in node order, in which the sibling may precede the built node.
  const i64 mask_row = node_position ^ (uses_subtraction && task.sibling < task.node);
  return {node, feature, feature_bins + node->slot * n_histogram_bins,
          is_sibling ? feature_bins + nodes[task.node].slot * n_histogram_bins : nullptr,
          !has_feature_mask || feature_mask[mask_row * n_sampled_features + feature_position]};
}
