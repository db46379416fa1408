// Each thread writes one long run of memory, at its own pace. Stored one by one, its numbers would
// each take a 32-byte sector's worth of traffic. So they gather in a ring in shared memory, and
// leave as whole sectors, of which two neighbouring threads store a half each.
template <class T, int BYTES> struct alignas(16) Stream {
  enum { RING = BYTES / sizeof(T), SECTOR = 32 / sizeof(T), HALF = SECTOR / 2 };
  struct alignas(16) Half { T numbers[HALF]; };

  T ring[RING];
  long long next;  // the ring has what belongs just before this index of the array,
  int held;        // from the start of a sector on

  __device__ T* slot(T* address) {
    return ring + (unsigned)(unsigned long long)address / sizeof(T) % RING;
  }

  // By one thread alone, when its ring is full or its run ends.
  __device__ __noinline__ void flush(T* array) {
    T* to = array + next - held;
    #pragma unroll 1
    for (; held >= HALF; held -= HALF, to += HALF) *(Half*)to = *(Half*)slot(to);
    #pragma unroll 1
    for (; held; held--, to++) *to = *slot(to);
  }

  __device__ void put(T* array, long long index, T number) {
    if (index != next || held == RING) flush(array);
    next = index + 1;
    if (held || (unsigned)(unsigned long long)(array + index) % 32 == 0) {
      *slot(array + index) = number;
      held++;
    } else {
      array[index] = number;
    }
  }

  // By all threads of a warp together. Their streams lie side by side.
  __device__ void drain(T* array) {
    const int side = threadIdx.x % 2;
    while (__ballot_sync(0xffffffffu, held >= SECTOR)) {
      __syncwarp();
      #pragma unroll 1
      for (int k = 0; k < 2; k++) {
        Stream& owner = this[k - side];
        T* to = array + owner.next - owner.held;
        if (owner.held >= SECTOR) ((Half*)to)[side] = ((Half*)owner.slot(to))[side];
      }
      __syncwarp();
      if (held >= SECTOR) held -= SECTOR;
    }
  }
};
