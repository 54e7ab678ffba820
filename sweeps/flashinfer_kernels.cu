// Calls FlashInfer's norms, samplers, top-k and attention at awkward sizes. It checks nothing, since replays do.
#include <cuda_fp16.h>

// Some of the others use this header and do not include it.
#include <flashinfer/math.cuh>

#include <flashinfer/attention/cascade.cuh>
#include <flashinfer/attention/decode.cuh>
#include <flashinfer/attention/default_decode_params.cuh>
#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>
#include <flashinfer/attention/variants.cuh>
#include <flashinfer/norm.cuh>
#include <flashinfer/sampling.cuh>
#include <flashinfer/topk.cuh>

#include "driver.h"

using namespace flashinfer;

constexpr size_t WORKSPACE_BYTES = 16 << 20;

template <class T>
static T* random_array(size_t count, float low = -1, float high = 1) {
  std::vector<T> values(count);
  for (T& value : values) {
    value = random_between(low, high);
  }
  return to_device(values);
}

static void norms(uint32_t rows, uint32_t width) {
  half *x = random_array<half>(rows * width), *residual = random_array<half>(rows * width);
  half *weight = random_array<half>(width), *out = device_array<half>(rows * width);
  float *gain = random_array<float>(width), *bias = random_array<float>(width);
  CHECK(norm::RMSNorm(x, weight, out, rows, width, width, width));
  CHECK(norm::FusedAddRMSNorm(x, residual, weight, rows, width, width, width));
  CHECK(norm::LayerNorm(x, gain, bias, out, rows, width));
}

static void samplers(uint32_t rows, uint32_t vocabulary) {
  using namespace sampling;
  const size_t count = size_t(rows) * vocabulary;
  float *logits = random_array<float>(count, -4, 4), *probs = device_array<float>(count), *out = device_array<float>(count);
  int *picked = device_array<int>(rows * 50), *none = nullptr;
  bool* valid = device_array<bool>(rows);
  auto* states = device_array<RadixRowState>(256);
  char* workspace = device_array<char>(WORKSPACE_BYTES);
  CHECK(OnlineSoftmax<float>(logits, probs, rows, vocabulary, nullptr, 1, workspace, WORKSPACE_BYTES, false));
  CHECK(SamplingFromLogits<float, int>(logits, picked, none, rows, vocabulary, true, nullptr, 1, nullptr, 0));
  CHECK(SamplingFromProb<float, int>(probs, picked, valid, none, rows, vocabulary, true, nullptr, 1, nullptr, 0));
  CHECK(TopKSamplingFromProb<float, int>(probs, picked, valid, none, nullptr, rows, 50, vocabulary, true, nullptr, 1, nullptr, 0));
  CHECK(TopPSamplingFromProb<float, int>(probs, picked, valid, none, nullptr, rows, .5f, vocabulary, true, nullptr, 1, nullptr, 0));
  CHECK(MinPSamplingFromProb<float, int>(probs, nullptr, picked, valid, none, rows, .1f, vocabulary, true, nullptr, 1, nullptr, 0));
  CHECK(TopKTopPSamplingFromProb<float, int>(probs, none, nullptr, picked, valid, none, rows, 50, .5f, vocabulary, true, nullptr, 1,
                                             nullptr, 0));
  CHECK(TopPRenormProb<float>(probs, out, nullptr, rows, .5f, vocabulary));
  CHECK(RadixTopKMaskLogitsMultiCTA<float, int>(logits, out, none, rows, 50, vocabulary, states));
  CHECK(RadixTopKRenormProbMultiCTA<float, int>(probs, out, none, rows, 50, vocabulary, states));
}

static void attention(uint32_t queries, uint32_t keys) {
  constexpr uint32_t HEADS = 8, KV_HEADS = 2, DIM = 128;
  constexpr auto PLAIN = PosEncodingMode::kNone;
  using Variant = DefaultAttention<false, false, false, false>;
  half *q = random_array<half>(queries * HEADS * DIM), *out = device_array<half>(queries * HEADS * DIM);
  half *k = random_array<half>(keys * KV_HEADS * DIM), *v = random_array<half>(keys * KV_HEADS * DIM);
  half* partial = device_array<half>(WORKSPACE_BYTES);
  SingleDecodeParams<half, half, half> decode(q, k, v, out, nullptr, keys, HEADS, KV_HEADS, QKVLayout::kNHD, DIM, -1, 0, .1f, 1, 1e4);
  CHECK(SingleDecodeWithKVCacheDispatched<DIM, PLAIN, Variant>(decode, partial, nullptr));
  SinglePrefillParams<half, half, half> prefill(q, k, v, nullptr, out, nullptr, nullptr, HEADS, KV_HEADS, queries, keys, HEADS * DIM,
                                                DIM, KV_HEADS * DIM, DIM, DIM, -1, 0, .1f, 1, 1e4);
  CHECK(SinglePrefillWithKVCacheDispatched<DIM, DIM, PLAIN, false, MaskMode::kCausal, false, Variant>(prefill, partial, nullptr));
}

int main() {
  norms(7, 4104);
  norms(130, 776);
  samplers(3, 128256);
  samplers(130, 5003);
  attention(5, 1501);
  attention(131, 257);
  CHECK(cudaDeviceSynchronize());
}
