// What the worker runs around a burst: it fills inputs, predicts and compares outputs, and loads the
// GPU from the side. None of it is shared with a kernel under test, and none of it is rewritten.
// The structs are mirrored in src/worker/harness.rs, exact.rs, controlled.rs and mapped_capture.rs.
#include "inputs.cuh"
#include "rounding.cuh"

constexpr unsigned POISON = 0x7f7f7f7f;
constexpr int GUARD_BYTES = 1024, SAMPLES = 32;

// A complex element has two `parts`, each of `element_bytes`. Doubles go as F32, with 8 of those.
struct Matrix {
  char* base;
  unsigned dtype, element_bytes, row_major, ld, batch_stride, offset, rows, columns, batches, parts;
};

struct Place {
  unsigned batch, row, column;
};

// Whether element `index` from the base belongs to the matrix, and is not padding or a guard zone.
__device__ bool locate(const Matrix& matrix, long long index, Place& place) {
  if (index < matrix.offset) return false;
  unsigned rest = index - matrix.offset;
  place.batch = matrix.batches > 1 ? rest / matrix.batch_stride : 0;
  rest -= place.batch * matrix.batch_stride;
  const unsigned outer = rest / matrix.ld, inner = rest - outer * matrix.ld;
  place.row = matrix.row_major ? outer : inner;
  place.column = matrix.row_major ? inner : outer;
  return place.batch < matrix.batches && place.row < matrix.rows && place.column < matrix.columns;
}

// The bits of -2, -1, 0, 1 or 2.
__device__ unsigned encode(unsigned dtype, int value) {
  constexpr unsigned ONE[] = {0x3f800000, 0x3c00, 0x3f80, 0x38, 0x3c};
  constexpr unsigned TWO[] = {0x40000000, 0x4000, 0x4000, 0x40, 0x40};
  if (dtype >= I8 || value == 0) return value;
  const unsigned sign = value < 0 ? 2 * TWO[dtype] : 0;
  return sign | (abs(value) == 1 ? ONE[dtype] : TWO[dtype]);
}

__device__ float half_value(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Exact for every result that can be expected, since those are at most 2^22.
__device__ float decode(unsigned dtype, unsigned bits) {
  switch (dtype) {
    case F32: return __uint_as_float(bits);
    case F16: return half_value(bits);
    case BF16: return __uint_as_float(bits << 16);
    // As a half, its exponent has a bias that is 8 too large.
    case E4M3: return (bits & 0x7f) == 0x7f ? half_value(0x7fff) : 256 * half_value((bits & 0x80) << 8 | (bits & 0x7f) << 7);
    case E5M2: return half_value(bits << 8);
    case I8: return static_cast<signed char>(bits);
    default: return static_cast<int>(bits);
  }
}

// A double as the bits of a float. Poison stays poison, and what is no float becomes no whole number.
__device__ unsigned narrow(unsigned long long bits) {
  if (bits == 0x100000001ull * POISON) return POISON;
  const double wide = __longlong_as_double(bits);
  const float value = wide;
  return __float_as_uint(value) | (value != wide);
}

__device__ unsigned poison_of(const Matrix& matrix) { return POISON >> (32 - 8 * min(matrix.element_bytes, 4u)); }

__device__ unsigned load(const Matrix& matrix, long long index) {
  if (matrix.element_bytes == 4) return reinterpret_cast<const unsigned*>(matrix.base)[index];
  if (matrix.element_bytes == 2) return reinterpret_cast<const unsigned short*>(matrix.base)[index];
  if (matrix.element_bytes == 8) return narrow(reinterpret_cast<const unsigned long long*>(matrix.base)[index]);
  return reinterpret_cast<const unsigned char*>(matrix.base)[index];
}

__device__ void store(const Matrix& matrix, long long index, int value) {
  const unsigned bits = encode(matrix.dtype, value);
  if (matrix.element_bytes == 4) reinterpret_cast<unsigned*>(matrix.base)[index] = bits;
  else if (matrix.element_bytes == 2) reinterpret_cast<unsigned short*>(matrix.base)[index] = bits;
  else if (matrix.element_bytes == 8) reinterpret_cast<long long*>(matrix.base)[index] = __double_as_longlong(value);
  else matrix.base[index] = bits;
}

enum Operand { OPERAND_A, OPERAND_B, OPERAND_C, OPERAND_BIAS, OPERAND_A_SCALES, OPERAND_B_SCALES, OPERAND_AUX };

// A scale factor of one byte is an exponent with a bias of 127, and auxiliary bytes are a mask.
__device__ int element(const Inputs& inputs, unsigned operand, bool is_byte, Place at) {
  if (operand == OPERAND_A) return inputs.a_sign(at.batch, at.row) * inputs.a_term(at.row, at.column);
  if (operand == OPERAND_B) return inputs.b_sign(at.batch, at.column) * inputs.b_term(at.row, at.column);
  if (operand <= OPERAND_BIAS) return addend(inputs.seed, at.batch, at.row, operand == OPERAND_C ? at.column : ~0u);
  if (operand == OPERAND_AUX) return aux_element(inputs.seed, is_byte, at.batch, at.row, at.column);
  return scale_factor(inputs.seed, operand - OPERAND_A_SCALES, at.row) + (is_byte ? 126 : 0);
}

// Padding is left as it is, which is poison.
extern "C" __global__ void fill(Matrix matrix, unsigned elements, Inputs inputs, unsigned operand) {
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < elements; i += gridDim.x * blockDim.x) {
    Place at;
    if (!locate(matrix, i, at)) continue;
    const int value = element(inputs, operand, matrix.dtype == I8, at);
    store(matrix, i * matrix.parts, value);
    if (matrix.parts == 2) store(matrix, 2 * i + 1, imaginary(value, at.row, at.column));
  }
}

