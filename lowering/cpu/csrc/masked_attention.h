// A model's own cache: the write to its slots, and attention to those that a mask shows.
#pragma once

#include "attention.h"
#include "rowwise.h"

namespace specfx {

// Operands: the new rows, a contiguous cache, and their slots along its last dimension but one.
template <class T>
void write_slots(const Task& task) {
  const auto fresh = task.tensor<T>(0), cache = task.tensor<T>(1);
  const auto slots = task.tensor<int64_t>(2);
  const int64_t tokens = fresh.size(-2), width = fresh.size(-1);
  const Range mine = task.share(fresh.rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    const int64_t slot = slots.data[r % tokens * slots.stride(-1)];
    if (slot < 0 || slot >= cache.size(-2)) throw BadId{};
    T* to = cache.row(r / tokens * cache.size(-2) + slot);
    for (int64_t d = 0; d < width; d += kLanes) store(to + d, fresh.at(fresh.row(r), d), width - d);
  }
}

// Operands: out, query, keys, values, mask. Scalars: as `attend`'s, of which only the scale is set.
template <class T>
void attend_under_mask(const Task& task) {
  const auto out = task.tensor<T>(0), keys = task.tensor<T>(2), values = task.tensor<T>(3);
  const auto mask = task.tensor<bool>(4);
  const int64_t cache_heads = keys.size(-3), group = out.size(-2) / cache_heads;
  const int64_t depth = keys.size(-1), width = values.size(-1);
  const int64_t part = ceil_div(group, ceil_div(task.threads, out.size(-3) * cache_heads));
  std::vector<int64_t>& seen = task.workspace.choices;
  int64_t turn = 0;
  for (int64_t row = 0; row < out.size(-3); ++row) {
    seen.clear();
    for (int64_t slot = 0; slot < keys.size(-2); ++slot)
      if (!mask.data || mask.data[mask.offset(0, row, slot)]) seen.push_back(slot);
    const int64_t count = seen.size();
    for (int64_t head = 0; head < cache_heads; ++head) {
      for (int64_t first = head * group, last = first + group; first < last; first += part) {
        if (turn++ % task.threads != task.thread) continue;
        const Range own{first, std::min(first + part, last)};
        if (!count) {
          std::fill_n(out.row(row * out.size(-2) + first), (own.end - first) * width, T{});
          continue;
        }
        // Padding and a window leave one run of slots, which is read where it lies.
        const auto slots_of = [&](const Tensor<T>& cache, T* room) {
          const T* base = cache.data + row * cache.stride(-4) + head * cache.stride(-3);
          const int64_t stride = cache.stride(-2), size = cache.size(-1);
          if (seen.back() - seen[0] < count) return Slots<T>{base + seen[0] * stride, stride};
          for (int64_t i = 0; i < count; ++i)
            std::copy_n(base + seen[i] * stride, size, room + i * size);
          return Slots<T>{room, size};
        };
        T* room = reinterpret_cast<T*>(task.workspace.gathered.floats(count * (depth + width)));
        attend_block<T>(task, Gathered{count}, {row, row + 1}, own, slots_of(keys, room),
                        slots_of(values, room + count * depth), task.alone());
      }
    }
  }
}

}  // namespace specfx
