// Run a kernel's blocks sequentially, and a block's threads as fibers, in a seeded random order.
// A warp runs as far ahead of the others as the barriers allow, which exposes a missing barrier.
#undef _FORTIFY_SOURCE  // it forbids jumping between stacks
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

struct Dim {
  unsigned x;
};
Dim threadIdx, blockIdx, blockDim, gridDim;
unsigned char* emulator_dynamic_shared;

namespace {

constexpr int WARP_SIZE = 32;
constexpr int MAX_THREADS = 1024;
constexpr int STACK_BYTES = 64 << 10;
constexpr int POISON = 0xA5;
constexpr int N_SIGNALS = 5;

enum FiberState { READY, AT_EXCHANGE, AT_BARRIER, DONE };

struct Fiber {
  jmp_buf context;
  FiberState state;
  int line;  // of the barrier or warp operation at which the fiber is suspended
};

Fiber fibers[MAX_THREADS];
unsigned long long pending_words[WARP_SIZE];    // of the warp operation in progress
unsigned long long exchanged_words[WARP_SIZE];  // of the last completed warp operation
jmp_buf scheduler_context;
sigjmp_buf failure_context;
char error_message[200];
void (*kernel)(void**);
void** kernel_arguments;
std::minstd_rand random_generator;

[[noreturn]] void fail_launch(const char* reason, int line = 0) {
  snprintf(error_message, sizeof error_message, "%s (block %u, thread %u, line %d)", reason,
           blockIdx.x, threadIdx.x, line);
  siglongjmp(failure_context, 1);
}

void handle_signal(int signal_number) {
  fail_launch(
      signal_number == SIGSEGV || signal_number == SIGBUS
          ? "access out of bounds"
          : "undefined behavior: misaligned access, overflow, invalid shift or invalid index");
}

void suspend_fiber(FiberState state, int line) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  fiber.line = line;
  if (!_setjmp(fiber.context)) {
    _longjmp(scheduler_context, 1);
  }
}

void run_fiber() {
  for (;;) {
    suspend_fiber(DONE, 0);
    kernel(kernel_arguments);
  }
}

// ucontext only gives a fiber its stack. Switching uses _longjmp, which makes no system call.
__attribute__((noinline)) void create_fiber(unsigned thread) {
  static char* stacks[MAX_THREADS];
  if (!stacks[thread]) {
    stacks[thread] = (char*)malloc(STACK_BYTES);
  }
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[thread], 0, (size_t)STACK_BYTES - thread % 64 * 256};
  start.uc_link = nullptr;
  makecontext(&start, run_fiber, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler_context)) {
    setcontext(&start);
  }
}

__attribute__((noinline)) void resume_fiber(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler_context)) {
    _longjmp(fibers[thread].context, 1);
  }
}

// Run a warp until each lane is at a barrier or done.
void run_warp(unsigned first_thread) {
  for (;;) {
    const unsigned random_bits = random_generator() >> 8;
    const unsigned step = random_bits | 1;  // odd, so that every lane is visited
    const unsigned start = random_bits >> 8;
    for (unsigned k = 0; k < WARP_SIZE; ++k) {
      const unsigned thread = first_thread + (start + k * step) % WARP_SIZE;
      if (fibers[thread].state == READY) {
        resume_fiber(thread);
      }
    }
    Fiber* lanes = fibers + first_thread;
    Fiber* end = lanes + WARP_SIZE;
    Fiber* waiting_lane =
        std::find_if(lanes, end, [](Fiber& fiber) { return fiber.state == AT_EXCHANGE; });
    if (waiting_lane == end) {
      return;
    }
    const int line = waiting_lane->line;
    for (Fiber* lane = lanes; lane < end; ++lane) {
      if (lane->state != AT_EXCHANGE || lane->line != line) {
        fail_launch("not every lane reached a warp operation", line);
      }
      lane->state = READY;
    }
    memcpy(exchanged_words, pending_words, sizeof pending_words);
  }
}

// These are global because `fail_launch` does not run the destructors of locals.
std::vector<unsigned> block_order;
std::vector<unsigned> warp_order;

void make_random_permutation(std::vector<unsigned>& order, unsigned count) {
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_generator);
}

void run_block() {
  for (;;) {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
      fibers[thread].state = READY;
    }
    make_random_permutation(warp_order, blockDim.x / WARP_SIZE);
    for (unsigned warp : warp_order) {
      run_warp(warp * WARP_SIZE);
    }
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
      if (fibers[thread].state != fibers[0].state || fibers[thread].line != fibers[0].line) {
        fail_launch("not every thread reached a barrier",
                    std::max(fibers[thread].line, fibers[0].line));
      }
    }
    if (fibers[0].state == DONE) {
      return;
    }
  }
}

}  // namespace

extern "C" void emulator_barrier(int line) { suspend_fiber(AT_BARRIER, line); }

extern "C" const unsigned long long* emulator_exchange(unsigned mask, unsigned long long word,
                                                       int line) {
  if (mask != ~0u) {
    fail_launch("only whole-warp masks are emulated", line);
  }
  pending_words[threadIdx.x % WARP_SIZE] = word;
  suspend_fiber(AT_EXCHANGE, line);
  return exchanged_words;
}

// Run one launch. Return null on success, and otherwise the error text.
extern "C" const char* emulator_launch(void (*entry_point)(void**), void** arguments,
                                       unsigned n_blocks, unsigned n_threads, char** static_shared,
                                       unsigned char* dynamic_shared, size_t dynamic_bytes,
                                       unsigned seed) {
  static unsigned n_fibers = 0;
  while (n_fibers < n_threads) {
    create_fiber(n_fibers++);
  }
  kernel = entry_point;
  kernel_arguments = arguments;
  gridDim.x = n_blocks;
  blockDim.x = n_threads;
  emulator_dynamic_shared = dynamic_shared;
  random_generator.seed(seed);
  error_message[0] = 0;

  const int signals[N_SIGNALS] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  struct sigaction handler = {};
  struct sigaction previous_handlers[N_SIGNALS];
  handler.sa_handler = handle_signal;
  for (int k = 0; k < N_SIGNALS; ++k) {
    sigaction(signals[k], &handler, &previous_handlers[k]);
  }
#ifdef __x86_64__
  const unsigned previous_mxcsr = _mm_getcsr();
  _mm_setcsr(previous_mxcsr | 0x8040);  // flush subnormals, as CuPy's -ftz=true does for float32
#endif
  if (sigsetjmp(failure_context, 1)) {
    n_fibers = 0;  // the fibers stopped inside the kernel, so the next launch recreates them
  } else {
    make_random_permutation(block_order, n_blocks);
    for (unsigned block : block_order) {
      blockIdx.x = block;
      std::fill(static_shared[0], static_shared[1], POISON);
      memset(dynamic_shared, POISON, dynamic_bytes);
      run_block();
    }
  }
#ifdef __x86_64__
  _mm_setcsr(previous_mxcsr);
#endif
  for (int k = 0; k < N_SIGNALS; ++k) {
    sigaction(signals[k], &previous_handlers[k], nullptr);
  }
  return error_message[0] ? error_message : nullptr;
}