// One CTA for each class of row and of column. It works from the formulas and not from the buffers,
// so a kernel that damages its inputs is caught too. `dots` starts at zero.
extern "C" __global__ void reference(Inputs inputs, int* dots) {
  int sum = 0;
  for (int i = threadIdx.x; i < inputs.k; i += blockDim.x) sum += inputs.a_term(blockIdx.x, i) * inputs.b_term(i, blockIdx.y);
  sum = __reduce_add_sync(~0u, sum);
  if (threadIdx.x % 32 == 0) atomicAdd(&dots[blockIdx.x * COLUMN_CLASSES + blockIdx.y], sum);
}

struct Expected {
  const int* dots;  // One table for each input set.
  Inputs inputs[2];
  int alpha, beta;
  // Whether each operand differs from one matrix of the batch to the next.
  unsigned a_batched, b_batched, c_batched;
  unsigned bias, relu, in_place, row_scales;
  float slack;
};

struct Sample {
  Place place;
  int expected;
  float got;
  unsigned unwritten;
};

// What was wrong in one launch. It starts at zero, so the least row and column are kept inverted.
struct Tally {
  unsigned wrong, unwritten, out_of_bounds, not_first_row, last_row, not_first_column, last_column, sampled;
  unsigned map[32];
  Sample samples[SAMPLES];
};

struct Summary {
  unsigned long long compared, started_ns, ended_ns;
  unsigned char failed[1024];
};

// What one thread has seen of one launch.
struct Counter {
  Tally& tally;
  unsigned rows, columns;
  unsigned compared, wrong, unwritten, out_of_bounds, not_first_row, last_row, not_first_column, last_column;

  __device__ void count_wrong(const Sample& sample) {
    const Place at = sample.place;
    wrong++, unwritten += sample.unwritten;
    not_first_row = max(not_first_row, ~at.row), last_row = max(last_row, at.row);
    not_first_column = max(not_first_column, ~at.column), last_column = max(last_column, at.column);
    // Reading first keeps a million wrong elements from queueing on the same few words.
    unsigned* cells = &tally.map[32ull * at.row / rows];
    const unsigned cell = 1u << 32ull * at.column / columns;
    if (!(__ldcg(cells) & cell)) atomicOr(cells, cell);
    if (__ldcg(&tally.sampled) < SAMPLES) {
      const unsigned index = atomicAdd(&tally.sampled, 1);
      if (index < SAMPLES) tally.samples[index] = sample;
    }
  }

  __device__ void add_to(Summary* summary, unsigned launch) {
    if (wrong + out_of_bounds) {
      summary->failed[launch] = 1;
      atomicAdd(&tally.wrong, wrong), atomicAdd(&tally.unwritten, unwritten), atomicAdd(&tally.out_of_bounds, out_of_bounds);
      atomicMax(&tally.not_first_row, not_first_row), atomicMax(&tally.last_row, last_row);
      atomicMax(&tally.not_first_column, not_first_column), atomicMax(&tally.last_column, last_column);
    }
    compared = __reduce_add_sync(~0u, compared);
    if (threadIdx.x % 32 == 0) atomicAdd(&summary->compared, compared);
  }
};

