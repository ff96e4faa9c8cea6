// AVX-VNNI's instruction as Intel's manual defines it, for a processor that lacks it.
#include <immintrin.h>

__attribute__((noinline, unused)) static __m256i emulated_dpbusd(__m256i totals, __m256i a, __m256i b) {
  typedef unsigned char Unsigned __attribute__((vector_size(32)));
  typedef signed char Signed __attribute__((vector_size(32)));
  typedef int Ints __attribute__((vector_size(32)));
  Ints sums = (Ints)totals;
  for (int i = 0; i < 32; ++i) sums[i / 4] += ((Unsigned)a)[i] * ((Signed)b)[i];
  return (__m256i)sums;
}

#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
