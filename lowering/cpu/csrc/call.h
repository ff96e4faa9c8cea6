// The binary layout of a kernel call (written by abi.py), and what a thread has to run it with.
// The SPECFX_ tables are macros that abi.py defines on the compiler's command line.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "simd.h"

namespace specfx {

namespace comm {
struct Link;
}

constexpr int SPECFX_LIMITS;

enum Dtype { SPECFX_DTYPES };  // only the samplers take kFloat64

// A strided tensor at `offset` bytes from one of the program's base addresses.
// Dimensions are right-aligned, with sizes of 1 in front.
struct Operand {
  int64_t base, offset, dtype, sizes[kMaxDims], strides[kMaxDims];
};

// Its first operand's dtype picks the kernel's instance.
struct Call {
  int64_t turn;  // in its wave, whose calls need nothing of each other and so do not wait
  int64_t function;
  double scalars[kMaxScalars];
  char label[kLabelBytes];  // of a collective's round
  Operand operands[kMaxOperands];
};

template <class T>
struct Tensor {
  using Element = T;
  T* data;  // null for an absent optional operand
  const Operand& layout;

  // Dimensions count from the end, as -1, -2, ...
  int64_t size(int dim) const { return layout.sizes[kMaxDims + dim]; }
  int64_t stride(int dim) const { return layout.strides[kMaxDims + dim]; }

  int64_t rows() const {
    int64_t count = 1;
    for (int dim = -2; dim >= -kMaxDims; --dim) count *= size(dim);
    return count;
  }

  // Of an element, by its last three indices. A dimension of one element is broadcast.
  int64_t offset(int64_t i, int64_t j, int64_t k = 0) const {
    const auto along = [&](int dim, int64_t at) { return size(dim) == 1 ? 0 : at * stride(dim); };
    return along(-3, i) + along(-2, j) + along(-1, k);
  }

  T* row(int64_t index) const { return data + row_offset(index); }

  int64_t row_offset(int64_t index) const {
    int64_t at = 0;
    for (int dim = -2; index; --dim) {
      at += index % size(dim) * stride(dim);
      index /= size(dim);
    }
    return at;
  }

  // The vector of a row that starts at `column`, zero-filled from `end` on.
  Vec at(const T* row, int64_t column, int64_t end) const {
    return load(row + column * stride(-1), end - column, stride(-1));
  }
  Vec at(const T* row, int64_t column) const { return at(row, column, size(-1)); }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;

  // What lies in both. If nothing does, it is empty at an end of `outer`.
  Range within(Range outer) const {
    const int64_t first = std::clamp(begin, outer.begin, outer.end);
    return {first, std::clamp(end, first, outer.end)};
  }

  // One of `count` even parts.
  Range share(int64_t index, int64_t count) const {
    return {begin + (end - begin) * index / count, begin + (end - begin) * (index + 1) / count};
  }
};

// Hands out a range in shrinking pieces, so that threads end together even if one core is slower.
// The range may be gone through several times, each pass by all the threads in the same order.
struct Claims {
  Range whole;
  int threads;
  std::atomic<int64_t>& taken;

  // Empty at the end of the pass. Both limits are multiples of `grain`.
  Range next(int64_t pass, int64_t grain, int64_t least, int64_t most) const {
    const int64_t end = (pass + 1) * (whole.end - whole.begin);
    int64_t at = taken.load(std::memory_order_relaxed), size;
    do {
      if (at >= end) return {0, 0};
      const int64_t fair = round_up((end - at) / (2 * threads - 1), grain);
      size = std::min({std::max(fair, least), most, end - at});
    } while (!taken.compare_exchange_weak(at, at + size, std::memory_order_relaxed));
    return {whole.end - (end - at), whole.end - (end - at) + size};
  }
};

// Working memory that a thread keeps between calls. Growing it drops the contents.
class Scratch {
 public:
  Vec* vectors(int64_t count) {
    if (count > capacity_) {
      const int64_t wanted = std::max(count, capacity_ + capacity_ / 2);
      memory_.reset(new Vec[wanted]);
      capacity_ = wanted;
    }
    return memory_.get();
  }
  float* floats(int64_t count) {
    return reinterpret_cast<float*>(vectors(ceil_div(count, kLanes)));
  }

 private:
  std::unique_ptr<Vec[]> memory_;
  int64_t capacity_ = 0;
};

struct Workspace {
  Scratch inputs, partial_sums, results, gathered;
  std::vector<int64_t> starts, choices;
  std::vector<std::pair<float, int64_t>> ranking;
};

constexpr int kCacheLine = 64;

// Where a thread leaves its part of a result for another to finish.
struct alignas(kCacheLine) Desk {
  float* left = nullptr;
  std::atomic<int64_t> leavers{0};  // of the crew that this thread heads
};

// One thread's part in one call. Kernels split their outputs, so they never wait for each other.
struct Task {
  const Call& call;
  char* const* bases;
  int thread, threads;
  Workspace& workspace;
  std::atomic<int64_t>& taken;  // for the call's Claims
  comm::Link* link;             // to the other ranks
  Desk* desks;                  // one for each thread

  template <class T>
  Tensor<T> tensor(int index) const {
    const Operand& operand = call.operands[index];
    return {operand.base < 0 ? nullptr : reinterpret_cast<T*>(bases[operand.base] + operand.offset),
            operand};
  }

  // Calls body(tensor) for a floating-point operand that need not have the kernel's own dtype.
  template <class Body>
  void with_tensor(int index, Body body) const {
    switch (call.operands[index].dtype) {
      case kFloat32:
        return body(tensor<float>(index));
      case kBfloat16:
        return body(tensor<BF16>(index));
      default:
        return body(tensor<F16>(index));
    }
  }

  // The same operand's elements from the one at `offset` on, along `dim`, as whole vectors. A
  // dimension of one element is broadcast.
  __attribute__((noinline)) void gather(float* to, int index, int64_t offset, int64_t count,
                                        int dim = -1) const {
    with_tensor(index, [&](auto from) {
      const int64_t stride = from.size(dim) == 1 ? 0 : from.stride(dim);
      if (!stride)
        return (void)std::fill_n(to, round_up(count, kLanes), load(from.data + offset, 1)[0]);
      for (int64_t i = 0; i < count; i += kLanes)
        store(to + i, load(from.data + offset + i * stride, count - i, stride));
    });
  }

  // The way back, to neighbouring elements.
  __attribute__((noinline)) void scatter(int index, int64_t offset, const float* from,
                                         int64_t count) const {
    with_tensor(index, [&](auto to) {
      for (int64_t i = 0; i < count; i += kLanes)
        store(to.data + offset + i, load(from + i), count - i);
    });
  }

  Range alone() const { return {thread, thread + 1}; }

  // Each thread of a crew leaves its part, and the last of them may read all. The call must end a
  // wave, or a later one could write over a part.
  bool is_last_to_leave(float* part, Range crew) const {
    desks[thread].left = part;
    std::atomic<int64_t>& leavers = desks[crew.begin].leavers;
    if (leavers.fetch_add(1, std::memory_order_acq_rel) + 1 < crew.end - crew.begin) return false;
    leavers.store(0, std::memory_order_relaxed);
    return true;
  }

  // This thread's part of [0, count), cut at multiples of `grain`.
  Range share(int64_t count, int64_t grain = 1) const {
    const Range grains = Range{0, ceil_div(count, grain)}.share(thread, threads);
    return {std::min(count, grains.begin * grain), std::min(count, grains.end * grain)};
  }
};

}  // namespace specfx
