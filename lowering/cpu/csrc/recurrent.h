// The ops of specfx/ir/ops/recurrent.py. Threads split the channels or the heads, and each takes a
// sequence's tokens one by one.
#pragma once

#include <stdexcept>

#include "functions.h"
#include "matmul.h"

namespace specfx {

// The tokens of one sequence in a step.
struct Run {
  Range tokens;
  int64_t row, first, base, settled;

  int64_t end() const { return first + tokens.end - tokens.begin; }
};

template <class Body>
void for_runs(const Tensor<int64_t>& places, int64_t rows, Body body) {
  const auto place = [&](int64_t token, int column) {
    return places.data[places.offset(0, token, column)];
  };
  for (int64_t begin = 0, end = 0; begin < places.size(-2); begin = end) {
    while (end < places.size(-2) && place(end, 0) == place(begin, 0)) ++end;
    const Run run{{begin, end}, place(begin, 0), place(begin, 1), place(begin, 2), place(begin, 3)};
    if (run.row < 0 || run.row >= rows || run.base < 0 || run.first < run.base)
      throw std::out_of_range("place");
    body(run);
  }
}

// Operands: out, x, weight, bias, history, places. Scalars: dilation, whether SiLU follows.
template <class T>
void short_conv(const Task& task) {
  constexpr int64_t kPiece = 256;
  const auto out = task.tensor<T>(0), x = task.tensor<T>(1), weight = task.tensor<T>(2);
  const auto bias = task.tensor<T>(3), history = task.tensor<T>(4);
  const int64_t taps = weight.size(-1), dilation = task.call.scalars[0], length = history.size(-2);
  float* weights = task.workspace.inputs.floats(taps * kPiece);
  float inputs[kPiece], biases[kPiece] = {}, totals[kPiece];
  const Range mine = task.share(x.size(-1), kLanes);
  for (int64_t channel = mine.begin; channel < mine.end; channel += kPiece) {
    const int64_t count = std::min(kPiece, mine.end - channel);
    for (int64_t tap = 0; tap < taps; ++tap)
      task.gather(weights + tap * kPiece, 2, weight.offset(0, channel, tap), count, -2);
    if (bias.data) task.gather(biases, 3, bias.offset(0, 0, channel), count);
    for_runs(task.tensor<int64_t>(5), history.size(-3), [&](const Run& run) {
      const auto remembered = [&](int64_t at) {
        return history.offset(run.row, at % length, channel);
      };
      const auto fresh = [&](int64_t at) {
        return x.offset(0, run.tokens.begin + at - run.first, channel);
      };
      for (int64_t position = run.first; position < run.end(); ++position) {
        std::copy_n(biases, kPiece, totals);
        for (int64_t tap = 0; tap < taps; ++tap) {
          const int64_t at = position - (taps - 1 - tap) * dilation;
          if (at < 0) continue;
          task.gather(inputs, at < run.first ? 4 : 1, at < run.first ? remembered(at) : fresh(at),
                      count);
          for (int64_t i = 0; i < count; i += kLanes)
            store(totals + i,
                  fma(load(inputs + i), load(weights + tap * kPiece + i), load(totals + i)));
        }
        for (int64_t i = 0; task.call.scalars[1] && i < count; i += kLanes)
          store(totals + i, activate(Activation::kSilu, round_to<T>(load(totals + i))));
        task.scatter(0, out.offset(0, run.tokens.begin + position - run.first, channel), totals,
                     count);
      }
      for (int64_t at = std::max(run.first, run.end() - length); at < run.end(); ++at) {
        task.gather(inputs, 1, fresh(at), count);
        task.scatter(4, remembered(at), inputs, count);
      }
    });
  }
}

// A head's columns do not depend on each other. A thread takes so many, whose state fits its cache.
constexpr int64_t kStateColumns = 128;

// Rows of floats that lie `stride` apart.
struct Block {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// One token's operands for some columns of one head, in whole vectors.
struct Turn {
  int64_t token, head, depth;
  Range columns;
  float *query, *key, *gate, *decay;  // by depth, or else the gate by column and the decay by both
  float *x, *update, *out;            // by column
  bool decays_by_column;

