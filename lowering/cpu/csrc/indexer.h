// top_keys, once the step's keys are in the cache.
#pragma once

#include "attention.h"

namespace specfx {

// Operands: query, out, weights, cache, starts, positions.
template <class T>
void top_keys(const Task& task) {
  const Places places(task);
  const auto query = task.tensor<T>(0), cache = task.tensor<T>(3);
  const auto out = task.tensor<int64_t>(1);
  const int64_t heads = query.size(-2), depth = query.size(-1), budget = out.size(-1);
  constexpr int64_t kKeys = 16 * kPanel;  // whose products with all heads stay in the core's cache
  Vec* packed = task.workspace.inputs.vectors(heads * packed_vectors<T>(depth));
  float* products = task.workspace.partial_sums.floats(heads * kKeys);
  float* weights = task.workspace.results.floats(heads);
  auto& ranking = task.workspace.ranking;

  // Later tokens have more keys, so the threads take turns.
  for (int64_t token = task.thread; token < query.size(-3); token += task.threads) {
    places.check(token, cache.size(-2));
    const int64_t count = places.position(token) + 1;
    int64_t* chosen = out.row(token);
    for (int64_t i = 0; i < budget; ++i) chosen[i] = i < count ? i : -1;
    if (count <= budget) continue;

    task.gather(weights, 2, task.tensor<char>(2).offset(0, token), heads);
    pack_rows<T>(packed, heads, depth, query.stride(-1),
                 [&](int64_t head) { return query.row(token * heads + head); });
    ranking.clear();
    for (int64_t first = 0; first < count; first += kKeys) {
      const int64_t length = std::min(kKeys, count - first);
      const T* keys = cache.data + cache.offset(0, places.start(token) + first);
      times_transposed(products, kKeys, packed, heads, keys, cache.stride(-2), length, depth);
      for (int64_t i = 0; i < length; i += kLanes) {
        Vec score{};
        for (int64_t head = 0; head < heads; ++head) {
          const Vec product = load(products + head * kKeys + i);
          score += weights[head] * (product < 0 ? Vec{} : product);
        }
        for (int lane = 0; lane < std::min<int64_t>(kLanes, length - i); ++lane)
          ranking.emplace_back(score[lane] == score[lane] ? -score[lane] : INFINITY,
                               first + i + lane);
      }
    }
    std::nth_element(ranking.begin(), ranking.begin() + budget, ranking.end());
    for (int64_t i = 0; i < budget; ++i) chosen[i] = ranking[i].second;
    std::sort(chosen, chosen + budget);
  }
}

}  // namespace specfx
