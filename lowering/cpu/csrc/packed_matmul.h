// The product of rows and a packed weight, in integers.
//
// Each group of 32 inputs of a row is rounded to int8 with a scale of its own. Each result is then
// summed in one order, so a row's bits depend neither on the rows beside it nor on the threads.
#pragma once

#include "dots.h"
#include "foreign.h"
#include "matmul.h"

namespace specfx {

// The totals of each row and vector must stay in registers.
constexpr int kPackedTileRows = std::min((kRegisters - 4) / kVectors, 8);

// One group of a row's inputs.
struct Rounded {
  int32_t words[kSteps];
  float scale, sum;
  // Minus the sum of the inputs that go to each of a lane's totals: of each half, and of the whole.
  Total starts[3][kTotalsInLane];
};

template <class T>
SPECFX_INLINE void round_group(Rounded& to, const Tensor<T>& x, const T* row, int64_t first) {
  Vec values[kGroup / kLanes], largest{}, invalid{};
  SPECFX_UNROLL
  for (int i = 0; i < kGroup / kLanes; ++i) {
    values[i] = x.at(row, first + i * kLanes);
    largest = max(largest, max(values[i], -values[i]));
    invalid += values[i] - values[i];  // NaN, unless the value is finite
  }
  const float limit = reduce(largest, [](Vec a, Vec b) { return max(a, b); });
  const float inverse = limit > 1e-35f ? 127 / limit : 0;
  Ints halves[2] = {};
  SPECFX_UNROLL
  for (int i = 0; i < kGroup / kLanes; ++i) {
    // Adding this leaves the nearest integer in the low bits.
    const Ints codes = (Ints)((Bits)(values[i] * inverse + 0x1.8p23f) << 24) >> 24;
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
  to.scale = limit / 127 + sum(invalid);
  to.sum = to.scale * whole;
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

// Totals of 16 bits take codes of eight bits as two nibbles, one pass for each.
template <class F>
constexpr bool kByNibble = F::kBits == 8 && kTotalsInLane == 2;

// Adds one pass over a group to the results. A format with a scale for each half of a group takes a
// pass for each. Totals of 16 bits may wrap around, since they start at what centres the codes on
// zero and so end within range.
template <class F, int M, int Pass>
SPECFX_INLINE void add_pass(Vec (&results)[M][kVectors], const Rounded* x, const uint8_t* record,
                            const uint8_t* planes, int group) {
  constexpr bool kByHalf = F::kRun < kGroup, kFlips = F::kBits == 8 && kSignedCodes;
  constexpr bool kAddsLeast = F::kHasLeast && (Pass || !kByNibble<F>);
  constexpr int kCount = kByHalf ? kSteps / 2 : kSteps, kFirst = kByHalf ? Pass * kCount : 0;
  constexpr int kExtra = F::kBits == 5 && !F::kZero ? 16 : 0;
  constexpr Total kCentre = kByNibble<F> ? Pass * F::kZero / 16 : kFlips ? 0 : F::kZero + kExtra;
  Totals totals[M][kVectors];
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m) {
    const Totals start = (Totals)(Ints{} + read<int32_t>(x[m].starts[kByHalf ? Pass : 2]));
    SPECFX_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[m][v] = start * kCentre;
  }
  SPECFX_UNROLL
  for (int step = kFirst; step < kFirst + kCount; ++step) {
    Bits codes[kVectors];
    SPECFX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      codes[v] = F::codes(planes, step, v);
      if constexpr (kByNibble<F>) codes[v] = codes[v] >> 4 * Pass & 0x0f0f0f0f;
      if constexpr (kFlips) codes[v] ^= 0x80808080;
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
    if (kByNibble<F> && Pass) factors.scale *= 16;
    if (kExtra) factors.least = fma(factors.scale, splat(kExtra), factors.least);
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m) {
      Vec result = fma(as_floats(totals[m][v]) * x[m].scale, factors.scale, results[m][v]);
      if (kAddsLeast) result = fma(factors.least, splat(x[m].sum), result);
      results[m][v] = result;
    }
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
    const Vec scale = F::at(record, 0, v).scale * 256;
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m)
      results[m][v] = fma(totals[m][v] * x[m].scale, scale, results[m][v]);
  }
}

// The records of 16 features.
struct Panel {
  const uint8_t* data;
  int64_t records, record_bytes;
};

// One tile of rows against one panel. It prefetches `pace` bytes for each line that it reads.
template <class F, int M>
__attribute__((noinline)) void packed_tile(float* out, int64_t out_stride, const Rounded* x,
                                           Panel panel, const uint8_t* ahead, int64_t pace) {
  constexpr int kUsual = F::kGroups ? F::kGroups : 1, kShare = F::record_bytes(kUsual) / kUsual;
  const int64_t groups = F::groups_in(panel.record_bytes);
  const int64_t advance = panel.record_bytes / groups * pace / kCacheLine;
  Vec results[M][kVectors] = {};
  for (const uint8_t* record = panel.data; panel.records--; record += F::record_bytes(groups)) {
    const uint8_t* codes = record + F::header_bytes(groups);
    for (int group = 0; group < groups;
         ++group, x += M, codes += F::kGroupBytes, ahead += advance) {
      SPECFX_UNROLL
      for (int line = 0; line < ceil_div(kShare, kCacheLine); ++line)
        __builtin_prefetch(ahead + line * pace, 0, 3);
      if constexpr (F::kIsFloat) {
        add_floats<F, M>(results, x, record, codes);
      } else {
        add_pass<F, M, 0>(results, x, record, codes, group);
        if constexpr (kByNibble<F> || F::kRun < kGroup)
          add_pass<F, M, 1>(results, x, record, codes, group);
      }
    }
  }
  for (int m = 0; m < M; ++m)
    for (int v = 0; v < kVectors; ++v) store(out + m * out_stride + v * kLanes, results[m][v]);
}

// All rows against one panel. Each tile fetches its share of as many bytes from `ahead` on.
template <class F>
void times_panel(float* out, int64_t out_stride, const Rounded* x, int64_t rows, Panel panel,
                 const uint8_t* ahead) {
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
};

template <class Source>
void times_foreign(float* out, int64_t out_stride, const Rounded* x, int64_t rows, int64_t groups,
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

// out[m][n] = x[m] . w[features.begin + n]. Writes whole panels.
inline void times_packed(float* out, int64_t out_stride, const Rounded* x, int64_t rows,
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
