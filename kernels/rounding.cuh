// Tells the rounding of sums that are added in another order from a wrong result, in memory of an unknown type.
#pragma once

// Of the even or the odd words of a page, each read as a float. That reads the upper number of a pair
// of 16-bit floats well enough, and the odd words are also the upper halves of doubles.
struct Spread {
  // As the bits of floats, which are ordered as those are, with a NaN last.
  unsigned largest, furthest;

  static __host__ __device__ float number(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
  static __host__ __device__ unsigned magnitude(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits & 0x7fffffff; }

  // Words that no launch changed may be another tensor's.
  __host__ __device__ void add(unsigned before, unsigned expected, unsigned got) {
    const unsigned size = expected & 0x7fffffff, gap = got == expected ? 0 : magnitude(number(got) - number(expected));
    if (size >= 0x7f800000 || (expected == before && got == before)) return;
    largest = size > largest ? size : largest, furthest = gap > furthest ? gap : furthest;
  }
};

// It must be so whether the page holds floats or doubles.
__host__ __device__ inline bool is_beyond_rounding(Spread even, Spread odd, float tolerance) {
  const float gap = Spread::number(odd.furthest), largest = Spread::number(even.largest > odd.largest ? even.largest : odd.largest);
  const float either_gap = Spread::number(even.furthest > odd.furthest ? even.furthest : odd.furthest);
  return !(gap <= tolerance * Spread::number(odd.largest)) && !(either_gap <= tolerance * largest);
}