  int64_t width() const { return columns.end - columns.begin; }
};

// Calls body(vectors, column, count) for tiles of four or two whole vectors, and then of one.
template <class Body>
SPECFX_INLINE void for_column_tiles(int64_t width, Body body) {
  int64_t column = 0;
  for (; column + 4 * kLanes <= width; column += 4 * kLanes)
    body(std::integral_constant<int, 4>(), column, kLanes);
  for (; column + 2 * kLanes <= width; column += 2 * kLanes)
    body(std::integral_constant<int, 2>(), column, kLanes);
  for (; column < width; column += kLanes)
    body(std::integral_constant<int, 1>(), column, width - column);
}

// Its arguments are copies, or each store would make the compiler read them again.
template <bool ByColumn, int Vectors>
SPECFX_INLINE void take_in_tile(const Turn turn, const Block from, const Block to, int64_t column,
                                int64_t count) {
  Vec update[Vectors], out[Vectors] = {};
  SPECFX_UNROLL
  for (int v = 0; v < Vectors; ++v) update[v] = load(turn.update + column + v * kLanes);
  for (int64_t d = 0; d < turn.depth; ++d) {
    const Vec key = splat(turn.key[d]), query = splat(turn.query[d]), decay = splat(turn.decay[d]);
    SPECFX_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t at = column + v * kLanes;
      const Vec own = ByColumn ? load(turn.decay + d * kStateColumns + at) : decay;
      // By itself, a decayed state is often subnormal, which some processors are slow with.
      const Vec state = fma(load(from[d] + at, count), own, key * update[v]);
      store(to[d] + at, state, count);
      out[v] = fma(query, state, out[v]);
    }
  }
  SPECFX_UNROLL
  for (int v = 0; v < Vectors; ++v) store(turn.out + column + v * kLanes, out[v]);
}

// to = from * decay + key x update, and out = query . to.
template <bool ByColumn>
void take_in(const Turn turn, Block from, Block to) {
  for_column_tiles(turn.width(), [&](auto vectors, int64_t column, int64_t count) {
    take_in_tile<ByColumn, vectors()>(turn, from, to, column, vectors() > 1 ? kLanes : count);
  });
}

enum RecurrenceOperand { kOut, kState, kLog, kPlaces, kX, kQuery, kKey, kGate, kOwnOperands };

// A rule makes a token's update and its decay, and finishes its result.
struct DeltaRule {
  static constexpr bool kGatesByColumn = false;
  const Task& task;

  void begin(const Turn&) {}

  void decay(const Turn& turn) {
    for (int64_t d = 0; d < turn.depth; d += kLanes)
      store(turn.decay + d, exp(load(turn.gate + d)));
  }

  void prepare(const Turn& turn, Block state) {
    decay(turn);
    scale(turn.query, turn.depth, 1 / std::sqrt(float(turn.depth)));
    scale(turn.key, turn.depth, 1);
    float beta[kLanes];
    task.gather(beta, kOwnOperands,
                task.tensor<char>(kOwnOperands).offset(0, turn.token, turn.head), 1);
    for_column_tiles(turn.width(), [&](auto vectors, int64_t column, int64_t count) {
      constexpr int kVectors = vectors();
      Vec held[kVectors] = {};
      for (int64_t d = 0; d < turn.depth; ++d) {
        const Vec key = splat(turn.key[d] * turn.decay[d]);
        SPECFX_UNROLL
        for (int v = 0; v < kVectors; ++v)
          held[v] = fma(key, load(state[d] + column + v * kLanes, kVectors > 1 ? kLanes : count),
                        held[v]);
      }
      SPECFX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = column + v * kLanes;
        store(turn.update + at, (load(turn.x + at) - held[v]) * *beta);
      }
    });
  }

  void finish(const Turn&) {}

  // Scalars: whether it normalises, and the epsilon of that.
  void scale(float* features, int64_t depth, float factor) {
    Vec squares{};
    for (int64_t d = 0; d < depth; d += kLanes) {
      const Vec own = load(features + d, depth - d);
      squares = fma(own, own, squares);
    }
    if (task.call.scalars[0]) factor /= std::sqrt(sum(squares) + float(task.call.scalars[1]));
    for (int64_t d = 0; d < depth; d += kLanes) store(features + d, load(features + d) * factor);
  }
};

// Its own operands: the gate's bias, the rates' logarithms, the skip. Scalars: the step's limits.
struct SelectiveScan {
  static constexpr bool kGatesByColumn = true;
  const Task& task;
  float* rates = nullptr;
  float bias[kStateColumns] = {}, skip[kStateColumns] = {};

  void begin(const Turn& turn) {
    const auto by_column = [&](float* to, int operand) {
      const auto from = task.tensor<char>(operand);
      if (from.data)
        task.gather(to, operand, from.offset(0, turn.head, turn.columns.begin), turn.width());
    };
    by_column(bias, kOwnOperands);
    by_column(skip, kOwnOperands + 2);
    const auto logarithms = task.tensor<char>(kOwnOperands + 1);
    rates = task.workspace.results.floats(logarithms.size(-2) * kStateColumns);
    for (int64_t d = 0; d < logarithms.size(-2); ++d) {
      float* own = rates + d * kStateColumns;
      task.gather(own, kOwnOperands + 1, logarithms.offset(turn.head, d, turn.columns.begin),
                  turn.width());
      for (int64_t i = 0; i < turn.width(); i += kLanes) store(own + i, -exp(load(own + i)));
    }
  }

  void decay(const Turn& turn) {
    if (!turn.decays_by_column)
      return (void)std::fill_n(turn.decay, turn.depth, exp(splat(*turn.gate * *rates))[0]);
    for (int64_t at = 0; at < turn.depth * kStateColumns; at += kStateColumns) {
      for (int64_t i = 0; i < turn.width(); i += kLanes)
        store(turn.decay + at + i, exp(load(turn.gate + i) * load(rates + at + i)));
    }
  }

