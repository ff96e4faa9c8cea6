// The product of rows and a packed weight, in integers.
//
// Each group of 32 inputs of a row is rounded to integers with a scale of its own. Each result is
// then summed in one order, so a row's bits depend neither on the rows beside it nor on the
// threads.
#pragma once

#include "dots.h"
#include "foreign.h"
#include "matmul.h"

namespace specfx {

// The totals of each row and vector must stay in registers.
constexpr int kPackedTileRows = std::min((kRegisters - 4) / kVectors, 8);

// Where weights are fetched to. A long lead would crowd the rows out of L1, so it stops at L2.
constexpr int kPackedLocality = kReadAhead > 4096 ? 2 : 3;

// One group of a row's inputs, in int8.
struct Rounded {
  int32_t words[kSteps];
  float scale, sum;
  // Minus the sum of the inputs that go to each of a lane's totals: of each half, and of the whole.
  Total starts[3][kTotalsInLane];
};

// The same in int16. Of each four inputs, one word has the even ones and the next the odd ones.
struct Fine {
  int32_t words[2 * kSteps];
  float scale, sum;
  int32_t start;  // what centres codes of eight bits on zero
};

// Two products of whole bytes overflow a total of 16 bits. To multiply in 16 bits then takes fewer
// instructions than any way around that, and leaves room for finer inputs.
template <class F>
using InputsFor =
    std::conditional_t<F::kBits == 8 && !F::kIsFloat && kTotalsInLane == 2, Fine, Rounded>;

// A group's values in steps of the returned size, of which the largest has `most`.
template <class T>
SPECFX_INLINE float scale_group(Vec (&values)[kGroup / kLanes], float most, const Tensor<T>& x,
                                const T* row, int64_t first) {
  Vec largest{}, invalid{};
  SPECFX_UNROLL
  for (int i = 0; i < kGroup / kLanes; ++i) {
    values[i] = x.at(row, first + i * kLanes);
    largest = max(largest, max(values[i], -values[i]));
    invalid += values[i] - values[i];  // NaN, unless the value is finite
  }
  const float limit = reduce(largest, [](Vec a, Vec b) { return max(a, b); });
  const float inverse = limit > 1e-33f ? most / limit : 0;
  SPECFX_UNROLL
  for (Vec& value : values) value *= inverse;
  return limit / most + sum(invalid);
}

// Adding this constant leaves the nearest integer in the low bits.
SPECFX_INLINE Ints nearest(Vec x) { return (Ints)((Bits)(x + 0x1.8p23f) << 16) >> 16; }

template <size_t... I>
SPECFX_INLINE Vec evens_first(Vec x, std::index_sequence<I...>) {
  return shuffle<(I / 4 * 4 + I % 2 * 2 + I / 2 % 2)...>(x, x);
}

template <class T>
SPECFX_INLINE void round_group(Fine& to, const Tensor<T>& x, const T* row, int64_t first) {
  Vec values[kGroup / kLanes], total{};
  to.scale = scale_group(values, 127 * 256, x, row, first);
  SPECFX_UNROLL
  for (int i = 0; i < kGroup / kLanes; ++i) {
    const Ints codes = nearest(evens_first(values[i], std::make_index_sequence<kLanes>()));
    const Halves narrow = __builtin_convertvector(codes, Halves);
    std::memcpy(to.words + i * kLanes / 2, &narrow, sizeof narrow);
    total += __builtin_convertvector(codes, Vec);
  }
  to.sum = to.scale * sum(total);
  to.start = -128 * int32_t(sum(total));
}

template <class T>
SPECFX_INLINE void round_group(Rounded& to, const Tensor<T>& x, const T* row, int64_t first) {
  Vec values[kGroup / kLanes];
  to.scale = scale_group(values, 127, x, row, first);
  Ints halves[2] = {};
  SPECFX_UNROLL
  for (int i = 0; i < kGroup / kLanes; ++i) {
    const Ints codes = nearest(values[i]);
    store_bytes(reinterpret_cast<int8_t*>(to.words) + i * kLanes, codes);
    halves[2 * i * kLanes / kGroup] += codes;
  }
  int starts[2][kTotalsInLane] = {}, whole = 0;
  SPECFX_UNROLL
  for (int i = 0; i < 2 * kLanes; ++i)
    starts[i / kLanes][i % 4 * kTotalsInLane / 4] -= halves[i / kLanes][i % kLanes];
  SPECFX_UNROLL
  for (int i = 0; i < kTotalsInLane; ++i) {
    to.starts[0][i] = starts[0][i], to.starts[1][i] = starts[1][i];
    whole -= to.starts[2][i] = starts[0][i] + starts[1][i];
  }
  to.sum = to.scale * whole;
}

// Lays rows out as tiles read them: [tile][group][row of the tile].
template <class Inputs, class T, class RowAt>
void round_rows(Inputs* to, const Tensor<T>& x, int64_t rows, RowAt row_at) {
  const int64_t groups = x.size(-1) / kGroup;
  for_row_tiles<kPackedTileRows>(rows, [&](int64_t first, int height) {
    for (int m = 0; m < height; ++m) {
      const T* row = row_at(first + m);
      for (int64_t g = 0; g < groups; ++g)
        round_group(to[first * groups + g * height + m], x, row, g * kGroup);
    }
  });
}

// Adds the totals of one run of inputs to the results, in vector v.
template <bool HasLeast, int M, class Inputs, class Sums>
SPECFX_INLINE void add_scaled(Vec (&results)[M][kVectors], const Inputs* x, Factors factors, int v,
                              Sums sums) {
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m) {
    Vec result = fma(sums(m) * x[m].scale, factors.scale, results[m][v]);
    if (HasLeast) result = fma(factors.least, splat(x[m].sum), result);
    results[m][v] = result;
  }
}

