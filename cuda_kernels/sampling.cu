// Sample the features of each tree.

// Select the `n_sampled_features` features with the lowest random keys. A block takes a tree.
//   round_state       in   RoundState (1)
//   features          in   Feature (n_features)
//   feature_weights   in   f64 (n_features), if `has_weights`
//   sampled_features  out  i32 (n_trees, n_sampled_features), ascending
//   tile_features     out  i32 (n_tile_features): for a single tree: its sampled features of at
//                          most TILE_BINS bins, padded with -1
KERNEL(BLOCK_THREADS) sample_features(
    i32 first_tree, i32 n_trees, const RoundState* round_state, const Feature* features,
    i32 n_features, i32 has_weights, const f64* feature_weights, i32* sampled_features,
    i32 n_sampled_features, i32* tile_features, i32 n_tile_features) {
  for (i32 tree = blockIdx.x; tree < n_trees; tree += gridDim.x) {
    const u64 seed = derive_feature_seed(round_state->first_counter + first_tree + tree);
    const auto compute_key = [&](i32 feature) {
      return has_weights ? compute_weighted_key(seed, feature, feature_weights[feature])
                         : hash_counter(seed + feature);
    };
    // Keys are distinct, so bisection finds a bound with exactly `n_sampled_features` below it.
    u64 key_bound = 0;
    for (u64 bit = 1ULL << 63; bit; bit /= 2) {
      i32 thread_total = 0;
      for (i32 feature = threadIdx.x; feature < n_features; feature += BLOCK_THREADS) {
        thread_total += compute_key(feature) < (key_bound | bit);
      }
      i64 block_total = 0;
      block_exclusive_scan(thread_total, block_total);
      if (block_total <= n_sampled_features) {
        key_bound |= bit;
      }
      if (block_total == n_sampled_features) {
        break;
      }
    }
    i64 n_sampled = 0;
    i64 n_narrow = 0;
    for (i32 first_feature = 0; first_feature < n_features; first_feature += BLOCK_THREADS) {
      const i32 feature = first_feature + threadIdx.x;
      const bool is_sampled = feature < n_features && compute_key(feature) < key_bound;
      const bool is_narrow = is_sampled && n_tile_features && features[feature].n_bins <= TILE_BINS;
      const i64 position = block_exclusive_scan(is_sampled, n_sampled);
      const i64 tile_position = block_exclusive_scan(is_narrow, n_narrow);
      if (is_sampled) {
        sampled_features[(i64)tree * n_sampled_features + position] = feature;
      }
      if (is_narrow) {
        tile_features[tile_position] = feature;
      }
    }
    for (i64 index = n_narrow + threadIdx.x; index < n_tile_features; index += BLOCK_THREADS) {
      tile_features[index] = -1;
    }
  }
}
