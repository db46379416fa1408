// What CUDA C has built in, so that a kernel's text compiles for the host unchanged.
#include <math.h>
#include <string.h>

#define __global__
#define __device__ static
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)

static struct { int x; } blockIdx, blockDim, threadIdx;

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
