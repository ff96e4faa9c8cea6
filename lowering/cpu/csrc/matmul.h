// Register tiles for the two matrix products. Both read the right-hand matrix as it is stored.
//
// Each result is accumulated in one order that depends only on the reduction length. Tile shapes,
// blocking and threads do not enter into it, so a row's bits do not depend on the rows beside it.
#pragma once

#include "call.h"

namespace specfx {

constexpr int kTileRows = 6, kManyRows = 10 * kTileRows;
// Bytes, in all streams together; the hardware stops at each page. Tuned on Zen 3 and on Zen 4.
constexpr int kReadAhead = kRegisters < 32 ? 2048 : 8192;

// How many rows of a matrix to fetch ahead: a `block` of them, or more if they are short, as a
// cache's are. In a matrix of few bytes, such as a page, that would miss its start and pass its
// end.
template <class T>
int64_t rows_ahead(int64_t block, int64_t rows, int64_t stride) {
  const int64_t far = std::max(kReadAhead, 4096) / std::max<int64_t>(1, stride * sizeof(T));
  return rows >= 4 * far ? std::max(block, far) : block;
}

// Calls body(std::integral_constant<int, rows>) for a row count known only at run time.
template <int Rows = kTileRows, class Body>
SPECFX_INLINE void with_constant(int rows, Body body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>());
  if constexpr (Rows > 1) with_constant<Rows - 1>(rows, body);
}

// Calls body(first, count) for the fewest tiles of even height: 7 rows are 3 + 4, not 6 + 1.
template <int Rows = kTileRows, class Body>
SPECFX_INLINE void for_row_tiles(int64_t rows, Body body) {
  const int64_t tiles = ceil_div(rows, Rows);
  for (int64_t tile = 0, first = 0; tile < tiles; ++tile) {
    const int64_t next = rows * (tile + 1) / tiles;
    body(first, int(next - first));
    first = next;
  }
}

// How one step of a dot product reads kStep values, as kParts vectors.
template <class T>
struct Dot {
  static constexpr int kStep = kLanes, kParts = 1;
  static SPECFX_INLINE Vec part(const T* from, int) { return load(from); }
  static SPECFX_INLINE Vec add(Vec x, Vec w, Vec total) { return accumulate(x, w, total); }
};

template <>
struct Dot<BF16> {
  static constexpr int kStep = 2 * kLanes;
#if defined(__AVX512BF16__)
  static constexpr int kParts = 1;
  static SPECFX_INLINE Vec part(const BF16* from, int) { return read<Vec>(from); }
  static SPECFX_INLINE Vec add(Vec x, Vec w, Vec total) {
    return _mm512_dpbf16_ps(total, (__m512bh)x, (__m512bh)w);
  }
#else
  // A shift widens the even values and a mask the odd ones, with no shuffle across lanes.
  static constexpr int kParts = 2;
  static SPECFX_INLINE Vec part(const BF16* from, int index) {
    const Bits pairs = read<Bits>(from);
    return (Vec)(index ? pairs & 0xffff0000 : pairs << 16);
  }
  static SPECFX_INLINE Vec add(Vec x, Vec w, Vec total) { return accumulate(x, w, total); }
#endif
};

// Whether one instruction multiplies pairs of values as they are stored.
template <class T>
constexpr bool kMultipliesPairs = Dot<T>::kStep > Dot<T>::kParts* kLanes;

template <class T>
int64_t packed_vectors(int64_t depth) {
  return ceil_div(depth, Dot<T>::kStep) * Dot<T>::kParts;
}

// Long rows outgrow L1, and a tile of two columns would wait for L2 to deliver them. In bf16 they
// are half the size, and AVX2 widens them on ports that the multiply-adds leave idle.
template <class T>
constexpr bool kStreamsNarrowRows = std::is_same_v<T, BF16> && kLanes == 8;

// A product of a few long rows waits on memory, which a core reads up to a third faster as several
// long streams than as one. Rows that stay in bf16 gain from that until they are many.
template <class T>
constexpr bool reads_in_streams(int64_t rows, int64_t depth) {
  constexpr bool kIsNarrow = kStreamsNarrowRows<T> || kMultipliesPairs<T>;
  return (kIsNarrow ? rows < kManyRows : rows <= 2 * kTileRows) && depth >= 256;
}

