// Score the splits of a tree with vector leaves. Variant: IS_BOUNDED.
//
// VectorSearch in backends/protocol.py defines the candidates. Each lane takes a run of positions,
// and adds the components' scores in order, as the CPU backends do.

#include "gradient_sum.cuh"

constexpr int RUN_LENGTH = 8;
constexpr int CHUNK_POSITIONS = WARP_SIZE * RUN_LENGTH;
constexpr i32 NO_CANDIDATE = 0x7fffffff;

// One feature of one node.
struct VectorItem {
  Feature feature;
  GradientSum* histogram;  // the feature's bins, of component 0
  i64 component_stride;    // in bins
  const u64* keys;         // of a PARTITION feature
  const i64* sums;         // (n_components, 2)
  const f64* bounds;       // (n_components, 2), if IS_BOUNDED
  i32 n_positions;

  // Return the sums that `position` adds to the left child.
  __device__ GradientSum load_position(i32 component, i32 position) const {
    if (position == 0 || position >= n_positions) {
      return {0, 0};
    }
    const i32 bin = feature.kind == PARTITION ? keys[position] & 0xffff : position;
    return histogram[component * component_stride + bin];
  }
};

// A lane's best candidate so far.
struct VectorSplit {
  f64 score;
  f64 left_cover;
  i32 candidate;
};

// Return the sum of the positions before this lane's run, which has the sum `run_sum`.
DEVICE GradientSum sum_preceding_positions(const VectorItem& item, i32 component, i32 chunk_start,
                                           GradientSum run_sum) {
  const GradientSum chunk_sum = scan_gradient_sums(run_sum) - run_sum;
  if (chunk_start == 0) {
    return chunk_sum;
  }
  GradientSum earlier_sum = {0, 0};
  for (i32 position = get_lane_index(); position < chunk_start; position += WARP_SIZE) {
    earlier_sum = earlier_sum + item.load_position(component, position);
  }
  return chunk_sum + broadcast_from_lane(scan_gradient_sums(earlier_sum), WARP_SIZE - 1);
}

// Update `best` with the candidates of a chunk that have this `missing_left`.
DEVICE void search_vector_chunk(const VectorItem& item, const TreeParams* component_params,
                                i32 n_components, i32 chunk_start, i32 missing_left,
                                VectorSplit& best) {
  const i32 begin = chunk_start + get_lane_index() * RUN_LENGTH;
  const bool is_cumulative = item.feature.kind != ONE_HOT;
  // In registers, these would spill. A thread accesses only its own column.
  __shared__ f64 scores[RUN_LENGTH][BLOCK_THREADS];
  __shared__ f64 left_covers[RUN_LENGTH][BLOCK_THREADS];
  for (int k = 0; k < RUN_LENGTH; ++k) {
    scores[k][threadIdx.x] = 0;
    left_covers[k][threadIdx.x] = 0;
  }
  f64 cover = 0;
  for (i32 component = 0; component < n_components; ++component) {
    const TreeParams& params = component_params[component];
    const f64 grad = item.sums[2 * component];
    const f64 hess = item.sums[2 * component + 1];
    cover += compute_node_cover(hess, params);
    GradientSum left = {0, 0};
    if (is_cumulative) {
      for (int k = 0; k < RUN_LENGTH; ++k) {
        left = left + item.load_position(component, begin + k);
      }
      left = sum_preceding_positions(item, component, chunk_start, left);
    }
    if (missing_left) {
      left = left + item.histogram[component * item.component_stride];
    }
#pragma unroll 1
    for (int k = 0; k < RUN_LENGTH && begin + k < item.n_positions; ++k) {
      const GradientSum sum = left + item.load_position(component, begin + k);
      left = is_cumulative ? sum : left;
#if IS_BOUNDED
      // Position 0 separates only the missing rows, so no monotone constraint applies.
      scores[k][threadIdx.x] += compute_bounded_component_score(
          sum.grad, sum.hess, grad, hess, item.bounds[2 * component],
          item.bounds[2 * component + 1], begin + k ? item.feature.direction : 0, params);
#else
      scores[k][threadIdx.x] += compute_component_score(sum.grad, sum.hess, grad, hess, params);
#endif
      left_covers[k][threadIdx.x] += compute_node_cover(sum.hess, params);
    }
  }
  const f64 min_cover = component_params->min_hess * n_components;
  const i32 n_categories = item.feature.kind == PARTITION ? item.keys[0] & 0xffff : 0;
#pragma unroll 1
  for (int k = 0; k < RUN_LENGTH; ++k) {
    const i32 position = begin + k;
    if (position >= item.n_positions ||
        minimum(position, n_categories - position) > component_params->max_cat_threshold) {
      continue;
    }
    const f64 left_cover = left_covers[k][threadIdx.x];
    const f64 score = validate_vector_score(scores[k][threadIdx.x], left_cover, cover, min_cover);
    const i32 candidate = 2 * position + missing_left;
    if (score > best.score || (score == best.score && candidate < best.candidate)) {
      best = {score, left_cover, candidate};
    }
  }
}

