// The product of rows and a packed weight, in integers.
//
// Each group of 32 inputs of a row is rounded to int8 with a scale of its own. Each result is then
// summed in one order, so a row's bits depend neither on the rows beside it nor on the threads.
#pragma once

#include "formats.h"
#include "matmul.h"

namespace specfx {

// Two totals of 16 bits for each row and vector must stay in registers.
constexpr int kPackedTileRows = std::min((kRegisters - 6) / kVectors, 8);

// One group of a row's inputs.
struct Rounded {
  int32_t words[kSteps];
  float scale, sum;
  // Minus the sum of all first pairs of the words and of all second pairs, as two int16: for each
  // half of the group, and for the whole.
  int16_t pairs[3][2];
};

template <class T>
SPECFX_INLINE void round_group(Rounded& to, const Tensor<T>& x, const T* row, int64_t first) {
  Vec values[kGroup / kLanes], largest{}, invalid{};
  for (int i = 0; i < kGroup / kLanes; ++i) {
    values[i] = x.at(row, first + i * kLanes);
    largest = max(largest, max(values[i], -values[i]));
    invalid += values[i] - values[i];  // NaN, unless the value is finite
  }
  const float limit = reduce(largest, [](Vec a, Vec b) { return max(a, b); });
  const float inverse = limit > 1e-35f ? 127 / limit : 0;
  int8_t bytes[kGroup];
  Ints halves[2] = {};
  for (int i = 0; i < kGroup / kLanes; ++i) {
    // Adding this leaves the nearest integer in the low bits.
    const Ints codes = (Ints)((Bits)(values[i] * inverse + 0x1.8p23f) << 24) >> 24;
    store_bytes(bytes + i * kLanes, codes);
    halves[2 * i * kLanes / kGroup] += codes;
  }
  std::memcpy(to.words, bytes, kGroup);
  for (int pair = 0; pair < 2; ++pair) {
    for (int half = 0; half < 2; ++half) {
      int total = 0;
      for (int i = 2 * pair; i < kLanes; i += 4) total -= halves[half][i] + halves[half][i + 1];
      to.pairs[half][pair] = total;
    }
    to.pairs[2][pair] = to.pairs[0][pair] + to.pairs[1][pair];
  }
  to.scale = limit / 127 + sum(invalid);
  to.sum = to.scale * -(to.pairs[2][0] + to.pairs[2][1]);
}

// Lays rows out as tiles read them: [tile][group][row of the tile].
template <class T, class RowAt>
void round_rows(Rounded* to, const Tensor<T>& x, int64_t rows, RowAt row_at) {
  const int64_t groups = x.size(-1) / kGroup;
  for_row_tiles<kPackedTileRows>(rows, [&](int64_t first, int height) {
    for (int m = 0; m < height; ++m) {
      const T* row = row_at(first + m);
      for (int64_t g = 0; g < groups; ++g)
        round_group(to[first * groups + g * height + m], x, row, g * kGroup);
    }
  });
}

// total + the sums of each two neighbouring products of unsigned and signed bytes.
SPECFX_INLINE Shorts add_products(Shorts total, Bits codes, Ints inputs) {
#if defined(__AVX512F__)
  total = (Shorts)_mm512_add_epi16((__m512i)total,
                                   _mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs));
#elif defined(__AVX2__)
  total = (Shorts)_mm256_add_epi16((__m256i)total,
                                   _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs));
#else
  typedef uint16_t Wrapping __attribute__((vector_size(4 * kLanes)));
  const Wrapping w = (Wrapping)codes, odd = (Wrapping)((Shorts)inputs >> 8);
  const Wrapping even = (Wrapping)((Shorts)((Wrapping)inputs << 8) >> 8);
  total = (Shorts)((Wrapping)total + (w & 255) * even + (w >> 8) * odd);
#endif
#if defined(__AVX2__)
  asm("" : "+v"(total));  // or GCC adds in another order, for which it lacks the registers
#endif
  return total;
}