// Lays rows out as tiles read them: [tile][step][part][row of the tile], zero-padded. Narrow rows
// have no parts. They lie one value further on, so that a mask widens either part from its own
// address.
template <class T, class RowAt>
void pack_rows(Vec* packed, int64_t rows, int64_t depth, int64_t stride, RowAt row_at,
               bool are_narrow) {
  using D = Dot<T>;
  for_row_tiles(rows, [&](int64_t first, int count) {
    for (int m = 0; m < count; ++m) {
      const T* row = row_at(first + m);
      Vec* to = packed + first * packed_vectors<T>(depth) + m;
      for (int64_t k = 0; k < depth; k += D::kStep) {
        const T* from = row + k;
        T gathered[D::kStep];
        if (stride != 1 || k + D::kStep > depth) {
          for (int i = 0; i < D::kStep; ++i)
            gathered[i] = k + i < depth ? row[(k + i) * stride] : T{};
          from = gathered;
        }
        if (are_narrow) {
          std::memcpy(reinterpret_cast<T*>(to) + 1, from, sizeof(Vec));
          to += count;
        } else {
          for (int p = 0; p < D::kParts; ++p, to += count) *to = D::part(from, p);
        }
      }
    }
  });
}

// As `times_transposed` takes them.
template <class T, class RowAt>
void pack_rows(Vec* packed, int64_t rows, int64_t depth, int64_t stride, RowAt row_at) {
  const bool are_narrow = kStreamsNarrowRows<T> && reads_in_streams<T>(rows, depth);
  pack_rows<T>(packed, rows, depth, stride, row_at, are_narrow);
}

// Walks ahead of the tiles through memory that is needed next, so that reading overlaps arithmetic.
struct NextPanel {
  const char* at;
  int64_t bytes_per_line;  // under a full line where several row tiles share the work

  template <class T, int N>
  SPECFX_INLINE void advance(const T* const (&)[N], int64_t) {
    constexpr int kLines = ceil_div(N * Dot<T>::kStep * sizeof(T), kCacheLine);
    SPECFX_UNROLL
    for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(at, 0, 2);
      at += bytes_per_line;
    }
  }
};

// The same through several streams at once, which are `apart` bytes from each other.
struct AlongStreams {
  const char* at;
  int64_t apart, bytes_per_step;

  template <class T, int N>
  SPECFX_INLINE void advance(const T* const (&)[N], int64_t k) {
    if (k * sizeof(T) % kCacheLine) return;
    SPECFX_UNROLL
    for (int n = 0; n < N; ++n) __builtin_prefetch(at + n * apart, 0, 2);
    at += bytes_per_step;
  }
};

// The rows of the right-hand matrix that a tile of M left-hand rows takes at once.
constexpr int tile_width(int rows) { return 4 * rows + 5 <= kRegisters ? 4 : 2; }

// A panel is kPanel rows of the right-hand matrix: one vector of results for each left-hand row.
constexpr int kPanel = kLanes;

// The vectors that a packed row has for each step.
template <class T, class Prefetcher>
constexpr int kRowParts =
    kStreamsNarrowRows<T> && std::is_same_v<Prefetcher, AlongStreams> ? 1 : Dot<T>::kParts;

// total[n] += x * weights[n], for every other value from x[1] on.
template <int N>
SPECFX_INLINE void add_narrow(Vec (&total)[N], const BF16* x, const Vec (&weights)[N]) {
#if defined(__AVX2__)
  // In one piece, or GCC widens the next row early, and spills a total of the tallest tile.
  if constexpr (N == 2) {
    Vec input;
    asm volatile("vandps %3, %4, %2; vfmadd231ps %5, %2, %0; vfmadd231ps %6, %2, %1"
                 : "+x"(total[0]), "+x"(total[1]), "=&x"(input)
                 : "m"(*reinterpret_cast<const char (*)[sizeof(Vec)]>(x)), "x"(Bits{} + 0xffff0000),
                   "x"(weights[0]), "x"(weights[1]));
    return;
  }
#endif
  const Vec input = Dot<BF16>::part(x, 1);
  SPECFX_UNROLL
  for (int n = 0; n < N; ++n) total[n] = accumulate(input, weights[n], total[n]);
}

