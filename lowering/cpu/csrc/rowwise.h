// Norms, RoPE and the embedding. Threads split the rows.
#pragma once

#include <cmath>

#include "formats.h"

namespace specfx {

// Normalises one row of x. The weight is the operand `first`, and a bias may follow it.
template <class T>
using RowNorm = void(T* out, const Tensor<T>& x, const T* row, const Task& task, int first);

// Scalars: eps, the weight's offset, whether to round before scaling.
template <class T>
void rms_norm_row(T* out, const Tensor<T>& x, const T* row, const Task& task, int first) {
  const auto weight = task.tensor<T>(first);
  const float eps = task.call.scalars[0], offset = task.call.scalars[1];
  const bool round_first = task.call.scalars[2];
  const int64_t width = x.size(-1);
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec value = x.at(row, i);
    squares = fma(value, value, squares);
  }
  const float scale = 1.f / std::sqrt(sum(squares) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec value = x.at(row, i) * scale;
    if (weight.data) {
      const Vec factor = weight.at(weight.data, i) + offset;
      value = round_first ? round_to<T>(value) * round_to<T>(factor) : value * factor;
    }
    store(out + i, value, width - i);
  }
}

// Scalars: eps. The mean is taken off before squaring, or a large one would cancel the variance.
template <class T>
void layer_norm_row(T* out, const Tensor<T>& x, const T* row, const Task& task, int first) {
  const auto weight = task.tensor<T>(first), bias = task.tensor<T>(first + 1);
  const int64_t width = x.size(-1);
  Vec total{}, squares{};
  for (int64_t i = 0; i < width; i += kLanes) total += x.at(row, i);
  const float mean = sum(total) / width;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec centred = x.at(row, i) - mean;
    for (int64_t lane = width - i; lane < kLanes; ++lane) centred[lane] = 0;
    squares = fma(centred, centred, squares);
  }
  const float scale = 1.f / std::sqrt(sum(squares) / width + float(task.call.scalars[0]));
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec value = (x.at(row, i) - mean) * scale;
    if (weight.data) value *= weight.at(weight.data, i);
    if (bias.data) value += bias.at(bias.data, i);
    store(out + i, value, width - i);
  }
}

template <class T, RowNorm<T> normalise>
void norm(const Task& task) {
  const auto out = task.tensor<T>(0), x = task.tensor<T>(1);
  const Range mine = task.share(x.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) normalise(out.row(r), x, x.row(r), task, 2);
}

template <class T, RowNorm<T> normalise>
void add_norm(const Task& task) {
  const auto out = task.tensor<T>(0), total = task.tensor<T>(1);
  const auto x = task.tensor<T>(2), residual = task.tensor<T>(3);
  const int64_t width = x.size(-1);
  const Range mine = task.share(x.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    const T *left = x.row(r), *right = residual.row(r);
    T* row = total.row(r);
    for (int64_t i = 0; i < width; i += kLanes)
      store(row + i, x.at(left, i) + residual.at(right, i), width - i);
    normalise(out.row(r), total, row, task, 4);
  }
}

template <class T>
constexpr auto rms_norm = norm<T, rms_norm_row<T>>;
template <class T>
constexpr auto add_rms_norm = add_norm<T, rms_norm_row<T>>;
template <class T>
constexpr auto layer_norm = norm<T, layer_norm_row<T>>;
template <class T>
constexpr auto add_layer_norm = add_norm<T, layer_norm_row<T>>;

// cos and sin arrive expanded to the rows of x.
template <class T>
void rope(const Task& task) {
  const auto out = task.tensor<T>(0), x = task.tensor<T>(1);
  const auto cos = task.tensor<T>(2), sin = task.tensor<T>(3);
  const int64_t turned = cos.size(-1), half = turned / 2;
  const Range mine = task.share(x.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    const T *row = x.row(r), *cosines = cos.row(r), *sines = sin.row(r);
    T* to = out.row(r);
    const auto turn = [&](int64_t i, int64_t end, Vec own, Vec partner) {
      const Vec along = round_to<T>(own * cos.at(cosines, i, end));
      store(to + i, along + round_to<T>(partner * sin.at(sines, i, end)), end - i);
    };
    for (int64_t i = 0; i < half; i += kLanes) {
      const Vec first = x.at(row, i, half), second = x.at(row, half + i, turned);
      turn(i, half, first, -second);
      turn(half + i, turned, second, first);
    }
    for (int64_t i = turned; i < x.size(-1); ++i) to[i] = row[i * x.stride(-1)];
  }
}