  void prepare(const Turn& turn, Block) {
    for (int64_t i = 0; i < turn.width(); i += kLanes) {
      const Vec step = clamp(softplus(load(turn.gate + i) + load(bias + i)), task.call.scalars[0],
                             task.call.scalars[1]);
      store(turn.gate + i, step);
      store(turn.update + i, load(turn.x + i) * step);
    }
    decay(turn);
  }

  void finish(const Turn& turn) {
    for (int64_t i = 0; i < turn.width(); i += kLanes)
      store(turn.out + i, fma(load(turn.x + i), load(skip + i), load(turn.out + i)));
  }
};

// Settled tokens change the state where it lies. The first draft moves it to `scratch`.
template <class Rule>
void recur_over(const Task& task, const Run& run, Turn turn, Rule& rule, Block scratch) {
  const auto state = task.tensor<float>(kState), log = task.tensor<float>(kLog);
  const int64_t depth = turn.depth, width = turn.width(), column = turn.columns.begin;
  const int64_t heads = state.size(-3), gates = task.tensor<char>(kGate).size(-1);
  const int64_t gate_at = turn.decays_by_column ? column : 0;
  const int64_t gate_count = Rule::kGatesByColumn ? width : depth;
  const Block stored{state.data + run.row * state.stride(-4) + state.offset(turn.head, 0, column),
                     state.stride(-2)};
  for (int64_t d = 0; d < depth; ++d) {  // in the order in which memory is read fastest
    if (!run.base) std::fill_n(stored[d], width, 0.f);
    for (int64_t i = 0; i < width; i += kCacheLine / 4) __builtin_prefetch(stored[d] + i, 1, 2);
  }
  const auto read = [&](float* to, int operand, int64_t first, int64_t count) {
    const auto from = task.tensor<char>(operand);
    task.gather(to, operand, from.offset(turn.token, turn.head / (heads / from.size(-2)), first),
                count);
  };
  rule.begin(turn);
  Block from = stored;
  for (int64_t position = run.base; position < run.end(); ++position) {
    float* entry =
        log.data + run.row * log.stride(-4) + log.offset(position % log.size(-3), turn.head);
    float *update = entry + depth + column, *gate = entry + depth + state.size(-1) + gate_at;
    turn.token = run.tokens.begin + position - run.first;
    if (position < run.first) {
      std::copy_n(entry, depth, turn.key);
      std::copy_n(update, width, turn.update);
      gates == 1 ? std::fill_n(turn.gate, gate_count, *gate)
                 : std::copy_n(gate, gate_count, turn.gate);
      rule.decay(turn);
    } else {
      read(turn.query, kQuery, 0, depth);
      read(turn.key, kKey, 0, depth);
      read(turn.gate, kGate, gate_at, gate_count);
      read(turn.x, kX, column, width);
      rule.prepare(turn, from);
    }
    const Block to = position < run.settled ? stored : scratch;
    (turn.decays_by_column ? take_in<true> : take_in<false>)(turn, from, to);
    from = to;
    if (position < run.first) continue;
    if (position >= run.settled) {  // what all columns share is written once
      if (!column) std::copy_n(turn.key, depth, entry);
      if (!column || turn.decays_by_column)
        std::copy_n(turn.gate, gates == 1 ? 1 : gate_count, gate);
      std::copy_n(turn.update, width, update);
    }
    rule.finish(turn);
    task.scatter(kOut, task.tensor<char>(kOut).offset(turn.token, turn.head, column), turn.out,
                 width);
  }
}

template <class Rule>
void recur(const Task& task) {
  const auto state = task.tensor<float>(kState);
  const int64_t depth = state.size(-2), width = state.size(-1);
  const int64_t blocks = ceil_div(width, kStateColumns), each = round_up(depth, kStateColumns);
  float* room = task.workspace.inputs.floats(6 * each + each * kStateColumns);
  std::fill_n(room, 6 * each, 0.f);  // a replay's query goes unused, but should not be subnormal
  // Off a power of two, where rows would share cache sets.
  const Block scratch{task.workspace.partial_sums.floats(depth * (kStateColumns + 16)),
                      kStateColumns + 16};
  const bool by_column = Rule::kGatesByColumn && task.tensor<char>(kGate).size(-1) > 1;
  Turn turn{0,
            0,
            depth,
            {},
            room,
            room + each,
            room + 2 * each,
            room + 6 * each,
            room + 3 * each,
            room + 4 * each,
            room + 5 * each,
            by_column};
  Rule rule{task};
  const Range mine = task.share(state.size(-3) * blocks);
  for_runs(task.tensor<int64_t>(kPlaces), state.size(-4), [&](const Run& run) {
    for (int64_t item = mine.begin; item < mine.end; ++item) {
      const int64_t column = item % blocks * kStateColumns;
      turn.head = item / blocks, turn.columns = {column, std::min(width, column + kStateColumns)};
      recur_over(task, run, turn, rule, scratch);
    }
  });
}

template <class T>
constexpr auto delta_rule = recur<DeltaRule>;
template <class T>
constexpr auto selective_scan = recur<SelectiveScan>;

}  // namespace specfx