// Write the best candidate of each node on each sampled feature. A warp takes one feature of one
// node. For a sibling, it first subtracts the built node's histograms from the parent's, in place.
//   batch_offsets     in      i32 (n_batches + 1)
//   nodes             in      Node (n_nodes)
//   features          in      Feature (n_features)
//   sampled_features  in      i32 (n_sampled_features)
//   feature_mask      in      u8 (2 * n_tasks, n_sampled_features), if `has_feature_mask`
//   histograms        in/out  i64 (n_components, n_slots, n_histogram_bins, 2)
//   component_params  in      TreeParams (n_components)
//   node_sums         in      i64 (n_nodes, n_components, 2)
//   node_bounds       in      f64 (n_nodes, n_components, 2), if IS_BOUNDED
//   category_keys     in      u64 (2 * n_tasks, n_category_bins)
//   category_offsets  in      i32 (n_features)
//   scores            out     f64 (2 * n_tasks, n_sampled_features)
//   candidates        out     i32 (2 * n_tasks, n_sampled_features)
//   left_covers       out     f64 (2 * n_tasks, n_sampled_features)
KERNEL(BLOCK_THREADS) score_vector_splits(
    i32 batch, i32 first_task, i32 n_tasks, i32 first_slot, i32 uses_subtraction,
    const i32* batch_offsets, const Node* nodes, const Feature* features,
    const i32* sampled_features, i32 n_sampled_features, const u8* feature_mask,
    i32 has_feature_mask, i64* histograms, i32 n_components, i64 n_slots, i64 n_histogram_bins,
    const TreeParams* component_params, const i64* node_sums, const f64* node_bounds,
    const u64* category_keys, i64 n_category_bins, const i32* category_offsets, f64* scores,
    i32* candidates, f64* left_covers) {
  n_tasks = count_tasks(batch_offsets, batch, first_task, n_tasks, uses_subtraction);
  const i64 n_items = ((i64)n_tasks << uses_subtraction) * n_sampled_features;
  for (i64 item_index = get_thread_index() / WARP_SIZE; item_index < n_items;
       item_index += get_thread_count() / WARP_SIZE) {
    const i32 node_position = item_index / n_sampled_features;
    const i64 node = batch_offsets[batch] + (first_task << uses_subtraction) + node_position;
    const i32 feature_index = sampled_features[item_index % n_sampled_features];
    const Feature feature = features[feature_index];
    GradientSum* feature_bins = (GradientSum*)histograms + feature.bin_offset;
    const VectorItem item = {
        feature,
        feature_bins + nodes[node].slot * n_histogram_bins,
        n_slots * n_histogram_bins,
        category_keys + node_position * n_category_bins + category_offsets[feature_index],
        node_sums + 2 * node * n_components,
        node_bounds + 2 * node * n_components,
        maximum(feature.n_bins - (feature.kind != ONE_HOT), 1)};

    const GradientSum* built_histogram =
        feature_bins + (first_slot + (node_position >> uses_subtraction)) * n_histogram_bins;
    bool has_missing = false;
    for (i32 component = 0; component < n_components; ++component) {
      const i64 offset = component * item.component_stride;
      for (i32 bin = get_lane_index(); item.histogram != built_histogram && bin < feature.n_bins;
           bin += WARP_SIZE) {
        item.histogram[offset + bin] = item.histogram[offset + bin] - built_histogram[offset + bin];
      }
      has_missing |= get_lane_index() == 0 && !item.histogram[offset].is_zero();
    }
    __syncwarp();
    const i32 n_directions = 1 + (__ballot_sync(ALL_LANES, has_missing) != 0);

    VectorSplit best = {NO_SPLIT, 0, 0};
    const bool is_allowed = !has_feature_mask || feature_mask[item_index];
    for (i32 start = 0; is_allowed && start < item.n_positions; start += CHUNK_POSITIONS) {
      for (i32 missing_left = 0; missing_left < n_directions; ++missing_left) {
        search_vector_chunk(item, component_params, n_components, start, missing_left, best);
      }
    }
    const i32 candidate = best.score == warp_reduce_max(best.score) ? best.candidate : NO_CANDIDATE;
    const u32 best_lanes = __ballot_sync(ALL_LANES, candidate == -warp_reduce_max(-candidate));
    if (get_lane_index() == __ffs(best_lanes) - 1) {
      scores[item_index] = best.score;
      candidates[item_index] = best.candidate;
      left_covers[item_index] = best.left_cover;
    }
  }
}