// Scalars: the rotated features, and whether the products stay unrounded.
template <class T>
void interleaved_rope(const Task& task) {
  const auto out = task.tensor<T>(0), x = task.tensor<T>(1);
  const auto cos = task.tensor<T>(2), sin = task.tensor<T>(3);
  const int64_t pairs = int64_t(task.call.scalars[0]) / 2, angles_in_pair = cos.size(-1) / pairs;
  const bool widens = task.call.scalars[1];
  const Range mine = task.share(x.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    T* to = out.row(r);
    for (int64_t i = 0; i < pairs; i += kLanes) {
      // The first or the second element of some pairs, of which each has `size` in `from`.
      const auto side = [&](const Tensor<T>& from, int64_t size, int64_t place) {
        const int64_t step = from.stride(-1);
        return load(from.row(r) + (i * size + place * (size - 1)) * step, pairs - i, size * step);
      };
      for (int place : {0, 1}) {
        const Vec along = side(x, 2, place) * side(cos, angles_in_pair, place);
        const Vec partner = place ? side(x, 2, 0) : -side(x, 2, 1);
        const Vec across = partner * side(sin, angles_in_pair, place);
        T turned[kLanes];
        store(turned, widens ? along + across : round_to<T>(along) + round_to<T>(across), kLanes);
        for (int64_t j = i; j < std::min(pairs, i + kLanes); ++j) to[2 * j + place] = turned[j - i];
      }
    }
    for (int64_t i = 2 * pairs; i < x.size(-1); ++i) to[i] = x.row(r)[i * x.stride(-1)];
  }
}

// Of any dtype. What lies beyond x, and the rows that an optional mask marks, become zeros.
// Scalars: the bytes of an element.
template <class T>
void copy_rows(const Task& task) {
  const auto out = task.tensor<char>(0), x = task.tensor<char>(1), mask = task.tensor<char>(2);
  const int64_t bytes = task.call.scalars[0], step = x.stride(-1) * bytes;
  const Range mine = task.share(out.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    const int64_t width = r >= x.rows() || (mask.data && *mask.row(r)) ? 0 : x.size(-1);
    char* to = out.data + out.row_offset(r) * bytes;
    const char* from = width ? x.data + x.row_offset(r) * bytes : to;
    const int64_t run = step == bytes ? width : 1;
    for (int64_t i = 0; i < width; i += run) std::memcpy(to + i * bytes, from + i * step, run * bytes);
    std::memset(to + width * bytes, 0, (out.size(-1) - width) * bytes);
  }
}

struct BadId {};

// The ids arrive as a column. Scalars: whether a negative id counts from the table's end.
template <class T>
void embedding(const Task& task) {
  const auto out = task.tensor<T>(0), table = task.tensor<T>(1);
  const auto ids = task.tensor<int64_t>(2);
  const Range mine = task.share(ids.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    int64_t id = *ids.row(r);
    if (id < 0 && task.call.scalars[0]) id += table.size(-2);
    if (id < 0 || id >= table.size(-2)) throw BadId();
    const T* row = table.data + id * table.stride(-2);
    T* to = out.row(r);
    for (int64_t i = 0; i < table.size(-1); ++i) to[i] = row[i * table.stride(-1)];
  }
}

// The same for a packed table. Scalars: its number of rows, and last its format.
template <class T>
void embedding_packed(const Task& task) {
  const auto out = task.tensor<T>(0);
  const auto table = task.tensor<uint8_t>(1);
  const auto ids = task.tensor<int64_t>(2);
  const int64_t width = out.size(-1);
  const Range mine = task.share(ids.rows());
  float* row = task.workspace.results.floats(width);
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    const int64_t id = *ids.row(r);
    if (id < 0 || id >= task.call.scalars[0]) throw BadId();
    Formats::with(task.call.scalars[kMaxScalars - 1], [&](auto format) {
      const uint8_t* panel = table.data + id / kFeatures * table.stride(-3);
      widen_feature<decltype(format)>(row, panel, table.size(-2), table.size(-1), id % kFeatures);
    });
    for (int64_t i = 0; i < width; i += kLanes) store(out.row(r) + i, load(row + i));
  }
}

}  // namespace specfx
