// Choose the scales that quantize a tree group's gradients to integers, without a readback.

#include "exponents.cuh"

constexpr int CHUNK_ROWS = 4096;

// Count each tree's gradients and hessians by exponent. A block takes CHUNK_ROWS rows of one tree.
//   gradients        in   f32 (n_trees, 2, n_rows)
//   exponent_counts  out  i64 (n_trees, 2, N_EXPONENTS), zeroed by the caller
KERNEL(BLOCK_THREADS) count_exponents(
    i32 n_trees, const f32* gradients, Atomic<i64>* exponent_counts, i64 n_rows) {
  __shared__ ExponentCounts counts;
  const i64 n_chunks = divide_rounding_up(n_rows, CHUNK_ROWS);
  for (i64 item = blockIdx.x; item < n_trees * n_chunks; item += gridDim.x) {
    const i64 tree = item / n_chunks;
    const i64 first_row = item % n_chunks * CHUNK_ROWS;
    const f32* tree_gradients = gradients + 2 * tree * n_rows;
    const i64 end_row = minimum(first_row + CHUNK_ROWS, n_rows);
    counts.clear();
#pragma unroll 4
    for (i64 row = first_row + threadIdx.x; row < end_row; row += BLOCK_THREADS) {
      counts.add(tree_gradients[row], tree_gradients[n_rows + row]);
    }
    counts.flush(exponent_counts + 2 * N_EXPONENTS * tree);
  }
}

// One statistic's arguments of `choose_quantization_scale`.
struct ExponentSummary {
  i64 cumulative_counts[N_EXPONENTS];
  i64 max_exponent;
  i64 magnitude_bound;
};

// Summarize one statistic's exponent `counts`, and zero them for the next tree. All lanes of a warp
// must call it. A lane takes consecutive exponents.
DEVICE void summarize_and_clear_counts(i64* counts, ExponentSummary& summary) {
  constexpr int EXPONENTS_PER_LANE = N_EXPONENTS / WARP_SIZE;
  const int first_exponent = get_lane_index() * EXPONENTS_PER_LANE;
  i64 lane_counts[EXPONENTS_PER_LANE];
  i64 lane_total = 0;
  i32 max_exponent = 0;
#pragma unroll
  for (int k = 0; k < EXPONENTS_PER_LANE; ++k) {
    lane_counts[k] = counts[first_exponent + k];
    lane_total += lane_counts[k];
    if (lane_counts[k]) {
      max_exponent = first_exponent + k;
    }
  }
  max_exponent = warp_reduce_max(max_exponent);
  i64 cumulative_count = warp_inclusive_scan(lane_total) - lane_total;
  i64 magnitude_bound = 0;
#pragma unroll
  for (int k = 0; k < EXPONENTS_PER_LANE; ++k) {
    magnitude_bound += compute_magnitude_bound(lane_counts[k], first_exponent + k, max_exponent);
    cumulative_count += lane_counts[k];
    summary.cumulative_counts[first_exponent + k] = cumulative_count;
    counts[first_exponent + k] = 0;
  }
  magnitude_bound = warp_inclusive_scan(magnitude_bound);
  if (get_lane_index() == WARP_SIZE - 1) {
    summary.max_exponent = max_exponent;
    summary.magnitude_bound = magnitude_bound;
  }
}

// Write the scales and units of `params`.
DEVICE void write_scales(ExponentSummary& grad, ExponentSummary& hess, f64 grad_factor,
                         TreeParams& params) {
  const i64 n_unusable_rows =
      count_unusable_rows(hess.cumulative_counts, hess.max_exponent, hess.magnitude_bound, params);
  choose_quantization_scale(grad.cumulative_counts, grad.max_exponent, grad.magnitude_bound,
                            n_unusable_rows, params.n_rows, grad_factor, params.grad_scale,
                            params.grad_unit, params.grad_extra_bits, params.has_fine_grad);
  choose_quantization_scale(hess.cumulative_counts, hess.max_exponent, hess.magnitude_bound,
                            n_unusable_rows, params.n_rows, params.hess_factor, params.hess_scale,
                            params.hess_unit, params.hess_extra_bits, params.has_fine_hess);
}

// Complete `tree_params`, and create the roots as batch 0. A block of one warp takes a tree.
//   round_state      in      RoundState (1)
//   grad_factors     in      f64 (n_outputs): true gradient / stored gradient
//   exponent_counts  in/out  i64 (n_trees, 2, N_EXPONENTS), zero afterward
//   tree_params      in/out  TreeParams (n_trees)
//   nodes            out     Node (n_trees)
//   splits           out     Split (n_trees)
//   batch_offsets    out     i32 (2)
//   node_row_counts  out     i64 (n_trees), set to zero
KERNEL(WARP_SIZE) initialize_trees(
    i32 first_output, i32 first_tree, i32 n_trees, const RoundState* round_state,
    const f64* grad_factors, i64* exponent_counts, TreeParams* tree_params, Node* nodes,
    Split* splits, i32* batch_offsets, i64* node_row_counts) {
  __shared__ ExponentSummary grad_summary;
  __shared__ ExponentSummary hess_summary;
  if (get_thread_index() == 0) {
    batch_offsets[0] = 0;
    batch_offsets[1] = n_trees;
  }
  for (i32 tree = blockIdx.x; tree < n_trees; tree += gridDim.x) {
    TreeParams& params = tree_params[tree];
    i64* counts = exponent_counts + 2 * N_EXPONENTS * tree;
    __syncwarp();  // thread 0 has read the previous tree's summaries
    summarize_and_clear_counts(counts, grad_summary);
    summarize_and_clear_counts(counts + N_EXPONENTS, hess_summary);
    __syncwarp();
    if (threadIdx.x > 0) {
      continue;
    }
    write_scales(grad_summary, hess_summary, grad_factors[first_output + tree], params);
    params.output = first_output + tree;
    params.learning_rate = round_state->learning_rate;
    params.seed = hash_counter(round_state->first_counter + first_tree + tree);
    initialize_node(nodes[tree], splits[tree], tree, -1, 0, 0, 0);
    nodes[tree].lower = -params.max_abs_weight;
    nodes[tree].upper = params.max_abs_weight;
    node_row_counts[tree] = 0;
  }
}
