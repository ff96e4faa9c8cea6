// Runs a list of kernel calls in one parallel region, so that threads wake once for all of them.
#include <omp.h>

#include <atomic>

#include "attention.h"
#include "collectives.h"
#include "experts.h"
#include "indexer.h"
#include "linear.h"
#include "masked_attention.h"
#include "paged_attention.h"
#include "pointwise.h"
#include "recurrent.h"
#include "routing.h"
#include "rowwise.h"
#include "sampling.h"

namespace specfx {

using Function = void (*)(const Task&);
using Finder = Function (*)(const Call&);

namespace {

// Null for those that are built into another library.
template <class T, Dtype Kind>
Function function_at(int64_t index) {
  if constexpr (SPECFX_BUILT_DTYPES >> Kind & 1) {
    static constexpr Function kFunctions[] = {SPECFX_FUNCTIONS};
    return kFunctions[index];
  }
  return nullptr;
}

Function function_for(const Call& call) {
  const int64_t dtype = call.operands[0].dtype;
  if (dtype == kBfloat16) return function_at<BF16, kBfloat16>(call.function);
  return dtype == kFloat16 ? function_at<F16, kFloat16>(call.function)
                           : function_at<float, kFloat32>(call.function);
}

enum Status { SPECFX_STATUSES };

struct alignas(kCacheLine) Counter {
  std::atomic<int64_t> value{0};

  void clear() {
    if (value.load(std::memory_order_relaxed)) value.store(0, std::memory_order_relaxed);
  }
};

}  // namespace
}  // namespace specfx

#define SPECFX_EXPORT extern "C" __attribute__((visibility("default")))

SPECFX_EXPORT specfx::Function specfx_find(const specfx::Call& call) {
  return specfx::function_for(call);
}

// `finders` has the `specfx_find` of each library that the calls need. It starts at the call
// `next`, and leaves there the one of a round that the ranks must repeat.
SPECFX_EXPORT int specfx_run(const specfx::Call* calls, int count, char* const* bases, int threads,
                             const specfx::Finder* finders, specfx::comm::Link* link, int* next) {
  using namespace specfx;
  std::atomic<int> status{kOk};
  const int first = *next;
  Counter taken[2][kMaxWave];  // of this wave's calls, and of the next one's
  std::vector<Desk> desks(threads);
#pragma omp parallel num_threads(threads)
  {
    static thread_local Workspace workspace;
    for (int64_t i = first, wave = 0; i < count; ++i) {
      // After a failure the threads still meet at every barrier, or they would hang.
      if (i > first && !calls[i].turn) {
#pragma omp barrier
        ++wave;
        if (omp_get_thread_num() == 0)
          for (Counter& each : taken[(wave + 1) % 2]) each.clear();
      }
      if (status.load(std::memory_order_relaxed) != kOk) continue;
      try {
        Function function = nullptr;
        for (const Finder* find = finders; !function; ++find) function = (*find)(calls[i]);
        function({calls[i], bases, omp_get_thread_num(), omp_get_num_threads(), workspace,
                  taken[wave % 2][calls[i].turn].value, link, desks.data()});
      } catch (const std::bad_alloc&) {
        status = kOutOfMemory;
      } catch (const std::out_of_range&) {
        status = kBadSlot;
      } catch (const Unmet&) {
        status = kUnmet;
        if (omp_get_thread_num() == 0) *next = i;
      } catch (const BadId&) {
        status = kBadId;
      } catch (const BadSetting& setting) {
        status = kBadSetting + setting.index;
      }
    }
  }
  return status;
}

// Reads memory as fast as the threads can, which is the limit that benchmarks compare a step with.
SPECFX_EXPORT float specfx_read(const char* const* begins, const int64_t* bytes, int64_t count,
                                int threads) {
  using namespace specfx;
  constexpr int64_t kStreams = tile_width(1), kPiece = 4 << 20;
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Bits seen{};
    for (int64_t i = 0; i < count; ++i) {
      // In pieces, as the kernels do, or the slower core would set the pace.
#pragma omp for schedule(dynamic) nowait
      for (int64_t first = 0; first < bytes[i]; first += kPiece) {
        const int64_t length = std::min(kPiece, bytes[i] - first) / kStreams;
        for (int64_t at = first; at + kCacheLine <= first + length; at += kCacheLine) {
          for (int stream = 0; stream < kStreams; ++stream) {
            const char* line = begins[i] + stream * length + at;
            __builtin_prefetch(line + kReadAhead / kStreams, 0, 2);
            for (int part = 0; part < kCacheLine; part += sizeof(Bits))
              seen ^= read<Bits>(line + part);
          }
        }
      }
    }
    total += sum((Vec)seen);
  }
  return total;
}
