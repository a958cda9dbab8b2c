// Estimate split scores in float32, to find the few splits that need scoring in float64, which is
// 32 to 64 times slower on most GPUs. Requires split_search.cuh.
//
// Sums stay in integer units. Every operation is on positive numbers and has a relative error of
// 2^-24, so up to a common factor, an estimate is well within TOLERANCE of the score.

struct GainPrefilter {
  static constexpr f32 TOLERANCE = 1e-5f;
  f32 regularization;  // reg_lambda, in hessian units
  f32 min_hess;        // a child with this hessian sum is valid despite rounding errors
  bool is_enabled;

  __device__ GainPrefilter(const TreeParams& params)
      : regularization(params.reg_lambda / params.hess_unit),
        min_hess(maximum(params.min_hess / params.hess_unit, 0.5) * (1 + TOLERANCE)),
        is_enabled(!IS_BOUNDED && params.reg_alpha == 0 && regularization < 1e15f) {}

  // Converts two 32-bit halves, because a 64-bit conversion is as slow as float64 arithmetic.
  static __device__ f32 convert_magnitude(i64 value) {
    const u64 magnitude = value < 0 ? -value : value;
    return (f32)(u32)(magnitude >> 32) * 0x1p32f + (f32)(u32)magnitude;
  }

  // Raise `max_score` to the estimate, and `max_valid_score` too if both children reach `min_hess`.
  __device__ void update_max_scores(GradientSum left, GradientSum total, f32& max_score,
                                    f32& max_valid_score) const {
    const GradientSum right = total - left;
    if (left.hess == 0 || right.hess == 0) {
      return;
    }
    const f32 left_grad = convert_magnitude(left.grad);
    const f32 right_grad = convert_magnitude(right.grad);
    const f32 left_hess = convert_magnitude(left.hess);
    const f32 right_hess = convert_magnitude(right.hess);
    const f32 score = left_grad * left_grad / (left_hess + regularization) +
                      right_grad * right_grad / (right_hess + regularization);
    max_score = maximum(max_score, score);
    if (minimum(left_hess, right_hess) >= min_hess) {
      max_valid_score = maximum(max_valid_score, score);
    }
  }

  // Return the higher of the estimates with the missing rows on the right and on the left.
  __device__ f32 estimate_score(GradientSum left, const SplitSearch& search,
                                f32& max_valid_score) const {
    f32 max_score = 0;
    update_max_scores(left, search.total, max_score, max_valid_score);
    if (!search.missing.is_zero()) {
      update_max_scores(left + search.missing, search.total, max_score, max_valid_score);
    }
    return max_score;
  }
};
