// Sums of quantized gradients and hessians: one histogram bin, or several added together.
struct alignas(16) GradientSum {
  i64 grad;
  i64 hess;

  __device__ GradientSum operator+(GradientSum other) const {
    return {grad + other.grad, hess + other.hess};
  }
  __device__ GradientSum operator-(GradientSum other) const {
    return {grad - other.grad, hess - other.hess};
  }
  __device__ bool is_zero() const { return (grad | hess) == 0; }
};

DEVICE GradientSum broadcast_from_lane(GradientSum sum, int lane) {
  return {__shfl_sync(ALL_LANES, sum.grad, lane), __shfl_sync(ALL_LANES, sum.hess, lane)};
}

// Return the inclusive prefix sum over the warp's lanes.
DEVICE GradientSum scan_gradient_sums(GradientSum sum) {
  return {warp_inclusive_scan(sum.grad), warp_inclusive_scan(sum.hess)};
}
