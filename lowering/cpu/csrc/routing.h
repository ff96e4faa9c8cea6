// moe_route. Threads split the tokens.
#pragma once

#include <cmath>
#include <numeric>

#include "call.h"

namespace specfx {

enum class Scoring { SPECFX_SCORINGS };

using Ranking = std::vector<std::pair<float, int64_t>>;

// Leaves the k best of `values` at the front of `ranking`, best first, with NaN above all.
// 16-bit logits often tie, so this takes the standard algorithms that torch.topk takes on a CPU,
// which pick the same of them.
inline void rank_best(Ranking& ranking, const float* values, int64_t count, int64_t k) {
  ranking.resize(count);
  for (int64_t i = 0; i < count; ++i) ranking[i] = {values[i], i};
  const auto better = [](const auto& a, const auto& b) {
    return a.first > b.first || (std::isnan(a.first) && !std::isnan(b.first));
  };
  const auto first = ranking.begin();
  if (count >= 64 * k) return std::partial_sort(first, first + k, ranking.end(), better);
  std::nth_element(first, first + k - 1, ranking.end(), better);
  std::sort(first, first + k - 1, better);
}

inline void softmax(float* values, int64_t count) {
  const float highest = *std::max_element(values, values + count);
  float total = 0;
  for (int64_t i = 0; i < count; ++i) total += values[i] = std::exp(values[i] - highest);
  for (int64_t i = 0; i < count; ++i) values[i] /= total;
}

// Sinks the merits of all but the `open` groups whose two best experts are best.
inline void close_groups(Ranking& ranking, float* merits, float* spare, int64_t experts,
                         int64_t groups, int64_t open) {
  const int64_t size = experts / groups;
  for (int64_t group = 0; group < groups; ++group) {
    rank_best(ranking, merits + group * size, size, 2);
    spare[group] = ranking[0].first + ranking[1].first;
  }
  rank_best(ranking, spare, groups, open);
  for (int64_t i = open; i < groups; ++i)
    std::fill_n(merits + ranking[i].second * size, size, -INFINITY);
}

// Operands: weights, ids, logits, the bias of the choice.
// Scalars: scoring, groups, open groups, whether to normalise, its epsilon, the scale.
template <class T>
void route(const Task& task) {
  const auto weights = task.tensor<T>(0);
  const auto ids = task.tensor<int64_t>(1);
  const auto bias = task.tensor<float>(3);
  const double* scalars = task.call.scalars;
  const auto scoring = static_cast<Scoring>(int(scalars[0]));
  const int64_t groups = scalars[1], open = scalars[2], top_k = ids.size(-1);
  const int64_t experts = task.tensor<void>(2).size(-1), padded = round_up(experts, kLanes);
  float *scores = task.workspace.results.floats(3 * padded), *merits = scores + padded;
  float* chosen = merits + padded;
  Ranking& ranking = task.workspace.ranking;

  const Range mine = task.share(ids.rows());
  for (int64_t token = mine.begin; token < mine.end; ++token) {
    task.with_tensor(2, [&](auto logits) {
      const auto* row = logits.row(token);
      for (int64_t e = 0; e < experts; e += kLanes) store(scores + e, logits.at(row, e));
    });
    if (scoring == Scoring::kSoftmax) softmax(scores, experts);
    for (int64_t e = 0; e < experts; ++e) {
      if (scoring == Scoring::kSigmoid) scores[e] = 1.f / (1.f + std::exp(-scores[e]));
      merits[e] = bias.data ? scores[e] + bias.data[e * bias.stride(-1)] : scores[e];
    }
    if (open < groups) close_groups(ranking, merits, chosen, experts, groups, open);
    rank_best(ranking, merits, experts, top_k);

    for (int64_t slot = 0; slot < top_k; ++slot)
      chosen[slot] = scores[ids.data[token * top_k + slot] = ranking[slot].second];
    if (scoring == Scoring::kChosenSoftmax) softmax(chosen, top_k);
    const float total =
        scalars[3] ? std::accumulate(chosen, chosen + top_k, 0.f) + float(scalars[4]) : 1.f;
    for (int64_t slot = 0; slot < top_k; slot += kLanes) {
      const Vec weight = load(chosen + slot, top_k - slot) / total * float(scalars[5]);
      store(weights.data + token * top_k + slot, weight, top_k - slot);
    }
  }
}

}  // namespace specfx