// sums[m][n] += x[m] * w[n] lane by lane, over `steps` steps.
template <class T, int M, int N, class Prefetcher>
SPECFX_INLINE void dot_tile(Vec* sums, bool fresh, const Vec* x, const T* const* w, int64_t from,
                            int64_t steps, Prefetcher& prefetcher) {
  using D = Dot<T>;
  constexpr int kParts = kRowParts<T, Prefetcher>;
  Vec total[M][N];
  const T* rows[N];
  SPECFX_UNROLL
  for (int n = 0; n < N; ++n) {
    rows[n] = w[n];
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m) total[m][n] = fresh ? Vec{} : sums[m * kPanel + n];
  }
  for (int64_t k = from; k < from + steps * D::kStep; k += D::kStep, x += kParts * M) {
    prefetcher.advance(rows, k);
    SPECFX_UNROLL
    for (int p = 0; p < D::kParts; ++p) {
      Vec weights[N];
      SPECFX_UNROLL
      for (int n = 0; n < N; ++n) weights[n] = D::part(rows[n] + k, p);
      SPECFX_UNROLL
      for (int m = 0; m < M; ++m) {
        if constexpr (kParts < D::kParts) {
          add_narrow(total[m], reinterpret_cast<const T*>(x + m) + p, weights);
        } else {
          const Vec input = in_register(x[p * M + m]);
          SPECFX_UNROLL
          for (int n = 0; n < N; ++n) total[m][n] = D::add(input, weights[n], total[m][n]);
        }
      }
      // To load the weights again for the next part is cheaper than to keep them.
      if constexpr (kParts < D::kParts) asm volatile("" ::: "memory");
    }
  }
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m) {
    SPECFX_UNROLL
    for (int n = 0; n < N; ++n) sums[m * kPanel + n] = total[m][n];
  }
}

// One tile of packed rows against one panel.
template <class T, int M, class Prefetcher>
__attribute__((noinline)) void dot_panel(float* out, int64_t out_stride, const Vec* x,
                                         const T* const* w, int64_t depth, Prefetcher& shared) {
  using D = Dot<T>;
  constexpr int N = tile_width(M), kParts = kRowParts<T, Prefetcher>;
  // A tile reads x faster than L2 delivers it, so it takes x in blocks that stay in L1. Wide tiles
  // have more of that cache to spare. Blocks would break up streams, which costs more.
  constexpr int64_t kBlockBytes = kRegisters < 32 ? 16 << 10 : 24 << 10;
  constexpr bool kInBlocks = std::is_same_v<Prefetcher, NextPanel>;
  constexpr int64_t kBlockSteps =
      kInBlocks ? kBlockBytes / (M * D::kParts * sizeof(Vec)) : INT64_MAX;
  Prefetcher prefetcher = shared;
  Vec sums[M * kPanel];
  const int64_t steps = depth / D::kStep, rest = depth % D::kStep;
  int64_t step = 0;
  do {
    const int64_t block = std::min(kBlockSteps, steps - step);
    for (int n = 0; n < kPanel; n += N) {
      dot_tile<T, M, N>(sums + n, step == 0, x + step * kParts * M, w + n, step * D::kStep, block,
                        prefetcher);
    }
    step += block;
  } while (step < steps);
  for (int n = 0; rest && n < kPanel; ++n) {
    T padded[D::kStep] = {};
    std::memcpy(padded, w[n] + steps * D::kStep, rest * sizeof(T));
    const T* row = padded;
    dot_tile<T, M, 1>(sums + n, false, x + steps * kParts * M, &row, 0, 1, prefetcher);
  }
  for (int m = 0; m < M; ++m) store(out + m * out_stride, sum_each(sums + m * kPanel));
  shared = prefetcher;
}

// Each column of a tile walks through its own run of w's rows.
template <class T>
void times_in_streams(float* out, int64_t out_stride, const Vec* packed, int64_t rows, const T* w,
                      int64_t w_stride, int64_t count, int64_t depth) {
  const int64_t tiles = ceil_div(rows, kTileRows), streams = tile_width(rows / tiles);
  const int64_t each = kPanel / streams, run = ceil_div(count, kPanel) * each;
  const int64_t row_bytes = w_stride * sizeof(T);
  // Each tile fetches its share of a panel, while the first of them already needs all of it.
  const int64_t lead = kReadAhead / streams + each * row_bytes * (tiles - 1) / tiles;
  int64_t firsts[kPanel];  // the rows of w in the first panel
  for (int i = 0; i < kPanel; ++i) firsts[i] = i % streams * run + i / streams;
  for (int64_t n = 0; n < run; n += each) {
    const T* panel[kPanel];
    for (int i = 0; i < kPanel; ++i) panel[i] = w + std::min(firsts[i] + n, count - 1) * w_stride;
    AlongStreams ahead{reinterpret_cast<const char*>(panel[0]) + lead, run * row_bytes,
                       kCacheLine / tiles};
    for_row_tiles(rows, [&](int64_t first, int height) {
      float sums[kTileRows * kPanel];
      with_constant(height, [&](auto m) {
        dot_panel<T, m()>(sums, kPanel, packed + first * packed_vectors<T>(depth), panel, depth,
                          ahead);
      });
      for (int m = 0; m < height; ++m)
        for (int i = 0; i < kPanel; ++i)
          out[(first + m) * out_stride + firsts[i] + n] = sums[m * kPanel + i];
    });
  }
}