// `blockIdx.y` is the launch. It reads the whole of that launch's area: `elements` from the base,
// and the guard zone before it.
extern "C" __global__ void compare(Matrix d, unsigned long long launch_bytes, unsigned elements, Expected expected, Summary* summary,
                                   Tally* tallies) {
  const unsigned launch = blockIdx.y, set = launch % 2, poison = poison_of(d);
  const Inputs inputs = set ? expected.inputs[1] : expected.inputs[0];
  const int* dots = expected.dots + set * ROW_CLASSES * COLUMN_CLASSES;
  Counter counter{tallies[launch], d.rows, d.columns};
  d.base += launch * launch_bytes;
  const long long first = static_cast<long long>(blockIdx.x * blockDim.x + threadIdx.x) - GUARD_BYTES / d.element_bytes;
  for (long long i = first; i < elements; i += gridDim.x * blockDim.x) {
    const unsigned bits = load(d, i);
    Place at;
    if (!locate(d, i, at)) {
      counter.out_of_bounds += bits != poison;
      continue;
    }
    counter.compared++;
    int factor = inputs.a_sign(at.batch * expected.a_batched, at.row) * inputs.b_sign(at.batch * expected.b_batched, at.column);
    if (expected.row_scales) factor *= scale_factor(inputs.seed, 0, at.row) * scale_factor(inputs.seed, 1, at.column);
    const int c = expected.beta || expected.in_place ? addend(inputs.seed, at.batch * expected.c_batched, at.row, at.column) : 0;
    int want = expected.alpha * factor * dots[at.row % ROW_CLASSES * COLUMN_CLASSES + at.column % COLUMN_CLASSES] + expected.beta * c;
    if (expected.bias) want += addend(inputs.seed, 0, at.row, -1);
    if (expected.relu) want = max(want, 0);
    const float got = decode(d.dtype, bits);
    if (got == want || fabsf(got - want) <= expected.slack * (1 + abs(want) / 256.0f)) continue;
    const bool untouched = expected.in_place ? got == c : bits == poison;
    counter.count_wrong({at, want, got, untouched});
  }
  counter.add_to(summary, launch);
}

// As `Likeness` in src/recipe/extras.rs. With neither field set, it is equality.
struct Likeness {
  unsigned mask_bits;
  float typical;

  __device__ bool holds(unsigned dtype, unsigned row, unsigned bits, unsigned control_bits) const {
    if (mask_bits) return 8ull * row >= mask_bits || !((bits ^ control_bits) & ((1u << min(mask_bits - 8 * row, 8u)) - 1));
    const float got = decode(dtype, bits), control = decode(dtype, control_bits);
    if (typical) return got == control || fabsf(got - control) <= (fminf(fabsf(got), fabsf(control)) + typical) / 32;
    return got == control && fabsf(got) <= 1 << 24;
  }
};

// Likewise for an output with no exact reference, of `numbers` from the base. `controls` has one such area for each input set.
extern "C" __global__ void compare_output(Matrix output, char* controls, unsigned long long launch_bytes, long long numbers,
                                          Likeness likeness, Summary* summary, Tally* tallies) {
  const unsigned launch = blockIdx.y, poison = poison_of(output);
  Counter counter{tallies[launch], output.rows, output.columns};
  Matrix control = output;
  control.base = controls + launch % 2 * launch_bytes;
  output.base += launch * launch_bytes;
  const long long first = static_cast<long long>(blockIdx.x * blockDim.x + threadIdx.x) - GUARD_BYTES / output.element_bytes;
  for (long long i = first; i < numbers; i += gridDim.x * blockDim.x) {
    const unsigned bits = load(output, i);
    Place at;
    if (!locate(output, i >> (output.parts - 1), at)) {
      counter.out_of_bounds += bits != poison;
      continue;
    }
    counter.compared++;
    const unsigned control_bits = load(control, i);
    if (likeness.holds(output.dtype, at.row, bits, control_bits)) continue;
    counter.count_wrong({at, __float_as_int(decode(output.dtype, control_bits)), decode(output.dtype, bits), bits == poison});
  }
  counter.add_to(summary, launch);
}

