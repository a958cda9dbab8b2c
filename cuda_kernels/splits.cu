// Find each node's best split, and create the children. Variant: IS_BOUNDED.
//
// `candidates` has a row for each task's built node and then, with `uses_subtraction`, one for its
// sibling. Splits and tie-breaking must equal those of the CPU backends exactly.

#include "split_search.cuh"
#include "category_search.cuh"
#include "gain_prefilter.cuh"

constexpr int BINS_PER_LANE = 8;
constexpr int CHUNK_BINS = WARP_SIZE * BINS_PER_LANE;

// A warp's copy of a chunk of bins in shared memory. The padding prevents bank conflicts between
// lanes that read runs of 8 bins.
struct StagedBins {
  GradientSum bins[CHUNK_BINS + WARP_SIZE];

  __device__ GradientSum& operator[](i32 index) { return bins[index + index / BINS_PER_LANE]; }
};

// Evaluate the splits in a staged chunk of `n_bins` bins. Each lane takes a run of bins.
//   preceding_sum    in/out  the sum of the earlier chunks
//   max_valid_score  in/out  this lane's highest estimate of a split that is certainly valid
DEVICE void search_chunk(SplitSearch& search, StagedBins& staged_bins, i32 first_bin, i32 n_bins,
                         i32 kind, const GainPrefilter& prefilter, const TreeParams& params,
                         GradientSum& preceding_sum, f32& max_valid_score) {
  const i32 run_length = (n_bins + WARP_SIZE - 1) / WARP_SIZE;
  const i32 begin = get_lane_index() * run_length;
  const i32 end = minimum(begin + run_length, n_bins);
  GradientSum left = {0, 0};
  if (kind == ORDERED) {
    for (i32 index = begin; index < end; ++index) {
      left = left + staged_bins[index];
    }
    const GradientSum inclusive_sum = scan_gradient_sums(left);
    left = preceding_sum + inclusive_sum - left;
    preceding_sum = preceding_sum + broadcast_from_lane(inclusive_sum, WARP_SIZE - 1);
  }
  f32 estimates[BINS_PER_LANE];
#pragma unroll
  for (int k = 0; k < BINS_PER_LANE; ++k) {
    estimates[k] = -1;
    if (begin + k >= end) {
      continue;
    }
    const GradientSum bin_sum = staged_bins[begin + k];
    if (bin_sum.is_zero() && first_bin + begin + k) {
      continue;
    }
    left = kind == ORDERED ? left + bin_sum : bin_sum;
    staged_bins[begin + k] = left;
    estimates[k] =
        prefilter.is_enabled ? prefilter.estimate_score(left, search, max_valid_score) : 0;
  }
  const f32 threshold = warp_reduce_max(max_valid_score) * (1 - GainPrefilter::TOLERANCE);
  u32 candidate_mask = 0;
#pragma unroll
  for (int k = 0; k < BINS_PER_LANE; ++k) {
    candidate_mask |= (estimates[k] >= threshold) << k;
  }
  for (; candidate_mask; candidate_mask &= candidate_mask - 1) {
    const i32 index = begin + __ffs(candidate_mask) - 1;
    search.evaluate_split(staged_bins[index], first_bin + index, 0, first_bin + index, params);
  }
}

