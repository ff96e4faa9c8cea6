// The limit on a linear layer of many rows: multiply-adds in registers.
#include "matmul.h"

using namespace specfx;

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
