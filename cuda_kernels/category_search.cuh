// Split a PARTITION feature by sorting its categories by leaf weight. Requires split_search.cuh.

// The sort key of a category. Ties go to the lower bin, and NO_BIN sorts last.
struct alignas(16) CategoryKey {
  f64 weight;  // negated for a descending order
  i32 bin;

  __device__ bool operator<(CategoryKey other) const {
    if (bin == NO_BIN || other.bin == NO_BIN) {
      return bin < other.bin;
    }
    return weight < other.weight || (weight == other.weight && bin < other.bin);
  }
};

DEVICE CategoryKey compute_category_key(const GradientSum* histogram, i32 bin, i32 is_descending,
                                        const TreeParams& params) {
  if (histogram[bin].hess == 0) {
    return {0, NO_BIN};
  }
  const f64 weight = compute_node_weight(histogram[bin].grad, histogram[bin].hess, params);
  return {is_descending ? -weight : weight, bin};
}

// Sort the first `count` of `keys`, which must have capacity for the next power of two.
DEVICE void sort_category_keys(CategoryKey* keys, i32 count) {
  i32 padded_count = 2;
  while (padded_count < count) {
    padded_count *= 2;
  }
  for (i32 index = count + threadIdx.x; index < padded_count; index += BLOCK_THREADS) {
    keys[index] = {0, NO_BIN};
  }
  bitonic_sort(keys, padded_count);
}

// Write the first `max_count` categories after `last_key` to `keys`, in order, and return their
// count. If `last_key.bin` is 0, start at the first category. `max_count` is at most BLOCK_THREADS,
// and `keys` has 2 * BLOCK_THREADS entries. Once `max_count` keys are selected, only lower keys are
// added.
DEVICE i32 select_categories(const GradientSum* histogram, i32 n_bins, CategoryKey last_key,
                             i32 is_descending, i32 max_count, const TreeParams& params,
                             CategoryKey* keys) {
  CategoryKey upper_bound = {0, NO_BIN};
  i64 count = 0;
  for (i32 first_bin = 1; first_bin < n_bins; first_bin += BLOCK_THREADS) {
    const i32 bin = first_bin + threadIdx.x;
    const CategoryKey key = bin < n_bins
                                ? compute_category_key(histogram, bin, is_descending, params)
                                : CategoryKey{0, NO_BIN};
    const bool is_selected = (last_key.bin == 0 || last_key < key) && key < upper_bound;
    const i64 position = block_exclusive_scan(is_selected, count);
    if (is_selected) {
      keys[position] = key;
    }
    if (count <= BLOCK_THREADS && first_bin + BLOCK_THREADS < n_bins) {
      continue;
    }
    sort_category_keys(keys, count);
    count = minimum(count, (i64)max_count);
    if (count == max_count) {
      upper_bound = keys[max_count - 1];
    }
  }
  return count;
}

