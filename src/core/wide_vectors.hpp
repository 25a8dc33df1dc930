#pragma once

namespace shardwise {

#ifdef __x86_64__
template <class Work>
[[gnu::target("avx2"), gnu::flatten]] auto run_with_avx2(Work work) {
  return work();
}
#endif

/// Runs a copy of `work` that is compiled for AVX2, if the processor has that. For loops that the compiler vectorises.
template <class Work>
auto with_wide_vectors(Work work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(work);
#endif
  return work();
}

}  // namespace shardwise