// Find the best split of each node on each sampled feature. A warp takes one feature of one node.
// For a sibling, it first subtracts the built node's histogram from the parent's, in place. For a
// PARTITION feature, it writes only the node sums: search_partitions finds the split.
//   batch_offsets     in      i32 (n_batches + 1)
//   tasks             in      HistogramTask (n_tasks)
//   nodes             in      Node (n_nodes)
//   features          in      Feature (n_features)
//   sampled_features  in      i32 (n_trees, n_sampled_features), or one row for all trees
//   feature_mask      in      u8 (2 * n_tasks, n_sampled_features), if `has_feature_mask`
//   tree_params       in      TreeParams (n_trees)
//   histograms        in/out  i64 (n_slots, n_histogram_bins, 2)
//   candidates        out     SplitCandidate (2 * n_tasks, n_sampled_features)
KERNEL(BLOCK_THREADS) search_features(
    i32 batch, i32 first_task, i32 n_tasks, i32 uses_subtraction, const i32* batch_offsets,
    const HistogramTask* tasks, const Node* nodes, const Feature* features,
    const i32* sampled_features, i32 n_sampled_features, i32 sampled_features_stride,
    const u8* feature_mask, i32 has_feature_mask, const TreeParams* tree_params, i64* histograms,
    SplitCandidate* candidates, i64 n_histogram_bins) {
  __shared__ StagedBins block_staged_bins[BLOCK_THREADS / WARP_SIZE];
  StagedBins& staged_bins = block_staged_bins[threadIdx.x / WARP_SIZE];
  n_tasks = count_tasks(batch_offsets, batch, first_task, n_tasks, uses_subtraction);
  const i64 n_items = ((i64)n_tasks << uses_subtraction) * n_sampled_features;
  for (i64 item_index = get_thread_index() / WARP_SIZE; item_index < n_items;
       item_index += get_thread_count() / WARP_SIZE) {
    const SearchItem item = get_search_item(
        item_index, uses_subtraction, tasks, nodes, features, sampled_features, n_sampled_features,
        sampled_features_stride, feature_mask, has_feature_mask, histograms, n_histogram_bins);
    const Node& node = *item.node;
    const Feature feature = item.feature;
    const TreeParams& params = tree_params[node.tree];
    GradientSum total = {node.grad, node.hess};
    if (batch == 0) {  // a root's sums are not known from a parent's split
      for (i32 bin = get_lane_index(); bin < feature.n_bins; bin += WARP_SIZE) {
        total = total + item.histogram[bin];
      }
      total = broadcast_from_lane(scan_gradient_sums(total), WARP_SIZE - 1);
    }
    SplitSearch search = {{0, 0},
                          total,
                          node.lower,
                          node.upper,
                          feature.direction,
                          {NO_SPLIT, total.grad, total.hess},
                          NO_BIN - 1};
    const GainPrefilter prefilter(params);
    GradientSum preceding_sum = {0, 0};
    f32 max_valid_score = 0;
    for (i32 first_bin = 0; first_bin < feature.n_bins; first_bin += CHUNK_BINS) {
      const i32 n_chunk_bins = minimum(feature.n_bins - first_bin, CHUNK_BINS);
      GradientSum bin_sums[BINS_PER_LANE] = {};
#pragma unroll
      for (int k = 0; k < BINS_PER_LANE; ++k) {
        const i32 bin = first_bin + k * WARP_SIZE + get_lane_index();
        if (bin < feature.n_bins) {
          bin_sums[k] = item.histogram[bin];
        }
      }
#pragma unroll
      for (int k = 0; k < BINS_PER_LANE; ++k) {
        const i32 bin = first_bin + k * WARP_SIZE + get_lane_index();
        if (item.subtrahend && bin < feature.n_bins) {
          bin_sums[k] = bin_sums[k] - item.subtrahend[bin];
        }
      }
      __syncwarp();  // all lanes have finished reading the previous chunk
#pragma unroll
      for (int k = 0; k < BINS_PER_LANE; ++k) {
        const i32 bin = first_bin + k * WARP_SIZE + get_lane_index();
        if (bin >= feature.n_bins) {
          break;
        }
        if (item.subtrahend) {
          item.histogram[bin] = bin_sums[k];
        }
        staged_bins[bin - first_bin] = bin ? bin_sums[k] : GradientSum{0, 0};
      }
      __syncwarp();
      if (first_bin == 0) {
        search.missing = broadcast_from_lane(bin_sums[0], 0);
      }
      if (item.is_allowed && feature.kind != PARTITION) {
        search_chunk(search, staged_bins, first_bin, n_chunk_bins, feature.kind, prefilter, params,
                     preceding_sum, max_valid_score);
      }
    }
    if (is_best_lane(search)) {
      candidates[item_index] = search.best;
    }
  }
}

// Write each node's sums and best split to it. Ties go to the lowest feature. A warp takes a node.
//   batch_offsets     in      i32 (n_batches + 1)
//   tasks             in      HistogramTask (n_tasks)
//   features          in      Feature (n_features)
//   tree_params       in      TreeParams (n_trees)
//   histograms        in      i64 (n_slots, n_histogram_bins, 2)
//   candidates        in      SplitCandidate (2 * n_tasks, n_sampled_features)
//   nodes             in/out  Node (n_nodes)
//   category_bitsets  out     u32 (n_nodes, n_bitset_words), for PARTITION splits
//   sampled_features  in      i32 (n_trees, n_sampled_features), or one row for all trees
KERNEL(BLOCK_THREADS) choose_splits(
    i32 batch, i32 first_task, i32 n_tasks, i32 uses_subtraction, const i32* batch_offsets,
    const HistogramTask* tasks, const Feature* features, const TreeParams* tree_params,
    const i64* histograms, const SplitCandidate* candidates, Node* nodes, u32* category_bitsets,
    i32 n_bitset_words, i64 n_histogram_bins, const i32* sampled_features, i32 n_sampled_features,
    i32 sampled_features_stride) {
  const i32 n_task_nodes = count_tasks(batch_offsets, batch, first_task, n_tasks, uses_subtraction)
                           << uses_subtraction;
  for (i64 node_position = get_thread_index() / WARP_SIZE; node_position < n_task_nodes;
       node_position += get_thread_count() / WARP_SIZE) {
    const SplitCandidate* node_candidates = candidates + node_position * n_sampled_features;
    f64 best_score = 3 * NO_SPLIT;  // below the score of every candidate
    i32 best_index = n_sampled_features;
    for (i32 index = get_lane_index(); index < n_sampled_features; index += WARP_SIZE) {
      if (node_candidates[index].score > best_score) {
        best_score = node_candidates[index].score;
        best_index = index;
      }
    }
    best_index = -warp_reduce_max(best_score == warp_reduce_max(best_score) ? -best_index
                                                                            : -n_sampled_features);

    const HistogramTask task = tasks[node_position >> uses_subtraction];
    const i64 node_index = node_position & uses_subtraction ? task.sibling : task.node;
    const SplitCandidate best = node_candidates[best_index];
    Node& node = nodes[node_index];
    const i32 feature_index = sampled_features[node.tree * sampled_features_stride + best_index];
    const Feature feature = features[feature_index];
    if (feature.kind == PARTITION) {
      const GradientSum* histogram =
          (const GradientSum*)histograms + node.slot * n_histogram_bins + feature.bin_offset;
      write_category_bitset(histogram, feature.n_bins, best, tree_params[node.tree],
                            category_bitsets + node_index * n_bitset_words, n_bitset_words);
    }
    if (get_lane_index() > 0) {
      continue;
    }
    node.grad = best.grad;
    node.hess = best.hess;
    node.left_grad = best.left_grad;
    node.left_hess = best.left_hess;
    node.gain = compute_split_gain(best.score, best.grad, best.hess, tree_params[node.tree]);
    node.feature = feature_index;
    node.missing_left = best.missing_left;
    node.has_bitset = feature.kind == PARTITION;
    node.low = feature.kind == ONE_HOT ? maximum(best.split_bin, 1) : 1;
    i32 span;
    if (feature.kind == ONE_HOT) {
      span = minimum(best.split_bin, 1);
    } else {
      span = feature.kind == PARTITION ? feature.n_bins - 1 : best.split_bin;
    }
    node.span = span;
  }
}

