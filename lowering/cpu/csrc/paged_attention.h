// paged_attention, as two calls. A slot's number is its page's times the page size, plus its place.
#pragma once

#include "attention.h"

namespace specfx {

// One cache head's values in all pages.
template <class T>
struct ValuePages {
  T* data;
  int64_t page_size, page_stride, stride;

  ValuePages(const Tensor<T>& pages, int64_t head)
      : data(pages.data + head * pages.stride(-3)),
        page_size(pages.size(-2)),
        page_stride(pages.stride(-4)),
        stride(pages.size(-1)) {}

  T* at(int64_t slot) const {
    return data + slot / page_size * page_stride + slot % page_size * stride;
  }
};

// Its keys. Each is a column of its page, so the scores are sums of the page's rows.
template <class T>
struct KeyPages {
  T* data;
  int64_t page_size, page_stride;

  KeyPages(const Tensor<T>& pages, int64_t head)
      : data(pages.data + head * pages.stride(-3)),
        page_size(pages.size(-1)),
        page_stride(pages.stride(-4)) {}

  T* at(int64_t slot) const { return data + slot / page_size * page_stride + slot % page_size; }

  template <class RowIndex>
  auto scorer(const Task& task, int64_t rows, RowIndex row_index) const {
    const auto query = task.tensor<T>(1);
    const int64_t depth = query.size(-1), stride = round_up(depth, kLanes);
    float* queries = task.workspace.inputs.floats(rows * stride);
    for (int64_t m = 0; m < rows; ++m)
      task.gather(queries + m * stride, 1, query.row_offset(row_index(m)), depth);
    return [=, *this](float* out, int64_t out_stride, int64_t slot, int64_t count) {
      times(out, out_stride, queries, stride, rows, at(slot), page_size, count, depth);
    };
  }
};

// Where each token's sequence lies.
struct PagedPlaces {
  Tensor<int64_t> places;
  Tensor<int32_t> table;
  int64_t pages, page_size;

  int64_t row(int64_t token) const { return places.data[places.offset(0, token, 0)]; }
  int64_t position(int64_t token) const { return places.data[places.offset(0, token, 1)]; }
  int64_t end(int64_t token) const { return places.data[places.offset(0, token, 2)]; }

  void check(int64_t token) const {
    if (row(token) < 0 || row(token) >= table.size(-2) || position(token) < 0 ||
        position(token) >= end(token) || end(token) > table.size(-1) * page_size)
      throw std::out_of_range("slot");
  }

  template <class Body>
  void for_slots(int64_t token, Range span, Body body) const {
    for (int64_t at = span.begin, count; at < span.end; at += count) {
      const int64_t page = table.data[table.offset(0, row(token), at / page_size)];
      if (page < 0 || page >= pages) throw std::out_of_range("page");
      count = std::min(span.end - at, page_size - at % page_size);
      body(at, page * page_size + at % page_size, count);
    }
  }
};

// Operands: key, value, key pages, value pages, slots.
template <class T>
void write_pages(const Task& task) {
  const auto key = task.tensor<T>(0), value = task.tensor<T>(1), pages = task.tensor<T>(3);
  const auto slots = task.tensor<int64_t>(4);
  const int64_t heads = key.size(-2), tokens = std::min(key.size(-3), slots.size(-1));
  // By heads, since neighbouring tokens' keys share their cache lines.
  const Range mine = task.share(heads * tokens);
  for (int64_t i = mine.begin; i < mine.end; ++i) {
    const int64_t head = i / tokens, token = i % tokens,
                  slot = slots.data[token * slots.stride(-1)];
    if (slot < 0) continue;
    if (slot >= pages.size(-4) * pages.size(-2)) throw std::out_of_range("slot");
    T *column = KeyPages(task.tensor<T>(2), head).at(slot), *row = ValuePages(pages, head).at(slot);
    for (int64_t d = 0; d < key.size(-1); ++d) {
      column[d * pages.size(-2)] = key.data[key.offset(token, head, d)];
      row[d] = value.data[value.offset(token, head, d)];
    }
  }
}

// Operands: out, query, key pages, value pages, places, table, sinks. Scalars: as `attend`'s.
template <class T>
void attend_to_pages(const Task& task) {
  const auto out = task.tensor<T>(0), keys = task.tensor<T>(2), values = task.tensor<T>(3);
  const PagedPlaces places{task.tensor<int64_t>(4), task.tensor<int32_t>(5), values.size(-4),
                           values.size(-2)};
  const int64_t tokens = std::min(out.size(-3), places.places.size(-2));
  for (int64_t token = 0; token < tokens; ++token) places.check(token);
  const int64_t width = out.size(-2) * out.size(-1);
  if (task.thread == 0) std::fill(out.data + tokens * width, out.data + out.size(-3) * width, T{});
  for_blocks(
      task, tokens, values.size(-3), kBlockQueries, most_spans(task, places, tokens),
      [&](int64_t token) { return places.row(token); },
      [&](Range block, int64_t head, Range part, Range crew) {
        attend_block<T>(task, places, block, part, KeyPages(keys, head), ValuePages(values, head),
                        crew);
      });
}

}  // namespace specfx