// out[m][n] = x[m] . w[n], for `count` rows of w. Writes whole vectors, up to a multiple of kPanel.
template <class T>
void times_transposed(float* out, int64_t out_stride, const Vec* packed, int64_t rows, const T* w,
                      int64_t w_stride, int64_t count, int64_t depth) {
  if (reads_in_streams<T>(rows, depth))
    return times_in_streams(out, out_stride, packed, rows, w, w_stride, count, depth);
  const int64_t tiles = ceil_div(rows, kTileRows), lead = rows_ahead<T>(kPanel, count, w_stride);
  for (int64_t n = 0; n < count; n += kPanel) {
    const T* panel[kPanel];
    for (int i = 0; i < kPanel; ++i) panel[i] = w + std::min(n + i, count - 1) * w_stride;
    NextPanel next{reinterpret_cast<const char*>(w + (n + lead) * w_stride),
                   ceil_div(kCacheLine, tiles)};
    for_row_tiles(rows, [&](int64_t first, int height) {
      with_constant(height, [&](auto m) {
        dot_panel<T, m()>(out + first * out_stride + n, out_stride,
                          packed + first * packed_vectors<T>(depth), panel, depth, next);
      });
    });
  }
}

// out[m][v] += sum over k of x[m][k] * w[k][v], for V vectors of columns (one of `width` if V is
// 1).
template <class T, int M, int V>
__attribute__((noinline)) void axpy_tile(float* out, int64_t out_stride, const float* x,
                                         int64_t x_stride, const T* w, int64_t w_stride,
                                         int64_t depth, int64_t width, int64_t lead) {
  Vec total[M][V];
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m) {
    SPECFX_UNROLL
    for (int v = 0; v < V; ++v) total[m][v] = load(out + m * out_stride + v * kLanes);
  }
  for (int64_t k = 0; k < depth; ++k, w += w_stride) {
    Vec weights[V];
    SPECFX_UNROLL
    for (int v = 0; v < V; ++v) {
      if (v * kLanes * sizeof(T) % kCacheLine == 0)
        __builtin_prefetch(w + lead * w_stride + v * kLanes, 0, 2);
      weights[v] = V == 1 ? load(w, width) : load(w + v * kLanes);
    }
    SPECFX_UNROLL
    for (int m = 0; m < M; ++m) {
      const Vec factor = splat(x[m * x_stride + k]);
      SPECFX_UNROLL
      for (int v = 0; v < V; ++v) total[m][v] = fma(factor, weights[v], total[m][v]);
    }
  }
  SPECFX_UNROLL
  for (int m = 0; m < M; ++m) {
    SPECFX_UNROLL
    for (int v = 0; v < V; ++v) store(out + m * out_stride + v * kLanes, total[m][v]);
  }
}

// out += x @ w, for w of [depth, count]. Writes whole vectors, up to a multiple of kLanes.
// Terms are added one by one, so a sum has the same bits however its depth is cut into calls.
template <class T>
void add_times(float* out, int64_t out_stride, const float* x, int64_t x_stride, int64_t rows,
               const T* w, int64_t w_stride, int64_t count, int64_t depth) {
  constexpr int V = kRegisters / 8;
  // Few rows wait on memory, which prefers few streams; many rows prefer fewer passes over out.
  const int64_t block_depth = rows <= 2 * kTileRows ? 16 : 64;
  const int64_t lead = rows_ahead<T>(block_depth, depth, w_stride);
  for (int64_t k = 0; k < depth; k += block_depth) {
    for (int64_t n = 0; n < count;) {
      const bool wide = n + V * kLanes <= count;
      for_row_tiles(rows, [&](int64_t first, int height) {
        with_constant(height, [&](auto m) {
          (wide ? axpy_tile<T, m(), V>
                : axpy_tile<T, m(), 1>)(out + first * out_stride + n, out_stride,
                                        x + first * x_stride + k, x_stride, w + k * w_stride + n,
                                        w_stride, std::min(block_depth, depth - k), count - n,
                                        lead);
        });
      });
      n += wide ? V * kLanes : kLanes;
    }
  }
}

// out = x @ w.
template <class T>
void times(float* out, int64_t out_stride, const float* x, int64_t x_stride, int64_t rows,
           const T* w, int64_t w_stride, int64_t count, int64_t depth) {
  for (int64_t m = 0; m < rows; ++m)
    std::fill_n(out + m * out_stride, round_up(count, kLanes), 0.f);
  add_times(out, out_stride, x, x_stride, rows, w, w_stride, count, depth);
}

}  // namespace specfx
