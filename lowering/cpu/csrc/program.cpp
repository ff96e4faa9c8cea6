// Runs a list of kernel calls in one parallel region, so that threads wake once for all of them.
#include <omp.h>

#include <atomic>

#include "attention.h"
#include "linear.h"
#include "rowwise.h"

namespace specfx {
namespace {

using Kernel = void (*)(const Task&);

// In the order of Kernel and DTYPES in abi.py.
template <class T>
constexpr Kernel kKernels[] = {linear<T>, gated_mlp<T>,   rms_norm<T>, add_rms_norm<T>,
                               rope<T>,   write_cache<T>, attend<T>};
constexpr const Kernel* kByDtype[] = {kKernels<float>, kKernels<BF16>, kKernels<F16>};

enum Status { kOk, kOutOfMemory, kBadSlot };

}  // namespace
}  // namespace specfx

extern "C" __attribute__((visibility("default"))) int specfx_run(const specfx::Call* calls,
                                                                 int64_t count, char* const* bases,
                                                                 int threads) {
  using namespace specfx;
  std::atomic<int> status{kOk};
#pragma omp parallel num_threads(threads)
  {
    static thread_local Workspace workspace;
    for (int64_t i = 0; i < count; ++i) {
      // After a failure the threads still meet at every barrier, or they would hang.
      if (i) {
#pragma omp barrier
      }
      if (status.load(std::memory_order_relaxed) != kOk) continue;
      try {
        kByDtype[calls[i].dtype][calls[i].kernel](
            {calls[i], bases, omp_get_thread_num(), omp_get_num_threads(), workspace});
      } catch (const std::bad_alloc&) {
        status = kOutOfMemory;
      } catch (const std::out_of_range&) {
        status = kBadSlot;
      }
    }
  }
  return status;
}
