// Activations, casts and arithmetic. Threads split the rows.
#pragma once

#include "call.h"
#include "functions.h"

namespace specfx {

enum class Pointwise { SPECFX_POINTWISE };

template <class T>
SPECFX_INLINE Vec apply(Pointwise kind, Vec a, Vec b) {
  switch (kind) {
    case Pointwise::kAdd:
      return a + b;
    case Pointwise::kMul:
      return a * b;
    case Pointwise::kDiv:
      return a / b;
    case Pointwise::kSoftCap:
      return round_to<T>(tanh(round_to<T>(a / b))) * b;
    case Pointwise::kSigmoid:
      return 1.f / (1.f + exp(-a));
    default:
      return a;
  }
}

// Operands: out, then one or two tensors expanded to it. Scalars: the kind, and a constant that
// stands in for a second tensor.
template <class T>
void pointwise(const Task& task) {
  const auto out = task.tensor<T>(0), right = task.tensor<T>(2);
  const auto kind = static_cast<Pointwise>(int(task.call.scalars[0]));
  const Vec constant = splat(task.call.scalars[1]);
  const int64_t width = out.size(-1);
  const Range mine = task.share(out.rows());
  task.with_tensor(1, [&](auto left) {
    for (int64_t r = mine.begin; r < mine.end; ++r) {
      const auto* a = left.row(r);
      const T* b = right.data ? right.row(r) : nullptr;
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec result = apply<T>(kind, left.at(a, i), b ? right.at(b, i) : constant);
        store(out.data + r * width + i, result, width - i);
      }
    }
  });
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
