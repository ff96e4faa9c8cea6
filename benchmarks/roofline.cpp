// The two limits on a linear layer: reading memory, and multiply-adds in registers.
#include "matmul.h"

using namespace specfx;

extern "C" float read_bytes(const char* memory, int64_t bytes, int threads) {
  const int64_t length = bytes / threads;
  float total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
  for (int thread = 0; thread < threads; ++thread) {
    Bits seen{};
    for (int64_t at = 0; at + kCacheLine <= length; at += kCacheLine) {
      const char* line = memory + thread * length + at;
      __builtin_prefetch(line + 16384, 0, 2);  // the hardware's own stops at each page
      seen ^= read<Bits>(line);
    }
    total += sum((Vec)seen);
  }
  return total;
}

template <class T>
float multiply_add(int64_t products, int threads) {
  constexpr int kChains = kRegisters - 4;
  const int64_t steps = products / (threads * kChains * Dot<T>::kStep / Dot<T>::kParts);
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Vec chains[kChains], factor = splat(1e-3f * threads);
    SPECFX_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = splat(i);
    for (int64_t step = 0; step < steps; ++step) {
      SPECFX_UNROLL
      for (int i = 0; i < kChains; ++i) chains[i] = Dot<T>::add(factor, factor, chains[i]);
    }
    SPECFX_UNROLL
    for (int i = 0; i < kChains; ++i) total += sum(chains[i]);
  }
  return total;
}

extern "C" float multiply_add(int64_t products, bool bf16, int threads) {
  return bf16 ? multiply_add<BF16>(products, threads) : multiply_add<float>(products, threads);
}
