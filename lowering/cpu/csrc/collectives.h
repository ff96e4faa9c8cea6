// Collectives through shared memory. They run the same rounds as transport.py does in eager mode.
// Unlike other kernels, their threads wait for each other: all copy, and the first talks.
#pragma once

#include "link.h"
#include "rowwise.h"

namespace specfx {

// The ranks' labels differ, or a rank is lost. The channel decides what follows.
struct Unmet {};

struct Team {
  int thread, threads;
  void barrier() const {
#pragma omp barrier
  }
};

// Sends each rank its part, and calls read(piece) while that piece of theirs lies in the slots.
template <class Read>
void exchange(const Task& task, const comm::Span* parts, Read read) {
  comm::Link& link = *task.link;
  const Team team{task.thread, task.threads};
  link.fill(team, parts, 0);
  team.barrier();
  if (!team.thread) {
    link.label.length = std::strlen(task.call.label);
    std::memcpy(link.label.text, task.call.label, link.label.length);
    link.post_with_label();
    link.meet();
    if (link.outcome == comm::kAlike)
      ++link.agreed, link.label.is_first = link.label.notes = link.label.device_work = 0;
  }
  team.barrier();
  if (link.outcome != comm::kAlike || !link.take(team, parts, read)) throw Unmet();
}

// A contiguous tensor as each rank's `each` bytes, of which the last ranks may have fewer.
inline void deal(comm::Span* parts, int ranks, comm::Span whole, int64_t each) {
  for (int rank = 0; rank < ranks; ++rank) {
    const int64_t begin = std::min(rank * each, whole.bytes);
    parts[rank] = {whole.data + begin, std::min(each, whole.bytes - begin)};
  }
}

inline comm::Span span_of(const Task& task, int operand, int64_t element_bytes) {
  const auto tensor = task.tensor<char>(operand);
  return {tensor.data, tensor.rows() * tensor.size(-1) * element_bytes};
}

// Adds up the ranks' terms in the order of the ranks. The last scalar is the number of elements that
// each rank sums, or 0 for all. Returns whether each thread has summed just its share of the rows.
template <class T>
bool sum_terms(const Task& task, int sums_at, int terms_at) {
  const comm::Link& link = *task.link;
  const auto sums = task.tensor<T>(sums_at);
  const comm::Span terms = span_of(task, terms_at, sizeof(T));
  comm::Span parts[comm::kMaxRanks];
  std::fill_n(parts, link.size, terms);
  if (const int64_t each = task.call.scalars[kMaxScalars - 1])
    deal(parts, link.size, terms, each * sizeof(T));

  const int64_t count = parts[link.rank].bytes / sizeof(T), width = sums.size(-1);
  const Range rows = task.share(sums.rows());
  bool is_by_rows = true;
  exchange(task, parts, [&](int64_t piece) {
    const comm::Piece any = link.piece_from(!link.rank, piece);
    const int64_t first = any.offset / sizeof(T), length = any.bytes / sizeof(T);
    const T* sources[comm::kMaxRanks];
    for (int rank = 0; rank < link.size; ++rank) {
      const char* own = parts[rank].data + any.offset;
      sources[rank] = (const T*)(rank == link.rank ? own : link.piece_from(rank, piece).data);
    }
    is_by_rows = is_by_rows && length == count && sums.rows() > 1;
    const Range mine = is_by_rows ? Range{rows.begin * width, std::min(length, rows.end * width)}
                                  : task.share(length, kCacheLine);
    for (int64_t i = mine.begin; i < mine.end; i += kLanes) {
      Vec total = load(sources[0] + i, mine.end - i);
      for (int rank = 1; rank < link.size; ++rank) total += load(sources[rank] + i, mine.end - i);
      store(sums.data + first + i, total, mine.end - i);
    }
  });
  for (int64_t i = std::max(count, rows.begin * width); i < rows.end * width; ++i)
    sums.data[i] = T{};  // a shard's padding
  return is_by_rows;
}

template <class T>
void sum_ranks(const Task& task) {
  sum_terms<T>(task, 0, 1);
}

// A thread adds the residual to the rows that it has summed, and normalises them, from its cache.
// The operands are those of the norm, whose `x` takes the sums, and then the terms.
template <class T, RowNorm<T> normalise>
void sum_add_norm(const Task& task) {
  if (!sum_terms<T>(task, 2, 6)) Team{}.barrier();
  add_norm<T, normalise>(task);
}

template <class T>
constexpr auto sum_add_rms_norm = sum_add_norm<T, rms_norm_row<T>>;
template <class T>
constexpr auto sum_add_layer_norm = sum_add_norm<T, layer_norm_row<T>>;

// Operands: the whole, and this rank's shard. Scalars: the bytes of an element, and of a shard.
template <class T>
void gather_ranks(const Task& task) {
  const comm::Link& link = *task.link;
  const Team team{task.thread, task.threads};
  comm::Span places[comm::kMaxRanks], parts[comm::kMaxRanks];
  deal(places, link.size, span_of(task, 0, task.call.scalars[0]), task.call.scalars[1]);
  const comm::Span own{task.tensor<char>(1).data, places[link.rank].bytes};
  std::fill_n(parts, link.size, own);
  comm::copy(team, places[link.rank].data, own.data, own.bytes);
  exchange(task, parts, [&](int64_t piece) { link.copy_piece(team, piece, places); });
}

}  // namespace specfx
