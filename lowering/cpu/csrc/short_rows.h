// x @ w.T for many short rows, as in a prompt's attention.
//
// A short dot product spends more on adding up its lanes than on multiplying. So a panel of w is
// transposed once for all rows, and each lane's inputs get a vector of their own. Those are added
// in the pairs in which a dot product adds its lanes, so the bits are the same.
#pragma once

#include "outer_products.h"

namespace specfx {

// Fewer rows do not repay the transposing, and nor do the longer sums of values that are widened.
template <class T>
constexpr bool are_many_and_short(int64_t rows, int64_t depth) {
  return kMultipliesPairs<T> && rows >= 8 && (depth == 64 || depth == 128);
}

constexpr int kShortTileRows = 4;

// The sums of `Count` lanes. Each row and the panel are laid out as [step][lane].
template <class T, int Length, int Count, int M>
SPECFX_INLINE void add_lanes(Vec (&total)[M], const float* x, const Vec* panel) {
  if constexpr (Count > 1) {
    Vec later[M];
    add_lanes<T, Length, Count / 2>(total, x, panel);
    add_lanes<T, Length, Count / 2>(later, x + Count / 2, panel + Count / 2);
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m) total[m] = in_register(total[m] + later[m]);
  } else {
    SPECFX_UNROLL
    for (int i = 0; i < Length; ++i) {
      const Vec weights = in_register(panel[i * kLanes]);
      SPECFX_UNROLL
      for (int m = 0; m < M; ++m) {
        const Vec input = (Vec)(Bits{} + read<uint32_t>(x + (m * Length + i) * kLanes));
        total[m] = Dot<T>::add(input, weights, i ? total[m] : Vec{});
      }
    }
  }
}

// Lays rows out as [row][step], and fills the last tile with copies of the last row.
template <class T, class RowAt>
void pack_short_rows(Vec* packed, int64_t rows, int64_t depth, int64_t stride, RowAt row_at) {
  for (int64_t m = 0; m < round_up(rows, kShortTileRows); ++m)
    pack_rows<T>(packed + m * packed_vectors<T>(depth), 1, depth, stride,
                 [&](int64_t) { return row_at(std::min(m, rows - 1)); });
}

// As `times_transposed`, for rows that are so packed.
template <class T, int Depth>
void times_short_rows(float* out, int64_t out_stride, const Vec* packed, int64_t rows, const T* w,
                      int64_t w_stride, int64_t count) {
  using D = Dot<T>;
  constexpr int kLength = Depth / D::kStep;
  const int64_t lead = rows_ahead<T>(kPanel, count, w_stride);
  for (int64_t n = 0; n < count; n += kPanel) {
    Vec panel[kLength][kLanes];
    for (int at = 0; at < kLength; ++at) {
      SPECFX_UNROLL
      for (int i = 0; i < kPanel; ++i) {
        const T* from = w + std::min(n + i, count - 1) * w_stride + at * D::kStep;
        __builtin_prefetch(from + lead * w_stride, 0, 2);
        panel[at][i] = D::part(from, 0);
      }
      transpose(panel[at]);
    }
    for (int64_t first = 0; first < rows; first += kShortTileRows) {
      Vec total[kShortTileRows];
      add_lanes<T, kLength, kLanes>(total, reinterpret_cast<const float*>(packed + first * kLength),
                                    *panel);
      SPECFX_UNROLL
      for (int m = 0; m < kShortTileRows; ++m)
        if (first + m < rows) store(out + (first + m) * out_stride + n, total[m]);
    }
  }
}

}  // namespace specfx