SPECFX_INLINE Vec add_pairs(Shorts totals) {
#if defined(__AVX512F__)
  const Ints sums = (Ints)_mm512_madd_epi16((__m512i)totals, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  const Ints sums = (Ints)_mm256_madd_epi16((__m256i)totals, _mm256_set1_epi16(1));
#else
  const Ints sums = ((Ints)((Bits)totals << 16) >> 16) + ((Ints)totals >> 16);
#endif
  return __builtin_convertvector(sums, Vec);
}

// Adds one pass over a group to the results. Six-bit codes take a pass for each half of the group,
// and eight-bit codes one for each plane. Products add up in 16 bits, where they may wrap around,
// since a total starts at what centres the codes on zero and so ends within range.
template <class F, int M, int Pass>
SPECFX_INLINE void add_pass(Vec (&results)[M][kVectors], const Rounded* x, const uint8_t* record,
                            int group) {
  constexpr bool kByPlane = F::kBits == 8, kByHalf = F::kRun < kGroup;
  constexpr int kCount = kByHalf ? kSteps / 2 : kSteps, kFirst = kByHalf ? Pass * kCount : 0;
  constexpr int16_t kCentre = kByPlane ? Pass * F::kZero / 16 : F::kBits == 5 ? 16 : F::kZero;
  const uint8_t* planes = F::group(record, group);
  Shorts totals[M][kVectors];
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m) {
    const Shorts pairs = (Shorts)(Ints{} + read<int32_t>(x[m].pairs[kByHalf ? Pass : 2]));
    SPECFX_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[m][v] = pairs * kCentre;
  }
  SPECFX_UNROLL
  for (int step = kFirst; step < kFirst + kCount; ++step) {
    Bits codes[kVectors];
    SPECFX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kByPlane) {
        codes[v] = F::template plane<Pass == 1>(planes, step, v);
      } else {
        codes[v] = F::codes(planes, step, v);
      }
    }
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m) {
      const Ints inputs = Ints{} + x[m].words[step];
      SPECFX_UNROLL
      for (int v = 0; v < kVectors; ++v)
        totals[m][v] = add_products(totals[m][v], codes[v], inputs);
    }
    asm volatile("" ::: "memory");  // to load a word again is cheaper than to keep it
  }
  SPECFX_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    Factors factors = F::at(record, kByHalf ? 2 * group + Pass : group, v);
    if (kByPlane && Pass) factors.scale *= 16;
    if (F::kHasLeast && kCentre) factors.least = fma(factors.scale, splat(kCentre), factors.least);
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m) {
      Vec result = fma(add_pairs(totals[m][v]) * x[m].scale, factors.scale, results[m][v]);
      if (F::kHasLeast) result = fma(factors.least, splat(x[m].sum), result);
      results[m][v] = result;
    }
  }
}

// One tile of rows against one panel. It prefetches `pace` bytes for each line that it reads.
template <class F, int M>
__attribute__((noinline)) void packed_tile(float* out, int64_t out_stride, const Rounded* x,
                                           const uint8_t* record, int64_t records,
                                           const uint8_t* ahead, int64_t pace) {
  Vec results[M][kVectors] = {};
  for (; records--; record += F::kRecordBytes) {
    for (int group = 0; group < F::kGroups; ++group, x += M) {
      constexpr int kShare = F::kRecordBytes / F::kGroups, kLines = ceil_div(kShare, kCacheLine);
      SPECFX_UNROLL
      for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead + line * pace, 0, 3);
      ahead += kShare * pace / kCacheLine;
      add_pass<F, M, 0>(results, x, record, group);
      if constexpr (F::kBits > 5) add_pass<F, M, 1>(results, x, record, group);
    }
  }
  for (int m = 0; m < M; ++m)
    for (int v = 0; v < kVectors; ++v) store(out + m * out_stride + v * kLanes, results[m][v]);
}

// A weight of [features, depth], as panels of records.
struct PackedMatrix {
  const uint8_t* data;
  int64_t panel_bytes, records;
  int format;
};

// out[m][n] = x[m] . w[first + n], for `count` features. Writes whole panels.
inline void times_packed(float* out, int64_t out_stride, const Rounded* x, int64_t rows,
                         const PackedMatrix& w, int64_t first, int64_t count) {
  const int64_t tiles = ceil_div(rows, kPackedTileRows), pace = ceil_div(kCacheLine, tiles);
  Formats::with(w.format, [&](auto format) {
    using F = decltype(format);
    for (int64_t n = 0; n < count; n += kFeatures) {
      const uint8_t* panel = w.data + (first + n) / kFeatures * w.panel_bytes;
      // One tile reads a little ahead of itself. Several each fetch a share of the next panel.
      const uint8_t* ahead = panel + (tiles == 1 ? kReadAhead : w.panel_bytes);
      for_row_tiles<kPackedTileRows>(rows, [&](int64_t top, int height) {
        with_constant<kPackedTileRows>(height, [&](auto m) {
          packed_tile<F, m()>(out + top * out_stride + n, out_stride,
                              x + top * w.records * F::kGroups, panel, w.records, ahead, pace);
        });
        ahead += w.panel_bytes / tiles;
      });
    }
  });
}

}  // namespace specfx
