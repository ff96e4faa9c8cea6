// One row of logits, in blocks. The best logit of each block lets later passes skip most of them.
#pragma once

#include <cmath>
#include <limits>

#include "call.h"

namespace specfx {

constexpr int kBlock = 128;

typedef double Doubles __attribute__((vector_size(sizeof(Vec))));
constexpr int kDoubles = kLanes / 2;

// e^x for x <= 0, to a unit or two of fp64 rounding, and exactly 1 at 0.
SPECFX_INLINE Doubles exp(Doubles x) {
  typedef uint64_t Integers __attribute__((vector_size(sizeof(Vec))));
  constexpr double kRound = 0x1.8p52;
  const Doubles shifted = x * 1.4426950408889634 + kRound, n = shifted - kRound;
  const Doubles r = x - n * 0x1.62e42fee00000p-1 - n * 0x1.a39ef35793c76p-33, square = r * r;
  // The series' even and odd terms, which do not wait for each other.
  Doubles even = Doubles{} + 1. / 479001600, odd = Doubles{} + 1. / 6227020800;
  SPECFX_UNROLL
  for (double factorial : {3628800., 40320., 720., 24., 2.}) even = even * square + 1 / factorial;
  SPECFX_UNROLL
  for (double factorial : {39916800., 362880., 5040., 120., 6.}) odd = odd * square + 1 / factorial;
  const Doubles series = 1. + (r + square * (even + r * odd));
  return x < -700. ? Doubles{} : series * (Doubles)(((Integers)shifted + 1023) << 52);
}

template <class T>
class Logits {
 public:
  using Value = std::conditional_t<std::is_same_v<T, double>, double, float>;
  static constexpr Value kInfinity = std::numeric_limits<Value>::infinity();

  Logits(const Tensor<T>& tensor, int64_t row, double temperature, Scratch& scratch)
      : size(tensor.size(-1)),
        blocks(ceil_div(size, kBlock)),
        data_(tensor.row(row)),
        stride_(tensor.stride(-1)),
        temperature_(temperature),
        block_bests_(reinterpret_cast<Value*>(scratch.floats(2 * blocks))) {
    Lanes unordered{};
    for (int64_t b = 0; b < blocks; ++b) {
      const Value* values = block(b);
      Lanes highest = read<Lanes>(values);
      SPECFX_UNROLL
      for (int i = 0; i < kBlock; i += kWidth) {
        const Lanes next = read<Lanes>(values + i);
        highest = highest > next ? highest : next;
        unordered = (Lanes)((Bits)unordered | (Bits)(next != next));
      }
      Value& top = block_bests_[b] = highest[0];
      SPECFX_UNROLL
      for (int i = 1; i < kWidth; ++i) top = std::max(top, highest[i]);
      best = std::max(best, top);
    }
    for (int i = 0; i < kWidth; ++i) is_bad |= std::isnan(unordered[i]);
    is_bad |= std::isinf(best) && !has_a_finite_logit();
  }

  const int64_t size, blocks;
  Value best = -kInfinity;
  bool is_bad = false;

  Value best_of(int64_t b) const { return block_bests_[b]; }
  int count_in(int64_t b) const { return std::min<int64_t>(kBlock, size - b * kBlock); }

  // Valid until the next call. Past the end of the row come infinitely low logits.
  SPECFX_INLINE const Value* block(int64_t b) {
    const T* from = data_ + b * kBlock * stride_;
    const int count = count_in(b);
    if constexpr (std::is_same_v<T, Value>) {
      if (stride_ == 1 && count == kBlock) return from;
      for (int i = 0; i < count; ++i) widened_[i] = from[i * stride_];
    } else {
      for (int i = 0; i < count; i += kLanes)
        store(widened_ + i, load(from + i * stride_, count - i, stride_));
    }
    std::fill(widened_ + count, widened_ + kBlock, -kInfinity);
    return widened_;
  }

  // How far a scaled logit lies below the best, for one or for a vector.
  template <class D>
  SPECFX_INLINE D gap(D logit) const {
    return logit == double(best) ? D{} : (double(best) - logit) / temperature_;
  }

  SPECFX_INLINE Doubles gaps_at(const Value* values) const {
    typedef Value Narrow __attribute__((vector_size(kDoubles * sizeof(Value))));
    return gap(__builtin_convertvector(read<Narrow>(values), Doubles));
  }

 private:
  typedef Value Lanes __attribute__((vector_size(sizeof(Vec))));
  static constexpr int kWidth = sizeof(Vec) / sizeof(Value);

  bool has_a_finite_logit() {
    for (int64_t b = 0; b < blocks; ++b) {
      const Value* values = block(b);
      if (std::any_of(values, values + kBlock, [](Value v) { return std::isfinite(v); }))
        return true;
    }
    return false;
  }

  const T* data_;
  const int64_t stride_;
  const double temperature_;
  Value* block_bests_;
  alignas(Vec) Value widened_[kBlock];
};

}  // namespace specfx