DEVICE void set_value_and_cover(Node& node, const TreeParams& params) {
  node.value = compute_leaf_value(node.grad, node.hess, node.lower, node.upper, params);
  node.cover = compute_node_cover(node.hess, params);
}

// Append the next batch: two children for each selected node that has a positive gain. If
// `n_selected_nodes` is negative, all nodes of `batch` are selected.
// One block runs, and a thread takes a parent.
//   selected_nodes   in      i32 (n_selected_nodes)
//   batch_offsets    in/out  i32 (n_batches + 1); entry `batch + 2` is written
//   features         in      Feature (n_features)
//   tree_params      in      TreeParams (n_trees)
//   nodes            in/out  Node (n_nodes)
//   splits           out     Split (n_nodes)
//   node_row_counts  out     i64 (n_children), set to zero
KERNEL(BLOCK_THREADS) apply_splits(
    i32 batch, const i32* selected_nodes, i32 n_selected_nodes, i32* batch_offsets,
    const Feature* features, const TreeParams* tree_params, Node* nodes, Split* splits,
    i64* node_row_counts) {
  if (blockIdx.x > 0) {
    return;
  }
  const i32 first_node = batch_offsets[batch];
  const i32 first_child = batch_offsets[batch + 1];
  i64 n_nodes = first_child;
  const i32 n_parents = n_selected_nodes < 0 ? n_nodes - first_node : n_selected_nodes;
  for (i32 root = threadIdx.x; batch == 0 && root < n_nodes; root += BLOCK_THREADS) {
    set_value_and_cover(nodes[root], tree_params[root]);
  }
  for (i32 first_index = 0; first_index < n_parents; first_index += BLOCK_THREADS) {
    const i32 index = first_index + threadIdx.x;
    i32 parent = -1;
    if (index < n_parents) {
      parent = n_selected_nodes < 0 ? first_node + index : selected_nodes[index];
    }
    const bool is_split = parent >= 0 && nodes[parent].gain > 0;
    const i32 left_index = block_exclusive_scan(2 * is_split, n_nodes);
    if (!is_split) {
      continue;
    }
    Node& node = nodes[parent];
    Node& left = nodes[left_index];
    Node& right = nodes[left_index + 1];
    node.left = left_index;
    const TreeParams& params = tree_params[node.tree];
    splits[parent] = {left_index,     node.feature,           (u16)node.low,
                      (u16)node.span, (u16)node.missing_left, (u16)node.has_bitset};
    node_row_counts[left_index + 1 - first_child] = 0;
    node_row_counts[left_index - first_child] = 0;
    const i32 depth = node.depth + 1;
    initialize_node(left, splits[left_index], node.tree, parent, depth, node.left_grad,
                    node.left_hess);
    initialize_node(right, splits[left_index + 1], node.tree, parent, depth, node.grad - left.grad,
                    node.hess - left.hess);
    compute_child_bounds(left.grad, left.hess, node.grad, node.hess, node.lower, node.upper,
                         node.span ? features[node.feature].direction : 0, params, left.lower,
                         left.upper, right.lower, right.upper);
    set_value_and_cover(left, params);
    set_value_and_cover(right, params);
  }
  if (threadIdx.x == 0) {
    batch_offsets[batch + 2] = n_nodes;
  }
}
