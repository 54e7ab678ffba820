// Proves the patch of machine code on a GPU. Each half of a warp runs a loop of its own, with its count
// in a uniform register. A stall that let the other half run meanwhile would spoil both counts.
extern "C" __global__ void diverge(unsigned* results, unsigned factor, int rounds) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned value = thread;
  if (thread % 2) {
#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
      __stcg(&results[thread], value);
      value += factor * round;
    }
  } else {
#pragma unroll 1
    for (int round = 0; round < rounds + 3; round++) {
      __stwt(&results[thread], value);
      value -= round;
    }
  }
  const bool is_whole = __activemask() == ~0u;
  const unsigned expected = thread % 2 ? thread + factor * (rounds * (rounds - 1) / 2) : thread - (rounds + 3) * (rounds + 2) / 2;
  // The time differs from the control's result even if that is wrong too.
  results[thread] = is_whole && value == expected ? value : unsigned(clock64());
}