// Adds one pass over a group to the results. A format with a scale for each half of a group takes a
// pass for each. Totals of 16 bits may wrap around, since they start at what centres the codes on
// zero and so end within range.
template <class F, int M, int Pass>
SPECFX_INLINE void add_pass(Vec (&results)[M][kVectors], const Rounded* x, const uint8_t* record,
                            const uint8_t* planes, int group) {
  constexpr bool kByHalf = F::kRun < kGroup, kFlips = F::kBits == 8 && kSignedCodes;
  constexpr int kCount = kByHalf ? kSteps / 2 : kSteps, kFirst = kByHalf ? Pass * kCount : 0;
  constexpr int kExtra = F::kBits == 5 && !F::kZero ? 16 : 0;
  constexpr Total kCentre = kFlips ? 0 : F::kZero + kExtra;
  Totals totals[M][kVectors];
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m) {
    Totals start = (Totals)(Ints{} + read<int32_t>(x[m].starts[kByHalf ? Pass : 2]));
    if (kCentre) start = (Totals)in_register((Vec)start);  // or it is multiplied as a scalar
    SPECFX_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[m][v] = start * kCentre;
  }
  SPECFX_UNROLL
  for (int step = kFirst; step < kFirst + kCount; ++step) {
    Bits codes[kVectors];
    SPECFX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      codes[v] = F::codes(planes, step, v);
      if constexpr (kFlips) codes[v] ^= 0x80808080;
    }
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m) {
      SPECFX_UNROLL
      for (int v = 0; v < kVectors; ++v)
        totals[m][v] = add_products_with(totals[m][v], codes[v], x[m].words[step]);
    }
    asm volatile("" ::: "memory");  // to load a word again is cheaper than to keep it
  }
  SPECFX_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    Factors factors = F::at(record, kByHalf ? 2 * group + Pass : group, v);
    if (kExtra) factors.least = fma(factors.scale, splat(kExtra), factors.least);
    add_scaled<F::kHasLeast>(results, x, factors, v,
                             [&](int m) { return as_floats(totals[m][v]); });
  }
}

// The same for inputs in int16.
template <class F, int M, int>
SPECFX_INLINE void add_pass(Vec (&results)[M][kVectors], const Fine* x, const uint8_t* record,
                            const uint8_t* planes, int group) {
  static_assert(F::kZero == 128 && F::kRun == kGroup);
  Ints totals[M][kVectors];
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m) {
    SPECFX_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[m][v] = Ints{} + x[m].start;
  }
  SPECFX_UNROLL
  for (int word = 0; word < 2 * kSteps; ++word) {
    Shorts codes[kVectors];
    SPECFX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Shorts bytes = (Shorts)F::codes(planes, word / 2, v);
      codes[v] = word % 2 ? bytes >> 8 : bytes & 255;
    }
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m) {
      const Ints inputs = Ints{} + x[m].words[word];
      SPECFX_UNROLL
      for (int v = 0; v < kVectors; ++v)
        totals[m][v] = add_products(totals[m][v], codes[v], inputs);
    }
    asm volatile("" ::: "memory");
  }
  SPECFX_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    add_scaled<F::kHasLeast>(results, x, F::at(record, group, v), v,
                             [&](int m) { return __builtin_convertvector(totals[m][v], Vec); });
  }
}

// The same for codes that are floats, whose range no integer of 16 bits holds.
template <class F, int M>
SPECFX_INLINE void add_floats(Vec (&results)[M][kVectors], const Rounded* x, const uint8_t* record,
                              const uint8_t* codes) {
  float inputs[M][kGroup];
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m) {
    SPECFX_UNROLL
    for (int k = 0; k < kGroup; k += kLanes)
      store(inputs[m] + k, load(reinterpret_cast<const int8_t*>(x[m].words) + k));
  }
  Vec totals[M][kVectors] = {};
  _Pragma("GCC unroll 4") for (int k = 0; k < kGroup; ++k) {
    Vec weights[kVectors];
    SPECFX_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = field<E4M3>(codes, 0, k, v);
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m) {
      const Vec input = in_register(splat(inputs[m][k]));
      SPECFX_UNROLL
      for (int v = 0; v < kVectors; ++v) totals[m][v] = accumulate(input, weights[v], totals[m][v]);
    }
  }
  SPECFX_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Factors factors{F::at(record, 0, v).scale * 256, Vec{}};
    add_scaled<false>(results, x, factors, v, [&](int m) { return totals[m][v]; });
  }
}

