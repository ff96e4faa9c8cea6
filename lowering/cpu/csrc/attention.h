// cached_attention, as two calls: every key is written before any query reads the cache.
#pragma once

#include <stdexcept>

#include "short_rows.h"
#include "softmax.h"

namespace specfx {

// Where each token of a step sits in the cache. Operands 4 and 5, and the first scalar.
struct Places {
  Tensor<int64_t> starts, positions;
  int64_t ring;

  explicit Places(const Task& task)
      : starts(task.tensor<int64_t>(4)),
        positions(task.tensor<int64_t>(5)),
        ring(task.call.scalars[0] ? int64_t(task.call.scalars[0]) : INT64_MAX) {}

  int64_t start(int64_t token) const { return starts.data[token * starts.stride(-1)]; }
  int64_t position(int64_t token) const { return positions.data[token * positions.stride(-1)]; }
  int64_t end(int64_t token) const { return position(token) + 1; }

  void check(int64_t token, int64_t slots) const {
    const int64_t farthest = std::min(position(token), ring - 1);
    if (start(token) < 0 || farthest < 0 || farthest >= slots - start(token))
      throw std::out_of_range("slot");
  }

  // Calls body(position, slot, count) for the runs of slots that hold a token's `span` of
  // positions.
  template <class Body>
  void for_slots(int64_t token, Range span, Body body) const {
    for (int64_t at = span.begin, count; at < span.end; at += count)
      body(at, start(token) + at % ring, count = std::min(span.end - at, ring - at % ring));
  }
};

// Operands: key, value, key cache, value cache, starts, positions. Scalars: the ring.
template <class T>
void write_cache(const Task& task) {
  const Places places(task);
  const int64_t heads = task.tensor<T>(0).size(-2), slots = task.tensor<T>(2).size(-2);
  const Range mine = task.share(task.tensor<T>(0).rows());
  for (int64_t r = mine.begin; r < mine.end; ++r) {
    places.check(r / heads, slots);
    const int64_t slot = places.start(r / heads) + places.position(r / heads) % places.ring;
    for (int i = 0; i < 2; ++i) {
      const auto fresh = task.tensor<T>(i), cache = task.tensor<T>(2 + i);
      const T* from = fresh.row(r);
      T* to = cache.data + r % heads * cache.stride(-3) + slot * cache.stride(-2);
      for (int64_t d = 0; d < fresh.size(-1); d += kLanes)
        store(to + d, fresh.at(from, d), fresh.size(-1) - d);
    }
  }
}

// Queries that share one pass over a head's keys and values.
constexpr int64_t kBlockQueries = 4 * kTileRows;

// One cache head's keys or values.
template <class T>
struct Slots {
  const T* data;
  int64_t stride;

  const T* at(int64_t slot) const { return data + slot * stride; }

  // Gives score(out, out_stride, slot, count), which multiplies `rows` queries by a run of keys.
  template <class RowIndex>
  auto scorer(const Task& task, int64_t rows, RowIndex row_index) const {
    const auto query = task.tensor<T>(1);
    const int64_t depth = query.size(-1);
    const bool are_short = are_many_and_short<T>(rows, depth);
    Vec* packed = task.workspace.inputs.vectors((rows + kShortTileRows) * packed_vectors<T>(depth));
    const auto row_at = [&](int64_t m) { return query.row(row_index(m)); };
    if (are_short) {
      pack_short_rows<T>(packed, rows, depth, query.stride(-1), row_at);
    } else {
      pack_rows<T>(packed, rows, depth, query.stride(-1), row_at);
    }
    return [=, *this](float* out, int64_t out_stride, int64_t slot, int64_t count) {
      if constexpr (kMultipliesPairs<T>) {
        const auto times = depth == 64 ? times_short_rows<T, 64> : times_short_rows<T, 128>;
        if (are_short) return times(out, out_stride, packed, rows, at(slot), stride, count);
      }
      times_transposed(out, out_stride, packed, rows, at(slot), stride, count, depth);
    };
  }
};

// The places of one token whose keys have been gathered.
struct Gathered {
  int64_t count;

  int64_t position(int64_t) const { return count - 1; }
  int64_t end(int64_t) const { return count; }

