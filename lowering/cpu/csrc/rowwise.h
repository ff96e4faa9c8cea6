// rms_norm, add_rms_norm and rope. Threads split the rows.
#pragma once

#include <cmath>

#include "call.h"

namespace specfx {

// Scalars: eps, the weight's offset, whether to round before scaling.
template <class T>
void normalise_row(T* out, const Tensor<T>& x, const T* row, const Tensor<T>& weight,
                   const Call& call) {
  const float eps = call.scalars[0], offset = call.scalars[1];
  const bool round_first = call.scalars[2];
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

template <class T>
void rms_norm(const Task& task) {
  const auto out = task.tensor<T>(0), x = task.tensor<T>(1), weight = task.tensor<T>(2);
  const Range mine = task.share(x.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r)
    normalise_row(out.row(r), x, x.row(r), weight, task.call);
}

template <class T>
void add_rms_norm(const Task& task) {
  const auto out = task.tensor<T>(0), total = task.tensor<T>(1);
  const auto x = task.tensor<T>(2), residual = task.tensor<T>(3), weight = task.tensor<T>(4);
  const int64_t width = x.size(-1);
  const Range mine = task.share(x.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    const T *left = x.row(r), *right = residual.row(r);
    T* row = total.row(r);
    for (int64_t i = 0; i < width; i += kLanes)
      store(row + i, x.at(left, i) + residual.at(right, i), width - i);
    normalise_row(out.row(r), total, row, weight, task.call);
  }
}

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

}  // namespace specfx
