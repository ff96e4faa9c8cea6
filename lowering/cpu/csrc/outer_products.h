// x @ w.T for many rows, where there are only sixteen registers.
//
// A tile of dot products loads a whole vector of x for every two multiply-adds, which is more than
// the caches deliver. So each panel of w is widened and transposed once, and a tile then needs only
// single values of x. A dot product adds the inputs of each lane apart, and then the lanes in
// pairs. These tiles take one lane's inputs after another and pair them alike, so the bits are the
// same.
#pragma once

#include "matmul.h"

namespace specfx {

// Fewer rows do not repay the transposing.
constexpr bool takes_outer_products(int64_t rows, int64_t depth) {
  return kRegisters < 32 && rows >= kManyRows && depth >= 256;
}

constexpr int kOuterVectors = 2, kOuterPanel = kOuterVectors * kLanes;

template <int Bit, size_t... I>
SPECFX_INLINE void swap_corners(Vec& a, Vec& b, std::index_sequence<I...>) {
  const Vec upper = shuffle<(I & Bit ? (I ^ Bit) + kLanes : I)...>(a, b);
  b = shuffle<(I & Bit ? I + kLanes : I ^ Bit)...>(a, b);
  a = upper;
}

template <int Bit = kLanes / 2>
SPECFX_INLINE void transpose(Vec (&square)[kLanes]) {
  SPECFX_UNROLL
  for (int i = 0; i < kLanes; ++i)
    if (!(i & Bit))
      swap_corners<Bit>(square[i], square[i | Bit], std::make_index_sequence<kLanes>());
  if constexpr (Bit > 1) transpose<Bit / 2>(square);
}

// The floats of one lane's inputs in so many rows. The rest keeps lanes out of each other's cache
// sets, and has room for the last vector that is written.
template <class T>
int64_t lane_floats(int64_t rows, int64_t depth) {
  return round_up(rows * packed_vectors<T>(depth), kCacheLine) + kCacheLine / 4;
}

// Lays rows out as [lane][tile][step][part][row of the tile].
template <class T, class RowAt>
void pack_by_lanes(float* packed, Scratch& scratch, int64_t rows, int64_t depth, int64_t stride,
                   RowAt row_at) {
  const int64_t length = packed_vectors<T>(depth), apart = lane_floats<T>(rows, depth);
  Vec* tile = scratch.vectors(kTileRows * length + kLanes);
  for_row_tiles(rows, [&](int64_t first, int height) {
    pack_rows<T>(tile, height, depth, stride, [&](int64_t m) { return row_at(first + m); }, false);
    for (int64_t i = 0; i < height * length; i += kLanes) {
      Vec square[kLanes];
      std::memcpy(square, tile + i, sizeof square);
      transpose(square);
      SPECFX_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        store(packed + lane * apart + first * length + i, square[lane]);
    }
  });
}

// Lays a panel out as [lane][step][vector][part], with `apart` vectors for each lane.
template <class T>
void transpose_panel(Vec* panel, int64_t apart, const T* w, int64_t w_stride, int64_t count,
                     int64_t depth) {
  using D = Dot<T>;
  for (int v = 0; v < kOuterVectors; ++v) {
    const T* rows[kLanes];
    for (int i = 0; i < kLanes; ++i)
      rows[i] = w + std::min<int64_t>(v * kLanes + i, count - 1) * w_stride;
    Vec* to = panel + v * D::kParts;
    T padded[kLanes][D::kStep] = {};
    for (int64_t k = 0, at = 0; k < depth; k += D::kStep, at += D::kStep) {
      if (k + D::kStep > depth) {
        for (int i = 0; i < kLanes; ++i) {
          std::copy(rows[i] + k, rows[i] + depth, padded[i]);
          rows[i] = padded[i];
        }
        at = 0;
      }
      // Where a lane holds two values, they are transposed together and widened afterwards.
      Vec square[kLanes];
      SPECFX_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = D::kParts > 1 ? read<Vec>(rows[i] + at) : D::part(rows[i] + at, 0);
      transpose(square);
      SPECFX_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const Vec words = square[lane];
        SPECFX_UNROLL
        for (int p = 0; p < D::kParts; ++p)
          to[lane * apart + p] =
              D::kParts > 1 ? D::part(reinterpret_cast<const T*>(&words), p) : words;
      }
      to += kOuterVectors * D::kParts;
    }
  }
}

