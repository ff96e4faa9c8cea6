// Attention's softmax, in spans of positions that threads can take apart.
//
// A span starts at a multiple of kSpan, and spans are added up in their order. So a row's bits
// depend neither on the rows beside it nor on the threads.
#pragma once

#include <cfloat>

#include "call.h"
#include "functions.h"

namespace specfx {

constexpr int64_t kSpan = 512;

// The sum of some weights, each of which is e^(its score - peak).
struct Weights {
  float peak, total;

  // The lowest peak is finite, so that the difference of two is no NaN.
  static Weights of_a_sink(float score) {
    return score == -INFINITY ? Weights{-FLT_MAX, 0} : Weights{score, 1};
  }
};

struct ScoreRule {
  float scale, softcap, slope;
  int64_t distance;  // from the first key to the query's last
};

// Turns `count` raw scores into weights, in place. Overwrites up to a vector past the end.
inline Weights exponentiate(float* scores, int64_t count, ScoreRule how) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec score = load(scores + i) * how.scale;
    store(scores + i, how.softcap ? tanh(score / how.softcap) * how.softcap : score);
  }
  if (how.slope)
    for (int32_t i = 0; i < count; ++i) scores[i] -= how.slope * float(int32_t(how.distance) - i);
  store(scores + count, splat(-INFINITY));
  Vec highest = splat(-FLT_MAX), total{};
  for (int64_t i = 0; i < count; i += kLanes) highest = max(highest, load(scores + i));
  const float peak = reduce(highest, [](Vec a, Vec b) { return max(a, b); });
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weight = exp(load(scores + i) - peak);
    store(scores + i, weight);
    total += weight;
  }
  return {peak, sum(total)};
}

// For each of some queries, a weighted sum of values and then its `Weights`.
struct Mixtures {
  int64_t rows, width, stride;
  float* data;

  // The first of `count` that lie one after another.
  Mixtures(Scratch& scratch, int64_t count, int64_t rows, int64_t width)
      : rows(rows),
        width(width),
        stride(round_up(width, kLanes) + kLanes),
        data(scratch.floats(count * rows * stride)) {}

  Mixtures at(float* place) const {
    Mixtures moved = *this;
    moved.data = place;
    return moved;
  }
  Mixtures after(int64_t count) const { return at(row(count * rows)); }

  float* row(int64_t m) const { return data + m * stride; }
  Weights weights(int64_t m) const { return read<Weights>(row(m + 1) - kLanes); }
  void set(int64_t m, Weights own) const { std::memcpy(row(m + 1) - kLanes, &own, sizeof own); }

  // Before any value has been added.
  void start(int64_t m, Weights own) const {
    for (int64_t d = 0; d < width; d += kLanes) store(row(m) + d, Vec{});
    set(m, own);
  }

  void add(const Mixtures& next) const {
    for (int64_t m = 0; m < rows; ++m) {
      const Weights ours = weights(m), theirs = next.weights(m);
      const float peak = std::max(ours.peak, theirs.peak);
      const Vec factors = exp(Vec{ours.peak, theirs.peak} - peak);
      for (int64_t d = 0; d < width; d += kLanes)
        store(row(m) + d, load(row(m) + d) * factors[0] + load(next.row(m) + d) * factors[1]);
      set(m, {peak, ours.total * factors[0] + theirs.total * factors[1]});
    }
  }

  template <class T>
  void store_mean(T* to, int64_t m) const {
    for (int64_t d = 0; d < width; d += kLanes)
      store(to + d, load(row(m) + d) / weights(m).total, width - d);
  }
};

}  // namespace specfx