// Likewise for one snapshot of `words` words, which held `before` and must now hold what `control` does.
extern "C" __global__ void compare_with_control(const unsigned* first, unsigned long long launch_bytes, const unsigned* before,
                                                const unsigned* control, unsigned words, unsigned snapshot, Summary* summary,
                                                Tally* tallies) {
  const unsigned launch = blockIdx.y;
  const unsigned* own = first + launch * launch_bytes / 4;
  Counter counter{tallies[launch], 1, words};
  const long long end = (launch_bytes - GUARD_BYTES) / 4;
  for (long long i = static_cast<long long>(blockIdx.x * blockDim.x + threadIdx.x) - GUARD_BYTES / 4; i < end; i += gridDim.x * blockDim.x) {
    const unsigned got = own[i];
    if (i < 0 || i >= words) {
      counter.out_of_bounds += got != POISON;
      continue;
    }
    counter.compared++;
    const Place at{snapshot, 0, static_cast<unsigned>(i)};
    if (got != control[i]) counter.count_wrong({at, static_cast<int>(control[i]), __uint_as_float(got), got == before[i]});
  }
  counter.add_to(summary, launch);
}

// A page of a capture, with its content before and after the program's own launch.
struct Page {
  unsigned* own;
  const unsigned *before, *after;
  unsigned words, region, first_word;
};

extern "C" __global__ void restore_pages(const Page* pages) {
  const Page page = pages[blockIdx.x];
  for (unsigned i = threadIdx.x; i < page.words; i += blockDim.x) page.own[i] = page.before[i];
}

__device__ bool differs_beyond_rounding(const Page& page, float tolerance) {
  __shared__ Spread spreads[2];
  if (threadIdx.x < 2) spreads[threadIdx.x] = {};
  __syncthreads();
  Spread own = {};
  for (unsigned i = threadIdx.x; i < page.words; i += blockDim.x) own.add(page.before[i], page.after[i], page.own[i]);
  atomicMax(&spreads[threadIdx.x % 2].largest, own.largest), atomicMax(&spreads[threadIdx.x % 2].furthest, own.furthest);
  __syncthreads();
  return is_beyond_rounding(spreads[0], spreads[1], tolerance);
}

// A CTA compares one page, and restores it for the next launch. Only pages that should be written count as outputs.
extern "C" __global__ void __launch_bounds__(1024) compare_pages(const Page* pages, unsigned regions, float tolerance, unsigned are_outputs,
                                                                 unsigned launch, Summary* summary, Tally* tallies) {
  const Page page = pages[blockIdx.x];
  bool differs = false;
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < page.words; i += blockDim.x) differs |= page.own[i] != page.after[i];
  if (__syncthreads_or(differs) && (tolerance == 0 || differs_beyond_rounding(page, tolerance))) {
    Counter counter{tallies[launch], regions, ~0u};
    for (unsigned i = threadIdx.x; i < page.words; i += blockDim.x) {
      const unsigned got = page.own[i], expected = page.after[i];
      const Place at{page.region, page.region, page.first_word + i};
      if (got != expected) counter.count_wrong({at, static_cast<int>(expected), __uint_as_float(got), got == page.before[i]});
    }
    counter.add_to(summary, launch);
  }
  if (!are_outputs) return;
  if (threadIdx.x == 0) atomicAdd(&summary->compared, page.words);
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < page.words; i += blockDim.x) page.own[i] = __ldg(&page.before[i]);
}

// One thread for each byte of a guard zone. The launches of a stream share the buffer, so damage is
// put down to the last of the burst.
extern "C" __global__ void check_guards(const unsigned char* buffer, unsigned long long bytes, unsigned launch, Summary* summary,
                                        Tally* tallies) {
  const int damaged = (buffer[-1 - int(threadIdx.x)] != (POISON & 0xff)) + (buffer[bytes + threadIdx.x] != (POISON & 0xff));
  if (damaged) {
    summary->failed[launch] = 1;
    atomicAdd(&tallies[launch].out_of_bounds, damaged);
  }
}

__device__ unsigned long long now_ns() {
  unsigned long long ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

extern "C" __global__ void stamp(unsigned long long* time) { *time = now_ns(); }

// Runs until the burst has ended, and at most `limit_ns` in case the burst waits for its SMs. With no
// buffer it only holds its SM.
extern "C" __global__ void co_run(const volatile Summary* summary, uint4* buffer, unsigned vectors, unsigned limit_ns) {
  const unsigned long long start = now_ns();
  for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; !summary->ended_ns && now_ns() - start < limit_ns;) {
    if (!buffer) __nanosleep(2000);
    for (int i = 0; buffer && i < 16; i++, at += gridDim.x * blockDim.x) __stcg(&buffer[(at + vectors / 2) % vectors], __ldcg(&buffer[at % vectors]));
  }
}