  template <class Body>
  void for_slots(int64_t, Range span, Body body) const {
    if (span.begin < span.end) body(span.begin, span.begin, span.end - span.begin);
  }
};

// The positions whose keys a token sees.
template <class Where>
Range visible_to(const Task& task, const Where& places, int64_t token) {
  const int64_t window = task.call.scalars[2], is_chunked = task.call.scalars[4];
  const int64_t position = places.position(token), end = places.end(token);
  if (!window) return {0, end};
  const int64_t begin = is_chunked ? position / window * window : position + 1 - window;
  return {std::max<int64_t>(0, begin), std::min(end, position + window)};
}

// The queries of `tokens`, all of one sequence, in a `part` of the heads that read these slots.
// Each thread of the `crew` calls this, and takes a share of the spans.
template <class T, class Where, class Keys = Slots<T>, class Values = Slots<T>>
void attend_block(const Task& task, const Where& places, Range tokens, Range part, Keys keys,
                  Values values, Range crew) {
  const auto out = task.tensor<T>(0);
  const float scale = task.call.scalars[1], softcap = task.call.scalars[3];
  const int64_t heads = out.size(-2), group = part.end - part.begin;
  const int64_t width = out.size(-1), rows = (tokens.end - tokens.begin) * group;
  const auto row_index = [&](int64_t m) {
    return (tokens.begin + m / group) * heads + part.begin + m % group;
  };
  const auto of_head = [&](int operand, int64_t m, float absent) {
    const auto numbers = task.tensor<char>(operand);
    float own[kLanes] = {absent};
    if (numbers.data) task.gather(own, operand, numbers.offset(0, 0, row_index(m) % heads), 1);
    return *own;
  };

  Range seen = visible_to(task, places, tokens.begin), shared = seen;  // by any token, and by all
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const Range own = visible_to(task, places, token);
    seen = {std::min(seen.begin, own.begin), std::max(seen.end, own.end)};
    shared = {std::max(shared.begin, own.begin), std::min(shared.end, own.end)};
  }
  shared.end = std::max(shared.begin, shared.end);
  const Range spans{seen.begin / kSpan, ceil_div(seen.end, kSpan)};
  const int64_t members = std::clamp<int64_t>(spans.end - spans.begin, 1, crew.end - crew.begin);
  if (task.thread - crew.begin >= members) return;
  const auto spans_of = [&](int64_t member) { return spans.share(member, members); };

  const int64_t stride = kSpan + 2 * kLanes;
  float* scores = task.workspace.partial_sums.floats(rows * stride);
  const auto score = keys.scorer(task, rows, row_index);
  const auto attend_to_span = [&](int64_t span, Mixtures mixed) {
    const Range here = seen.within({span * kSpan, (span + 1) * kSpan});
    places.for_slots(tokens.begin, here, [&](int64_t position, int64_t slot, int64_t length) {
      score(scores + position - here.begin, stride, slot, length);
    });
    for (int64_t m = 0; m < rows; ++m) {
      const Range all = visible_to(task, places, tokens.begin + m / group), own = all.within(here);
      const ScoreRule rule{scale, softcap, of_head(7, m, 0), all.end - 1 - own.begin};
      mixed.start(
          m, exponentiate(scores + m * stride + own.begin - here.begin, own.end - own.begin, rule));
    }
    // A weight of 0 would not hide a NaN, so a token meets no value that it does not see.
    const auto mix = [&](Range some, Range positions) {
      const int64_t m = (some.begin - tokens.begin) * group;
      places.for_slots(
          some.begin, positions.within(here), [&](int64_t at, int64_t slot, int64_t n) {
            add_times(mixed.row(m), mixed.stride, scores + m * stride + at - here.begin, stride,
                      (some.end - some.begin) * group, values.at(slot), values.stride, width, n);
          });
    };
    for (int64_t t = tokens.begin; t < tokens.end; ++t)
      mix({t, t + 1}, visible_to(task, places, t).within({0, shared.begin}));
    mix(tokens, shared);
    for (int64_t t = tokens.begin; t < tokens.end; ++t)
      mix({t, t + 1}, visible_to(task, places, t).within({shared.end, seen.end}));
  };

  const Range mine = spans_of(task.thread - crew.begin);
  const int64_t kept = members > 1 ? mine.end - mine.begin : 1;
  const Mixtures whole(task.workspace.results, 1 + kept, rows, width);
  for (int64_t m = 0; m < rows; ++m) whole.start(m, Weights::of_a_sink(of_head(6, m, -INFINITY)));
  if (members == 1) {
    for (int64_t span = spans.begin; span < spans.end; ++span) {
      attend_to_span(span, whole.after(1));
      whole.add(whole.after(1));
    }
  } else {
    for (int64_t i = 0; i < kept; ++i) attend_to_span(mine.begin + i, whole.after(1 + i));
    if (!task.is_last_to_leave(whole.after(1).data, {crew.begin, crew.begin + members})) return;
    for (int64_t member = 0; member < members; ++member) {
      const Mixtures theirs = whole.at(task.desks[crew.begin + member].left);
      for (int64_t i = 0; i < spans_of(member).end - spans_of(member).begin; ++i)
        whole.add(theirs.after(i));
    }
  }
  for (int64_t m = 0; m < rows; ++m) whole.store_mean(out.data + row_index(m) * width, m);
}

