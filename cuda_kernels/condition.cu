// Control a graph's WHILE node. This is a separate stage: drivers before CUDA 12.4 cannot load it.

extern "C" __device__ void cudaGraphSetConditional(u64 handle, u32 value);

// Set the condition `handle` to whether `flag` is nonzero. One thread runs.
//   flag  in  i32 (1)
KERNEL(WARP_SIZE) set_condition(u64 handle, const i32* flag) {
  if (get_thread_index() == 0) {
    cudaGraphSetConditional(handle, *flag != 0);
  }
}