// Find the best split of each PARTITION feature. Runs after search_features.
// A block takes one feature of one node. Only `max_cat_threshold` categories from each end of the
// order are candidates, and a thread evaluates the split after one of them.
//   batch_offsets     in      i32 (n_batches + 1)
//   tasks             in      HistogramTask (n_tasks)
//   nodes             in      Node (n_nodes)
//   features          in      Feature (n_features)
//   sampled_features  in      i32 (n_trees, n_sampled_features), or one row for all trees
//   feature_mask      in      u8 (2 * n_tasks, n_sampled_features), if `has_feature_mask`
//   tree_params       in      TreeParams (n_trees)
//   histograms        in      i64 (n_slots, n_histogram_bins, 2)
//   candidates        in/out  SplitCandidate (2 * n_tasks, n_sampled_features); holds the node sums
KERNEL(BLOCK_THREADS) search_partitions(
    i32 batch, i32 first_task, i32 n_tasks, i32 uses_subtraction, const i32* batch_offsets,
    const HistogramTask* tasks, const Node* nodes, const Feature* features,
    const i32* sampled_features, i32 n_sampled_features, i32 sampled_features_stride,
    const u8* feature_mask, i32 has_feature_mask, const TreeParams* tree_params, i64* histograms,
    SplitCandidate* candidates, i64 n_histogram_bins) {
  __shared__ CategoryKey keys[2 * BLOCK_THREADS];
  __shared__ SplitSearch warp_searches[BLOCK_THREADS / WARP_SIZE];
  n_tasks = count_tasks(batch_offsets, batch, first_task, n_tasks, uses_subtraction);
  const i64 n_items = ((i64)n_tasks << uses_subtraction) * n_sampled_features;
  for (i64 item_index = blockIdx.x; item_index < n_items; item_index += gridDim.x) {
    const SearchItem item = get_search_item(
        item_index, uses_subtraction, tasks, nodes, features, sampled_features, n_sampled_features,
        sampled_features_stride, feature_mask, has_feature_mask, histograms, n_histogram_bins);
    if (item.feature.kind != PARTITION || !item.is_allowed) {
      continue;
    }
    const TreeParams& params = tree_params[item.node->tree];
    const GradientSum total = {candidates[item_index].grad, candidates[item_index].hess};
    SplitSearch search = {item.histogram[0],
                          total,
                          item.node->lower,
                          item.node->upper,
                          item.feature.direction,
                          {NO_SPLIT, total.grad, total.hess},
                          NO_BIN - 1};
    search.evaluate_split({0, 0}, 0, 0, 0, params);
    for (i32 is_descending = 0; is_descending < 2; ++is_descending) {
      GradientSum preceding_sum = {0, 0};
      CategoryKey last_key = {0, 0};
      for (i64 n_evaluated = 0; n_evaluated < params.max_cat_threshold;
           n_evaluated += BLOCK_THREADS) {
        const i32 max_count = minimum(params.max_cat_threshold - n_evaluated, (i64)BLOCK_THREADS);
        const i32 count = select_categories(item.histogram, item.feature.n_bins, last_key,
                                            is_descending, max_count, params, keys);
        const i32 bin = (i32)threadIdx.x < count ? keys[threadIdx.x].bin : 0;
        if (count) {
          last_key = keys[count - 1];
        }
        const GradientSum bin_sum = bin ? item.histogram[bin] : GradientSum{0, 0};
        const GradientSum prefix_sum = {block_exclusive_scan(bin_sum.grad, preceding_sum.grad),
                                        block_exclusive_scan(bin_sum.hess, preceding_sum.hess)};
        const i32 position = 2 * (n_evaluated + threadIdx.x) + 1 + is_descending;
        if (bin) {
          search.evaluate_split(prefix_sum + bin_sum, bin, is_descending, position, params);
        }
        if (count < BLOCK_THREADS) {
          break;
        }
      }
    }
    if (is_best_lane(search)) {
      warp_searches[threadIdx.x / WARP_SIZE] = search;
    }
    __syncthreads();
    if (threadIdx.x >= WARP_SIZE) {
      continue;
    }
    search = warp_searches[threadIdx.x % (BLOCK_THREADS / WARP_SIZE)];
    if (is_best_lane(search)) {
      candidates[item_index] = search.best;
    }
  }
}

// Set the bit of each category that sorts no later than `candidate.split_bin`. All lanes of a warp
// must call it: one ballot covers 32 bins.
DEVICE void write_category_bitset(const GradientSum* histogram, i32 n_bins,
                                  const SplitCandidate& candidate, const TreeParams& params,
                                  u32* bitset, i32 n_bitset_words) {
  const CategoryKey last_key =
      compute_category_key(histogram, candidate.split_bin, candidate.is_descending, params);
  for (i32 word = 0; word < n_bitset_words; ++word) {
    const i32 bin = word * WARP_SIZE + get_lane_index();
    const bool is_left =
        candidate.split_bin && bin && bin < n_bins &&
        !(last_key < compute_category_key(histogram, bin, candidate.is_descending, params));
    const u32 bits = __ballot_sync(ALL_LANES, is_left);
    if (get_lane_index() == 0) {
      bitset[word] = bits;
    }
  }
}
