// The whole block calls this to copy a result out and raise its flag.
// The bug: the flag waits only for the first warp, so a slow second warp's part is read stale.
__device__ void publish(float4* to, const float4* from, int count, int* flag) {
  if (threadIdx.x < count) {
    to[threadIdx.x] = from[threadIdx.x];
  }
#ifdef FIX
  __syncthreads();
#else
  __syncwarp();
#endif
  if (threadIdx.x == 0) {
    __threadfence();
    atomicExch(flag, 1);
  }
}
