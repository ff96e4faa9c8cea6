// Activations, casts and arithmetic. Threads split the rows.
#pragma once

#include "call.h"
#include "functions.h"

namespace specfx {

enum class Pointwise { SPECFX_POINTWISE };

// a = kind(a, b), for `count` floats.
template <class T>
void apply(Pointwise kind, float* a, const float* b, int64_t count, const double* constants) {
  const auto each = [&](auto function) {
    for (int64_t i = 0; i < count; i += kLanes) store(a + i, function(load(a + i), load(b + i)));
  };
  switch (kind) {
    case Pointwise::kCast:
      return;
    case Pointwise::kAdd:
      return each([](Vec x, Vec y) { return x + y; });
    case Pointwise::kSub:
      return each([](Vec x, Vec y) { return x - y; });
    case Pointwise::kMul:
      return each([](Vec x, Vec y) { return x * y; });
    case Pointwise::kDiv:
      return each([](Vec x, Vec y) { return x / y; });
    case Pointwise::kNeg:
      return each([](Vec x, Vec) { return -x; });
    case Pointwise::kSquare:
      return each([](Vec x, Vec) { return x * x; });
    case Pointwise::kClamp:
      return each([&](Vec x, Vec) { return clamp(x, constants[0], constants[1]); });
    case Pointwise::kExp:  // over all of a float's range, of which `exp` leaves out the ends
      return each([](Vec x, Vec) { return max(x, -x) > 87.f ? exp(x / 2) * exp(x / 2) : exp(x); });
    case Pointwise::kSigmoid:
      return each([](Vec x, Vec) { return 1.f / (1.f + exp(-x)); });
    case Pointwise::kTanh:
      return each([](Vec x, Vec) { return tanh(x); });
    case Pointwise::kSoftplus:
      return each([](Vec x, Vec) { return softplus(x); });
    case Pointwise::kActivation:
      return each([&](Vec x, Vec) { return activate(Activation(int(constants[0])), x); });
    case Pointwise::kSoftCap:
      return each([](Vec x, Vec y) { return round_to<T>(tanh(round_to<T>(x / y))) * y; });
    case Pointwise::kCos:
      return each([](Vec x, Vec) { return wave<true>(x); });
    case Pointwise::kSin:
      return each([](Vec x, Vec) { return wave<false>(x); });
  }
}

// Operands: out, whose rows may lie apart, then one or two tensors expanded to it. Scalars: the
// kind, and its constants, of which the first stands in for a second tensor.
template <class T>
void pointwise(const Task& task) {
  constexpr int64_t kPiece = 512;
  const auto out = task.tensor<char>(0), left = task.tensor<char>(1), right = task.tensor<char>(2);
  const auto kind = static_cast<Pointwise>(int(task.call.scalars[0]));
  const int64_t width = out.size(-1), pieces = ceil_div(width, kPiece);
  const Range mine = task.share(out.rows() * pieces);
  float a[kPiece], b[kPiece];
  std::fill_n(b, kPiece, task.call.scalars[1]);
  for (int64_t piece = mine.begin; piece < mine.end; ++piece) {
    const int64_t r = piece / pieces, first = piece % pieces * kPiece;
    const int64_t count = std::min(kPiece, width - first);
    task.gather(a, 1, left.row_offset(r) + first * left.stride(-1), count);
    if (right.data) task.gather(b, 2, right.row_offset(r) + first * right.stride(-1), count);
    apply<T>(kind, a, b, count, task.call.scalars + 1);
    task.scatter(0, out.row_offset(r) + first, a, count);
  }
}

// Operands: out, in float32, and integers of its shape.
template <class>
void cast_integers(const Task& task) {
  const auto out = task.tensor<float>(0);
  const auto x = task.tensor<int64_t>(1);
  const Range mine = task.share(out.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    const int64_t* from = x.row(r);
    float* to = out.row(r);
    for (int64_t i = 0; i < out.size(-1); ++i) to[i] = from[i * x.stride(-1)];
  }
}

template <class T>
void activation(const Task& task) {
  const auto out = task.tensor<T>(0), x = task.tensor<T>(1);
  const auto kind = static_cast<Activation>(int(task.call.scalars[0]));
  const int64_t width = x.size(-1), vectors = ceil_div(width, kLanes);
  const Range mine = task.share(x.rows() * vectors);  // a single token's row is shared too
  if (mine.begin == mine.end) return;
  for (int64_t r = mine.begin / vectors; r * vectors < mine.end; ++r) {
    const T* row = x.row(r);
    const int64_t end = std::min(width, (mine.end - r * vectors) * kLanes);
    for (int64_t i = std::max<int64_t>(0, mine.begin - r * vectors) * kLanes; i < end; i += kLanes)
      store(out.data + r * width + i, activate(kind, x.at(row, i)), width - i);
  }
}

}  // namespace specfx
