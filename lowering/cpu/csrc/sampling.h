// filter_logits and sample. Threads take the rows in turn, since rows differ in cost.
#pragma once

#include "cuts.h"

namespace specfx {

// Which of a row's settings is out of range, in the order of RANGES in specfx/ir/sampling.py.
struct BadSetting {
  int index;
};

template <class T>
T value_for_row(const Task& task, int operand, int64_t row) {
  const auto values = task.tensor<T>(operand);
  return values.data[row * values.stride(-1)];
}

// Calls body(row number, logits, their cut) for this thread's rows.
// Operands: logits, the result, temperature, top-k, top-p, min-p.
template <class T, class Body>
void for_cut_rows(const Task& task, const Tensor<T>& logits, bool keeps_ties, bool favours_high_ids,
                  Body body) {
  for (int64_t r = task.thread; r < logits.size(-2); r += task.threads) {
    const double temperature = value_for_row<double>(task, 2, r);
    const int64_t top_k = value_for_row<int64_t>(task, 3, r);
    const double top_p = value_for_row<double>(task, 4, r),
                 min_p = value_for_row<double>(task, 5, r);
    const bool in_range[] = {temperature >= 0 && std::isfinite(temperature), top_k >= -1,
                             top_p >= 0 && top_p <= 1, min_p >= 0 && min_p <= 1};
    for (int i = 0; i < 4; ++i)
      if (!in_range[i]) throw BadSetting{i};

    Logits<T> row(logits, r, std::abs(temperature), task.workspace.inputs);
    Cut<T> cut(row, favours_high_ids);
    if (!row.is_bad) {
      const int64_t k = temperature == 0 ? 1 : top_k;
      if (k > 0 && k < row.size) cut.top_k(k, keeps_ties);
      if (top_p < 1) cut.top_p(top_p);
      const double below = std::isinf(row.best) ? 0 : temperature * std::log(min_p);
      if (min_p > 0) cut.at_least(row.best + below);
    }
    body(r, row, cut);
  }
}

template <class Body>
void with_logits(const Task& task, Body body) {
  if (task.call.operands[0].dtype == kFloat64) return body(task.tensor<double>(0));
  task.with_tensor(0, body);
}

// Scalars: whether top-k keeps ties, whether high ids rank first.
inline void filter_rows(const Task& task) {
  with_logits(task, [&](auto logits) {
    using T = typename decltype(logits)::Element;
    T dropped;
    if constexpr (std::is_same_v<T, double>) {
      dropped = -INFINITY;
    } else {
      store(&dropped, splat(-INFINITY), 1);
    }
    const double* flags = task.call.scalars;
    for_cut_rows(task, logits, flags[0], flags[1], [&](int64_t r, auto& row, auto& cut) {
      const T* from = logits.row(r);
      T* to = task.tensor<T>(1).row(r);
      for (int64_t b = 0; b < row.blocks; ++b) {
        const int64_t first = b * kBlock, end = first + row.count_in(b);
        if (!cut.may_keep_from(b)) {
          std::fill(to + first, to + end, dropped);
          continue;
        }
        const auto* values = row.block(b);
        for (int64_t id = first; id < end; ++id) {
          const T choices[] = {dropped, from[id * logits.stride(-1)]};  // not a branch
          to[id] = choices[cut.keeps(values[id - first], id)];
        }
      }
    });
  });
}

// A race: each token finishes after an exponential wait, divided by its weight. The wait is at
// least its uniform number, so that number's first bits and the block's best weight rule out most
// tokens.
template <class T>
int64_t draw(Logits<T>& row, Cut<T>& cut, const Noise& noise) {
  int64_t winner = row.size;
  double record = INFINITY;  // the logarithm of the winner's time
  const auto run = [&](int64_t b) {
    const auto* logits = row.block(b);
    const double least_gap = row.gap(double(row.best_of(b)));
    const auto limit_now = [&] {
      return uint32_t(std::min(std::exp(record - least_gap) * 0x1p32 + 1, 0x1p32 - 1));
    };
    uint32_t limit = limit_now();
    noise.for_each_below<kBlock>(b * kBlock, limit, [&](int64_t id) {
      const auto logit = logits[id - b * kBlock];
      if (id >= row.size || !cut.keeps(logit, id)) return;
      const double time = row.gap(double(logit)) + std::log(-std::log1p(-noise.uniform(id)));
      if (time < record || (time == record && id < winner))
        record = time, winner = id, limit = limit_now();
    });
  };
  // The best token's block goes first, to set a record that few others can beat.
  int64_t leading = 0;
  while (row.best_of(leading) != row.best) ++leading;
  run(leading);
  for (int64_t b = 0; b < row.blocks; ++b) {
    if (b != leading && cut.may_keep_from(b) && row.best_of(b) > -INFINITY) run(b);
  }
  return winner;
}

// Further operands: seed, position. Scalars: the stream.
inline void sample_rows(const Task& task) {
  with_logits(task, [&](auto logits) {
    for_cut_rows(task, logits, false, false, [&](int64_t r, auto& row, auto& cut) {
      const Noise noise{value_for_row<uint64_t>(task, 6, r), value_for_row<uint64_t>(task, 7, r),
                        uint64_t(task.call.scalars[0])};
      task.tensor<int64_t>(1).data[r] = row.is_bad ? -1 : draw(row, cut, noise);
    });
  });
}

// These look at the dtype themselves, since they take float64 too.
template <class>
constexpr auto filter_logits = filter_rows;
template <class>
constexpr auto sample = sample_rows;

}  // namespace specfx
