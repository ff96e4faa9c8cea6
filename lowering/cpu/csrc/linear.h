// linear and gated_mlp. Threads split the output features, so each weight is read by one of them.
#pragma once

#include "functions.h"
#include "matmul.h"
#include "outer_products.h"
#include "packed_matmul.h"

namespace specfx {

// Each block of rows passes over the weights once.
constexpr int64_t kBlockRows = 20 * kTileRows;

// Each piece of a weight begins with a wait for memory, so small shares are not cut up. In bytes.
constexpr int64_t kLeastPiece = 128 << 10, kLeastShare = 2 << 20;

// A block of rows, in bytes. Dot products read it from the second cache, and outer ones from the
// third.
constexpr int64_t kPackedBytes = 600 << 10, kRoundedBytes = 256 << 10, kOuterBytes = 4 << 20;

// A weight of [features, depth]. One of its strides is 1.
template <class T>
struct Matrix {
  const T* data;
  int64_t feature_stride, depth_stride;
};

// Stands for the type of a weight's elements, where its kernel is told the format at run time.
struct Packed;

template <class W>
using MatrixOf = std::conditional_t<std::is_same_v<W, Packed>, PackedMatrix, Matrix<W>>;

// The weight that is operand `index`, or one of a stack, from the feature `first` on. `place`
// counts a call's packed weights. Its last scalars are their formats, and its last operands their
// factors.
template <class W>
MatrixOf<W> matrix_of(const Task& task, int index, int place, int64_t expert = 0,
                      int64_t first = 0) {
  if constexpr (std::is_same_v<W, Packed>) {
    const auto w = task.tensor<uint8_t>(index);
    const int format = task.call.scalars[kMaxScalars - 1 - place];
    return {&task, index, kMaxOperands - 2 - 2 * place, format,
            expert * w.stride(-4) + first / kFeatures * w.stride(-3)};
  } else {
    const auto w = task.tensor<W>(index);
    return {w.data + expert * w.stride(-3) + first * w.stride(-2), w.stride(-2), w.stride(-1)};
  }
}

// Calls emit(m, n, projected, count) for sums of [weight][row][feature].
template <int Count, class Emit>
SPECFX_INLINE void emit_sums(const float* sums, int64_t stride, Range rows, Range features,
                             Emit& emit) {
  const int64_t height = rows.end - rows.begin, width = features.end - features.begin;
  for (int64_t m = 0; m < height; ++m) {
    for (int64_t j = 0; j < width; j += kLanes) {
      Vec projected[Count];
      for (int i = 0; i < Count; ++i) projected[i] = load(sums + (i * height + m) * stride + j);
      emit(rows.begin + m, features.begin + j, projected, width - j);
    }
  }
}

// The fewest blocks of equal height, of at most `most` rows and whole tiles.
inline int64_t block_height(int64_t rows, int64_t most, int64_t tile) {
  return round_up(ceil_div(rows, ceil_div(rows, most)), tile);
}

// Multiplies `rows` rows of x, each found by row_at(m), by some features of each weight.
// Calls emit(m, n, projected, count): one vector for each weight, of `count` features from n on.
template <class T, int Count, class RowAt, class Emit>
void project_rows(Workspace& workspace, const Tensor<T>& x, int64_t rows, RowAt row_at,
                  const Matrix<T> (&weights)[Count], Claims features, Emit emit) {
  const int64_t depth = x.size(-1), length = packed_vectors<T>(depth);

  // nn.Linear stores [out, in]. GPT-2's Conv1D stores [in, out], and wants long runs of columns.
  bool by_rows = true;
  for (const Matrix<T>& w : weights) by_rows &= w.depth_stride == 1;
  const bool is_outer = by_rows && takes_outer_products(rows, depth);
  const int64_t fitting =
      (is_outer ? kOuterBytes : kPackedBytes) / std::max<int64_t>(1, length * sizeof(Vec));
  const int64_t most_rows = is_outer ? std::clamp(fitting, kBlockRows, 2 * kBlockRows)
                                     : std::clamp<int64_t>(fitting, 6 * kTileRows, kBlockRows);
  const int64_t block_rows = block_height(rows, most_rows, kTileRows);
  const int64_t panel = is_outer ? kOuterPanel : kPanel;
  const bool in_streams = reads_in_streams<T>(std::min(rows, block_rows), depth);
  const int64_t panels = !in_streams ? 4 : rows <= 2 * kTileRows ? 64 : 16;
  const int64_t chunk = by_rows ? panels * panel : rows <= 2 * kTileRows ? 2048 : 256;
  const int64_t share = ceil_div(features.whole.end - features.whole.begin, features.threads);
  const int64_t row_bytes = depth * sizeof(T);
  const bool in_pieces = by_rows && share * row_bytes >= kLeastShare;
  const int64_t least = round_up(in_pieces ? ceil_div(kLeastPiece, row_bytes) : share, panel);
  const int64_t x_stride = by_rows ? length * kLanes : round_up(depth, kLanes) + kLanes;
  // Off a power of two, where rows would share cache sets.
  const int64_t sums_stride = chunk + kLanes;
  float* inputs = workspace.inputs.floats(is_outer ? kLanes * lane_floats<T>(block_rows, depth)
                                                   : block_rows * x_stride);
  float* sums = workspace.partial_sums.floats(Count * block_rows * sums_stride);

  for (int64_t first = 0; first < rows; first += block_rows) {
    const int64_t height = std::min(block_rows, rows - first);
    const auto own_row = [&](int64_t m) { return row_at(first + m); };
    if (is_outer) {
      pack_by_lanes<T>(inputs, workspace.results, height, depth, x.stride(-1), own_row);
    } else if (by_rows) {
      pack_rows<T>(reinterpret_cast<Vec*>(inputs), height, depth, x.stride(-1), own_row);
    } else {
      for (int64_t m = 0; m < height; ++m)
        for (int64_t k = 0; k < depth; k += kLanes)
          store(inputs + m * x_stride + k, x.at(own_row(m), k));
    }
    while (true) {
      const auto [n, end] = features.next(first / block_rows, panel, least, chunk);
      const int64_t width = end - n;
      if (!width) break;
      for (int i = 0; i < Count; ++i) {
        const Matrix<T>& w = weights[i];
        const T* own = w.data + n * w.feature_stride;
        float* to = sums + i * height * sums_stride;
        if (is_outer) {
          outer_products(to, sums_stride, workspace.results, inputs, height, own, w.feature_stride,
                         width, depth);
        } else if (by_rows) {
          times_transposed(to, sums_stride, reinterpret_cast<Vec*>(inputs), height, own,
                           w.feature_stride, width, depth);
        } else {
          times(to, sums_stride, inputs, x_stride, height, w.data + n, w.depth_stride, width,
                depth);
        }
      }
      emit_sums<Count>(sums, sums_stride, {first, first + height}, {n, end}, emit);
    }
  }
}

// The same for packed weights.
template <class T, int Count, class RowAt, class Emit>
void project_rows(Workspace& workspace, const Tensor<T>& x, int64_t rows, RowAt row_at,
                  const PackedMatrix (&weights)[Count], Claims features, Emit emit) {
  const bool fine = weights[0].takes_fine(), differs = weights[Count - 1].takes_fine() != fine;
  const int64_t groups = x.size(-1) / kGroup;
  const int64_t group_bytes = groups * (fine || differs ? sizeof(Fine) : sizeof(Rounded));
  // Every panel reads all rounded rows of a block, so those should stay in the second cache.
  const int64_t most_rows = std::clamp<int64_t>(kRoundedBytes / group_bytes, 16, kBlockRows);
  const int64_t block_rows = block_height(rows, most_rows, kPackedTileRows);
  const int64_t chunk = (rows <= 2 * kPackedTileRows ? 64 : 4) * kFeatures, stride = chunk + kLanes;
  const int64_t share = ceil_div(features.whole.end - features.whole.begin, features.threads);
  const int64_t piece = round_up(ceil_div(kLeastPiece, x.size(-1)), kFeatures);
  const int64_t least = round_up(ceil_div(share, std::max<int64_t>(1, share / piece)), kFeatures);
  const int64_t apart = differs * block_rows * group_bytes / 4;  // two weights' rounded rows
  float* inputs = workspace.inputs.floats(apart + block_rows * group_bytes / 4);
  float* sums = workspace.partial_sums.floats(Count * block_rows * stride);

  for (int64_t first = 0; first < rows; first += block_rows) {
    const int64_t height = std::min(block_rows, rows - first);
    const auto own_row = [&](int64_t m) { return row_at(first + m); };
    for (int i = 0; i <= differs; ++i) {
      if (weights[i].takes_fine()) {
        round_rows(reinterpret_cast<Fine*>(inputs + i * apart), x, height, own_row);
      } else {
        round_rows(reinterpret_cast<Rounded*>(inputs + i * apart), x, height, own_row);
      }
    }
    while (true) {
      const auto [n, end] = features.next(first / block_rows, kFeatures, least, chunk);
      if (n == end) break;
      for (int i = 0; i < Count; ++i)
        times_packed(sums + i * height * stride, stride, inputs + i * apart, height, groups,
                     weights[i], {n, end});
      emit_sums<Count>(sums, stride, {first, first + height}, {n, end}, emit);
    }
  }
}

// The same for features that are one thread's alone.
template <class T, class Weight, int Count, class RowAt, class Emit>
void project_own_rows(Workspace& workspace, const Tensor<T>& x, int64_t rows, RowAt row_at,
                      const Weight (&weights)[Count], Range features, Emit emit) {
  if (features.begin >= features.end) return;
  std::atomic<int64_t> taken{0};
  project_rows(workspace, x, rows, row_at, weights, {features, 1, taken}, emit);
}

// out = finish(x @ weight.T + bias for each of `Count` weights that share a layout).
// Operands: out, x, then a weight and a bias for each projection.
template <class T, class W, int Count, class Finish>
void project(const Task& task, Finish finish) {
  const auto out = task.tensor<T>(0), x = task.tensor<T>(1);
  const int64_t features = out.size(-1);
  MatrixOf<W> weights[Count];
  for (int i = 0; i < Count; ++i) weights[i] = matrix_of<W>(task, 2 + 2 * i, i);
  project_rows(
      task.workspace, x, x.rows(), [&](int64_t m) { return x.row(m); }, weights,
      {{0, features}, task.threads, task.taken},
      [&](int64_t m, int64_t n, Vec* projected, int64_t count) {
        for (int i = 0; i < Count; ++i) {
          const auto bias = task.tensor<T>(3 + 2 * i);
          if (bias.data) projected[i] += bias.at(bias.data, n);
        }
        store(out.data + m * features + n, finish(projected), count);
      });
}

// Operands: out, x, weight. Threads split the heads.
template <class T>
void head_linear(const Task& task) {
  const auto out = task.tensor<T>(0), x = task.tensor<T>(1);
  const Range mine = task.share(x.size(-2));
  for (int64_t head = mine.begin; head < mine.end; ++head) {
    project_own_rows(
        task.workspace, x, x.size(-3), [&](int64_t m) { return x.data + x.offset(m, head); },
        {matrix_of<T>(task, 2, 0, head)}, {0, out.size(-1)},
        [&](int64_t m, int64_t n, Vec* projected, int64_t count) {
          store(out.data + out.offset(m, head, n), projected[0], count);
        });
  }
}

template <class T>
SPECFX_INLINE Vec gated(Activation activation, const Vec* projected) {
  return round_to<T>(activate(activation, round_to<T>(projected[0]))) * round_to<T>(projected[1]);
}

template <class T, class W = T>
void linear(const Task& task) {
  project<T, W, 1>(task, [](const Vec* projected) { return projected[0]; });
}

template <class T, class W = T>
void gated_mlp(const Task& task) {
  const auto activation = static_cast<Activation>(int(task.call.scalars[0]));
  project<T, W, 2>(task, [=](const Vec* projected) { return gated<T>(activation, projected); });
}

template <class T>
constexpr auto linear_packed = linear<T, Packed>;
template <class T>
constexpr auto gated_mlp_packed = gated_mlp<T, Packed>;

}  // namespace specfx