// The records of 16 features.
struct Panel {
  const uint8_t* data;
  int64_t records, record_bytes;
};

// One tile of rows against one panel. It prefetches `pace` bytes for each line that it reads.
template <class F, int M>
__attribute__((noinline)) void packed_tile(float* out, int64_t out_stride, const InputsFor<F>* x,
                                           Panel panel, const uint8_t* ahead, int64_t pace) {
  constexpr int kUsual = F::kGroups ? F::kGroups : 1, kShare = F::record_bytes(kUsual) / kUsual;
  constexpr int kLines = ceil_div(kShare, kCacheLine);
  const int64_t groups = F::groups_in(panel.record_bytes);
  const int64_t advance = panel.record_bytes / groups * pace / kCacheLine;
  Vec results[M][kVectors] = {};
  for (const uint8_t* record = panel.data; panel.records--; record += F::record_bytes(groups)) {
    const uint8_t* codes = record + F::header_bytes(groups);
    for (int group = 0; group < groups;
         ++group, x += M, codes += F::kGroupBytes, ahead += advance) {
      SPECFX_UNROLL
      for (int line = 0; line < kLines; ++line)
        __builtin_prefetch(ahead + line * pace, 0, kPackedLocality);
      if constexpr (F::kIsFloat) {
        add_floats<F, M>(results, x, record, codes);
      } else {
        add_pass<F, M, 0>(results, x, record, codes, group);
        if constexpr (F::kRun < kGroup) add_pass<F, M, 1>(results, x, record, codes, group);
      }
    }
  }
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m)
    for (int v = 0; v < kVectors; ++v) store(out + m * out_stride + v * kLanes, results[m][v]);
}

// All rows against one panel. Each tile fetches its share of as many bytes from `ahead` on.
template <class F>
void times_panel(float* out, int64_t out_stride, const void* inputs, int64_t rows, Panel panel,
                 const uint8_t* ahead) {
  const auto* x = static_cast<const InputsFor<F>*>(inputs);
  const int64_t tiles = ceil_div(rows, kPackedTileRows), pace = ceil_div(kCacheLine, tiles);
  const int64_t groups = panel.records * F::groups_in(panel.record_bytes);
  for_row_tiles<kPackedTileRows>(rows, [&](int64_t top, int height) {
    with_constant<kPackedTileRows>(height, [&](auto m) {
      packed_tile<F, m()>(out + top * out_stride, out_stride, x + top * groups, panel, ahead, pace);
    });
    ahead += panel.records * panel.record_bytes / tiles;
  });
}

enum Foreign { SPECFX_FOREIGN };  // counted down from -1, where specfx's formats count up

// A weight of [features, depth]: the operand `weight` of a call, from `offset` bytes on.
struct PackedMatrix {
  const Task* task;
  int weight, factors, format;
  int64_t offset;

  bool takes_fine() const {
    bool is_fine = -1 - format == kWidenRows && std::is_same_v<InputsFor<ByRows::F>, Fine>;
    Formats::with(format, [&](auto f) { is_fine = std::is_same_v<InputsFor<decltype(f)>, Fine>; });
    return is_fine;
  }
};

template <class Source>
void times_foreign(float* out, int64_t out_stride, const void* x, int64_t rows, int64_t groups,
                   const PackedMatrix& w, Range features) {
  using F = typename Source::F;
  const int64_t records = Source::records(*w.task, w.factors),
                bytes = F::record_bytes(groups / records);
  auto* room = reinterpret_cast<uint8_t*>(w.task->workspace.results.floats(records * bytes / 4));
  for (int64_t n = features.begin; n < features.end; n += kFeatures, out += kFeatures) {
    const uint8_t* next = Source::stage(room, *w.task, w.weight, w.factors, n);
    times_panel<F>(out, out_stride, x, rows, {room, records, bytes}, next);
  }
}

// out[m][n] = x[m] . w[features.begin + n]. Writes whole panels. x is as `takes_fine` says.
inline void times_packed(float* out, int64_t out_stride, const void* x, int64_t rows,
                         int64_t groups, const PackedMatrix& w, Range features) {
  if (w.format < 0) {
    const auto times =
        -1 - w.format == kWidenRows ? times_foreign<ByRows> : times_foreign<Int4Pack>;
    return times(out, out_stride, x, rows, groups, w, features);
  }
  const auto bytes = w.task->tensor<uint8_t>(w.weight);
  // One tile reads a little ahead of itself, and several fetch the next panel.
  const int64_t lead = rows <= kPackedTileRows ? kReadAhead : bytes.stride(-3);
  Formats::with(w.format, [&](auto format) {
    for (int64_t n = features.begin; n < features.end; n += kFeatures, out += kFeatures) {
      const uint8_t* data = bytes.data + w.offset + n / kFeatures * bytes.stride(-3);
      const Panel panel{data, bytes.size(-2), bytes.size(-1)};
      times_panel<decltype(format)>(out, out_stride, x, rows, panel, data + lead);
    }
  });
}

}  // namespace specfx
