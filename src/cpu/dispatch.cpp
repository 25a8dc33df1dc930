#include <algorithm>
#include <array>
#include <string_view>

#include "core/errors.hpp"
#include "core/host.hpp"
#include "cpu/kernels.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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
namespace avx512_vnni {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
}
namespace amx {
extern const Kernels kKernels;
}

#ifdef __x86_64__
namespace {

/// Linux gives a process the tile registers only on request.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  constexpr unsigned kTilesAndBfloat16 = 1U << 24 | 1U << 22;
  std::array<unsigned, 4> id{};
  return __get_cpuid_count(7, 0, id.data(), &id[1], &id[2], &id[3]) != 0 &&
         (id[3] & kTilesAndBfloat16) == kTilesAndBfloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> sets{&portable::kKernels};
#ifdef __x86_64__
  std::array<unsigned, 4> id{};
  const bool f16c = __get_cpuid(1, id.data(), &id[1], &id[2], &id[3]) != 0 && (id[2] & bit_F16C) != 0;
  // These built-ins also check that the operating system saves the wider registers.
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(&avx2::kKernels);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq")) {
    return sets;
  }
  sets.push_back(&avx512::kKernels);
  if (!__builtin_cpu_supports("avx512vnni")) return sets;
  sets.push_back(&avx512_vnni::kKernels);
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  sets.push_back(&avx512_bf16::kKernels);
  if (may_use_amx()) sets.push_back(&amx::kKernels);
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
  constexpr std::array<std::string_view, 6> kNames{"portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx"};
  const size_t level = std::ranges::find(kNames, *cap) - kNames.begin();
  if (level == kNames.size()) {
    fail(ErrorKind::Config, "SHARDWISE_CPU_KERNELS=", *cap,
         " is unknown; use portable, avx2, avx512, avx512_vnni, avx512_bf16 or amx");
  }
  return *sets[std::min(level, sets.size() - 1)];
}

}  // namespace shardwise::cpu
