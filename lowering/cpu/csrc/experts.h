// A mixture's experts, in three calls. A choice is one token's use of one expert, numbered as in
// the ids. Each expert multiplies all the rows that chose it at once, straight from where they lie,
// so its weights are read once for a single token and for a prefill alike.
#pragma once

#include <numeric>

#include "linear.h"

namespace specfx {

// Reading a weight takes about as long as multiplying it by this many rows.
constexpr int64_t kRowsPerRead = 3;

// The ids, as places among the `held` experts from `first` on.
struct Choices {
  Tensor<int64_t> ids;
  int64_t first, held;

  int64_t top_k() const { return ids.size(-1); }

  // -1 for an expert that is not held.
  int64_t expert(int64_t token, int64_t slot) const {
    const int64_t id = ids.data[token * ids.stride(-2) + slot * ids.stride(-1)];
    return id >= first && id < first + held ? id - first : -1;
  }

  template <class Body>
  void for_each_held(Body body) const {
    for (int64_t token = 0; token < ids.size(-2); ++token) {
      for (int64_t slot = 0; slot < top_k(); ++slot) {
        if (const int64_t e = expert(token, slot); e >= 0) body(e, token * top_k() + slot);
      }
    }
  }
};

// Of a call whose operands 2 and 3 are the ids and the experts' weights.
template <class W>
Choices choices_of(const Task& task) {
  const int64_t held = task.tensor<char>(3).size(std::is_same_v<W, Packed> ? -4 : -3);
  return {task.tensor<int64_t>(2), int64_t(task.call.scalars[0]), held};
}

// Calls body(expert, its choices, their count, features) for this thread's part of the work.
// The chosen experts' features lie end to end, and each thread takes a run of equal cost.
template <class Body>
void for_my_experts(const Task& task, const Choices& choices, int64_t features, Body body) {
  // Every thread sorts for itself, which costs less than a barrier.
  std::vector<int64_t>&starts = task.workspace.starts, &sorted = task.workspace.choices;
  starts.assign(choices.held + 2, 0);
  choices.for_each_held([&](int64_t expert, int64_t) { ++starts[expert + 2]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  sorted.resize(starts.back());
  choices.for_each_held([&](int64_t expert, int64_t c) { sorted[starts[expert + 1]++] = c; });

  const auto rows = [&](int64_t expert) { return starts[expert + 1] - starts[expert]; };
  const auto panel_cost = [&](int64_t expert) { return std::max(rows(expert), kRowsPerRead); };
  const int64_t panels = ceil_div(features, kFeatures);
  int64_t total = 0;
  for (int64_t e = 0; e < choices.held; ++e) total += rows(e) ? panels * panel_cost(e) : 0;
  const Range mine = task.share(total);

  for (int64_t e = 0, done = 0; e < choices.held && done < mine.end; ++e) {
    if (!rows(e)) continue;
    const auto feature_at = [&](int64_t cost) {
      return std::min(features,
                      ceil_div(std::max<int64_t>(cost - done, 0), panel_cost(e)) * kFeatures);
    };
    body(e, &sorted[starts[e]], rows(e), Range{feature_at(mine.begin), feature_at(mine.end)});
    done += panels * panel_cost(e);
  }
}

enum class Gating { SPECFX_GATINGS };

// Operand 4 may have a bias for each expert.
template <class T>
SPECFX_INLINE Vec biased(const Task& task, Vec projected, int64_t expert, int64_t feature) {
  const auto bias = task.tensor<T>(4);
  return bias.data ? projected + bias.at(bias.row(expert), feature) : projected;
}

// Gates and ups take turns among the lanes, and the even lanes get the results.
template <class T>
SPECFX_INLINE Vec clamped_pairs(Vec pairs, float limit, float sharpness) {
  const Vec ups = mix<0, 1>(pairs, pairs, std::make_index_sequence<kLanes>());
  const Vec gate = round_to<T>(clamp(pairs, -INFINITY, limit));
  const Vec opening = round_to<T>(1.f / (1.f + exp(-round_to<T>(gate * sharpness))));
  return round_to<T>(round_to<T>(clamp(ups, -limit, limit)) + 1.f) * round_to<T>(gate * opening);
}

// One projection of a row of operand 1 for each choice, by the expert's weight.
// Calls emit(choice, feature, projected, count).
template <class T, class W, class Emit>
void project_choices(const Task& task, int64_t width, int64_t choices_in_row, Emit emit) {
  const auto x = task.tensor<T>(1);
  const Choices choices = choices_of<W>(task);
  for_my_experts(task, choices, width, [&](int64_t e, int64_t* own, int64_t rows, Range features) {
    project_own_rows(
        task.workspace, x, rows, [&](int64_t m) { return x.row(own[m] / choices_in_row); },
        {matrix_of<W>(task, 3, 0, e)}, features,
        [&](int64_t m, int64_t n, Vec* projected, int64_t count) {
          emit(own[m], n, biased<T>(task, projected[0], e, n), count);
        });
  });
}

// Operands: a hidden row for each choice, x, ids, gate_up, its bias.
// Scalars: first expert, activation, gating, limit, sharpness.
template <class T, class W = T>
void experts_up(const Task& task) {
  const auto hidden = task.tensor<T>(0), x = task.tensor<T>(1);
  const Choices choices = choices_of<W>(task);
  const double* scalars = task.call.scalars;
  const auto activation = static_cast<Activation>(int(scalars[1]));
  const auto gating = static_cast<Gating>(int(scalars[2]));
  const int64_t width = hidden.size(-1);
  if (gating != Gating::kHalves) {
    const auto emit = [&](int64_t choice, int64_t n, Vec projected, int64_t count) {
      T *row = hidden.data + choice * width, lanes[kLanes];
      if (gating == Gating::kNone)
        return store(row + n, activate(activation, round_to<T>(projected)), count);
      store(lanes, clamped_pairs<T>(round_to<T>(projected), scalars[3], scalars[4]));
      for (int64_t i = 0; i < std::min<int64_t>(count, kLanes); i += 2) row[(n + i) / 2] = lanes[i];
    };
    return project_choices<T, W>(task, gating == Gating::kNone ? width : 2 * width, choices.top_k(),
                                 emit);
  }
  for_my_experts(task, choices, width, [&](int64_t e, int64_t* own, int64_t rows, Range features) {
    project_own_rows(
        task.workspace, x, rows, [&](int64_t m) { return x.row(own[m] / choices.top_k()); },
        {matrix_of<W>(task, 3, 0, e), matrix_of<W>(task, 3, 0, e, width)}, features,
        [&](int64_t m, int64_t n, Vec* projected, int64_t count) {
          for (int i = 0; i < 2; ++i)
            projected[i] = biased<T>(task, projected[i], e, i * width + n);
          store(hidden.data + own[m] * width + n, gated<T>(activation, projected), count);
        });
  });
}

// Operands: a result for each choice, its hidden row, ids, down, its bias. Scalars: first expert.
template <class T, class W = T>
void experts_down(const Task& task) {
  const auto results = task.tensor<T>(0);
  const int64_t width = results.size(-1);
  project_choices<T, W>(task, width, 1,
                        [&](int64_t choice, int64_t n, Vec projected, int64_t count) {
                          store(results.data + choice * width + n, projected, count);
                        });
}

template <class T>
constexpr auto experts_up_packed = experts_up<T, Packed>;
template <class T>
constexpr auto experts_down_packed = experts_down<T, Packed>;

// Adds each token's results in the order of its choices, whatever other tokens chose.
// Operands: out, a result for each choice, ids, weights. Scalars: first expert, experts held.
template <class T>
void mix_experts(const Task& task) {
  const auto out = task.tensor<T>(0), results = task.tensor<T>(1);
  const double* scalars = task.call.scalars;
  const Choices choices{task.tensor<int64_t>(2), int64_t(scalars[0]), int64_t(scalars[1])};
  const int64_t width = out.size(-1);
  const Range mine = task.share(out.rows());
  float* totals = task.workspace.results.floats(width);
  task.with_tensor(3, [&](auto weights) {
    constexpr bool kRoundsTerms = std::is_same_v<typename decltype(weights)::Element, T>;
    for (int64_t token = mine.begin; token < mine.end; ++token) {
      std::fill_n(totals, round_up(width, kLanes), 0.f);
      for (int64_t slot = 0; slot < choices.top_k(); ++slot) {
        if (choices.expert(token, slot) < 0) continue;
        const float weight = weights.at(weights.row(token), slot, slot + 1)[0];
        const T* row = results.row(token * choices.top_k() + slot);
        for (int64_t n = 0; n < width; n += kLanes) {
          const Vec term = results.at(row, n) * weight;
          store(totals + n, load(totals + n) + (kRoundsTerms ? round_to<T>(term) : term));
        }
      }
      for (int64_t n = 0; n < width; n += kLanes)
        store(out.data + token * width + n, load(totals + n), width - n);
    }
  });
}

}  // namespace specfx