// One lane's share of a tile. `pending[i]` holds the sums of the 2^i lanes that wait for a partner,
// and this lane completes the first `pairs` of those.
template <class T, int M>
__attribute__((noinline)) void outer_tile(float* out, int64_t out_stride, const float* pending,
                                          int64_t pending_stride, int pairs, const float* x,
                                          const Vec* w, int64_t steps, NextPanel& next) {
  using D = Dot<T>;
  constexpr int V = kOuterVectors;
  Vec total[M][V] = {};
  const char* ahead = next.at;
  for (int64_t step = 0; step < steps; ++step, w += V * D::kParts, ahead += next.bytes_per_line) {
    __builtin_prefetch(ahead, 0, 2);
    __builtin_prefetch(x + 2 * kCacheLine, 0, 3);  // the rows come from L3
    SPECFX_UNROLL
    for (int p = 0; p < D::kParts; ++p, x += M) {
      Vec weights[V];
      SPECFX_UNROLL
      for (int v = 0; v < V; ++v) weights[v] = w[v * D::kParts + p];
      SPECFX_UNROLL
      for (int m = 0; m < M; ++m) {
        const Vec input = splat(x[m]);
        SPECFX_UNROLL
        for (int v = 0; v < V; ++v) total[m][v] = D::add(input, weights[v], total[m][v]);
      }
    }
  }
  next.at = ahead;
  for (; pairs--; pending += pending_stride) {
    SPECFX_UNROLL
    for (int i = 0; i < M * V; ++i) total[i / V][i % V] += load(pending + i * kLanes);
  }
  SPECFX_UNROLL
  for (int i = 0; i < M * V; ++i)
    store(out + i / V * out_stride + i % V * kLanes, total[i / V][i % V]);
}

// As `times_transposed`, for rows that are packed by lanes. Writes up to a multiple of kOuterPanel.
template <class T>
void outer_products(float* out, int64_t out_stride, Scratch& scratch, const float* packed,
                    int64_t rows, const T* w, int64_t w_stride, int64_t count, int64_t depth) {
  constexpr int kLevels = __builtin_ctz(kLanes);
  const int64_t length = packed_vectors<T>(depth), steps = length / Dot<T>::kParts;
  const int64_t x_apart = lane_floats<T>(rows, depth);
  const int64_t w_apart = lane_floats<T>(kOuterPanel, depth) / kLanes, level = rows * kOuterPanel;
  Vec* panel = scratch.vectors(kLanes * w_apart + kLevels * rows * kOuterVectors);
  float* pending = reinterpret_cast<float*>(panel + kLanes * w_apart);
  const int64_t pace =
      ceil_div(kOuterVectors * Dot<T>::kStep * sizeof(T), ceil_div(rows, kTileRows));
  for (int64_t n = 0; n < count; n += kOuterPanel) {
    transpose_panel(panel, w_apart, w + n * w_stride, w_stride, count - n, depth);
    NextPanel next{reinterpret_cast<const char*>(w + (n + kOuterPanel) * w_stride), pace};
    for (int lane = 0; lane < kLanes; ++lane) {
      const int pairs = __builtin_ctz(lane + 1);
      float* to = pairs == kLevels ? out + n : pending + pairs * level;
      const int64_t to_stride = pairs == kLevels ? out_stride : kOuterPanel;
      for_row_tiles(rows, [&](int64_t first, int height) {
        with_constant(height, [&](auto m) {
          outer_tile<T, m()>(to + first * to_stride, to_stride, pending + first * kOuterPanel,
                             level, pairs, packed + lane * x_apart + first * length,
                             panel + lane * w_apart, steps, next);
        });
      });
    }
  }
}

}  // namespace specfx
