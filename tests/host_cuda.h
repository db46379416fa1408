// What CUDA C has built in, so that a kernel's text compiles for the host unchanged.
#undef _FORTIFY_SOURCE  // which allows no jump to another stack
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C++'s own math.h takes longer to read than a kernel
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)

void* dynamic;  // shared memory
static struct { int x; } blockIdx, blockDim, gridDim, threadIdx;

template <class To, class From> static To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
#define __int_as_float same_bits<float, int>
#define __float_as_int same_bits<int, float>
#define __longlong_as_double same_bits<double, long long>
#define __double_as_longlong same_bits<long long, double>

static int atomicAdd(int* address, int amount) {
  return __atomic_fetch_add(address, amount, __ATOMIC_RELAXED);
}

#define __popc __builtin_popcount

// The threads of a warp take turns, each running as far as its next ballot.
static const int WARP = 32, STACK = 1 << 20;
static char stacks[WARP][STACK];
static jmp_buf scheduler, lanes[WARP];  // far quicker than swapcontext
static unsigned votes, counted;
static int sites[WARP];  // the line of the ballot that each waits at, or 0 once it has returned

static unsigned ballot(bool vote, int line) {
  const int lane = threadIdx.x % WARP;
  votes |= (unsigned)vote << lane;
  sites[lane] = line;
  if (!_setjmp(lanes[lane])) _longjmp(scheduler, 1);
  return counted;
}
#define __ballot_sync(everyone, vote) ballot(vote, __LINE__)
#define __syncwarp() ballot(false, __LINE__)

static void run_thread(void (*kernel)(void**), void** arguments) {
  kernel(arguments);
  ballot(false, 0);
}

// Returns the number of ballots, or -1 if some thread missed one.
static long run_grid(int blocks, int threads, void** arguments, void (*kernel)(void**)) {
  long ballots = 0;
  blockDim.x = threads;
  gridDim.x = blocks;
  for (blockIdx.x = blocks - 1; blockIdx.x >= 0; blockIdx.x--)
    for (int first = 0; first < threads; first += WARP)
      for (bool begun = false; !begun || sites[0]; begun = true) {
        votes = 0;
        for (int lane = 0; lane < WARP; lane++) {
          threadIdx.x = first + lane;
          if (!_setjmp(scheduler)) {
            if (begun) _longjmp(lanes[lane], 1);
            ucontext_t start;
            getcontext(&start);
            start.uc_stack.ss_sp = stacks[lane];
            start.uc_stack.ss_size = STACK;
            start.uc_link = nullptr;
            makecontext(&start, (void (*)())run_thread, 2, kernel, arguments);
            setcontext(&start);
          }
          if (sites[lane] != sites[0]) return -1;
        }
        counted = votes;
        ballots++;
      }
  return ballots;
}
