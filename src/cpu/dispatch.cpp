#include <algorithm>
#include <array>
#include <string_view>

#include "core/errors.hpp"
#include "core/host.hpp"
#include "cpu/kernels.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace shardwise::cpu {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> sets{&portable::kKernels};
#ifdef __x86_64__
  std::array<unsigned, 4> id{};
  const bool f16c = __get_cpuid(1, id.data(), &id[1], &id[2], &id[3]) != 0 && (id[2] & bit_F16C) != 0;
  // These built-ins also check that the operating system saves the wider registers.
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    sets.push_back(&avx512::kKernels);
  }
#endif
  return sets;
}

int rows_worth_widening([[maybe_unused]] const Kernels& kernels) {
#ifdef __x86_64__
  // Zen converts on other pipes than it multiplies on, so a copy only adds work.
  if (&kernels == &avx2::kKernels && __builtin_cpu_is("amd")) return kTaskRows + 1;
#endif
  return 24;
}

const Kernels& choose_kernels() {
  const std::vector<const Kernels*> sets = supported_kernels();
  const auto cap = environment("SHARDWISE_CPU_KERNELS");
  if (!cap) return *sets.back();
  constexpr std::array<std::string_view, 3> kNames{"portable", "avx2", "avx512"};
  const size_t level = std::ranges::find(kNames, *cap) - kNames.begin();
  if (level == kNames.size()) {
    fail(ErrorKind::Config, "SHARDWISE_CPU_KERNELS=", *cap, " is unknown; use portable, avx2 or avx512");
  }
  return *sets[std::min(level, sets.size() - 1)];
}

}  // namespace shardwise::cpu