// Copying a token's chosen slots side by side costs little beside the products of all its heads.
template <class T>
void attend_to_chosen(const Task& task, const Places& places, int64_t token, Range part,
                      Slots<T> keys, Slots<T> values) {
  const auto chosen = task.tensor<int64_t>(8);
  const int64_t depth = task.tensor<T>(1).size(-1), budget = chosen.size(-1);
  const int64_t width = values.data == keys.data ? 0 : task.tensor<T>(0).size(-1);
  const int64_t stride = depth + width;
  T* rows = reinterpret_cast<T*>(task.workspace.gathered.floats(budget * stride));
  int64_t count = 0;
  for (int64_t i = 0; i < budget; ++i) {
    const int64_t position = chosen.data[chosen.offset(0, token, i)];
    if (position < 0 || position > places.position(token)) continue;
    T* row = rows + count++ * stride;
    std::copy_n(keys.at(places.start(token) + position), depth, row);
    std::copy_n(values.at(places.start(token) + position), width, row + depth);
  }
  attend_block<T>(task, Gathered{count}, {token, token + 1}, part, {rows, stride},
                  {width ? rows + depth : rows, stride}, task.alone());
}

// Calls body(tokens, head, part, crew) for this thread's share of the blocks. Each has up to
// `longest` neighbouring tokens of one sequence, and a part of the query heads that read one cache
// head. If there are several `spans`, the blocks that do not go round once more go to crews.
template <class SequenceOf, class Body>
void for_blocks(const Task& task, int64_t tokens, int64_t cache_heads, int64_t longest,
                int64_t spans, SequenceOf sequence_of, Body body) {
  const int64_t group = task.tensor<char>(1).size(-2) / cache_heads;
  // Threads that would have no cache head and no span, as for latents, share a head's queries.
  const int64_t part = ceil_div(group, ceil_div(task.threads, cache_heads * spans));
  longest = std::clamp<int64_t>(kBlockQueries / part, 1, longest);
  const auto for_all = [&](auto each) {
    int64_t turn = 0;
    for (int64_t begin = 0, end = 0; begin < tokens; begin = end) {
      while (end < tokens && end - begin < longest && sequence_of(end) == sequence_of(begin)) ++end;
      for (int64_t head = 0; head < cache_heads; ++head)
        for (int64_t first = head * group, last = first + group; first < last; first += part)
          each(turn++, Range{begin, end}, head, Range{first, std::min(first + part, last)});
    }
    return turn;
  };
  const int64_t count = for_all([](auto...) {}), left = spans > 1 ? count % task.threads : 0;
  for_all([&](int64_t turn, Range block, int64_t head, Range heads) {
    // Blocks differ in cost, so each thread takes a like share of every block's heads.
    const int64_t thread = turn % task.threads;
    const Range crew = turn < count - left ? Range{thread, thread + 1}
                                           : Range{0, task.threads}.share(thread, left);
    if (crew.begin <= task.thread && task.thread < crew.end) body(block, head, heads, crew);
  });
}

// The whole spans' worth of keys that a token sees at most, and 1 at least.
template <class Where>
int64_t most_spans(const Task& task, const Where& places, int64_t tokens) {
  int64_t most = 1;
  for (int64_t token = 0; token < tokens; ++token) {
    const Range own = visible_to(task, places, token);
    most = std::max(most, (own.end - own.begin) / kSpan);
  }
  return most;
}

// Operands: out, query, key cache, value cache, starts, positions, sinks, slopes, chosen.
// Scalars: ring, scale, window, softcap, whether the window is a chunk.
template <class T>
void attend(const Task& task) {
  const Places places(task);
  const int64_t tokens = places.positions.size(-1), cache_heads = task.tensor<T>(2).size(-3);
  const int64_t slots = task.tensor<T>(2).size(-2);
  for (int64_t token = 0; token < tokens; ++token) places.check(token, slots);
  const bool is_sparse = task.tensor<int64_t>(8).data;
  const auto slots_of = [&](int operand, int64_t head) {
    const auto cache = task.tensor<T>(operand);
    return Slots<T>{cache.data + cache.offset(head, 0), cache.stride(-2)};
  };
  for_blocks(
      task, tokens, cache_heads, is_sparse ? 1 : kBlockQueries,
      is_sparse ? 1 : most_spans(task, places, tokens),
      [&](int64_t token) { return places.start(token); },
      [&](Range block, int64_t head, Range part, Range crew) {
        if (is_sparse)
          attend_to_chosen(task, places, block.begin, part, slots_of(2, head), slots_of(3, head));
        else
          attend_block<T>(task, places, block, part, slots_of(2, head), slots_of(3, head), crew);
      });
}

}  // namespace specfx
