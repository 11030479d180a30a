#include "dispatch.h"

#include "isa/isa.h"

#ifdef TOKENLEAP_X86
#include <cpuid.h>
#endif

namespace tokenleap {

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef TOKENLEAP_X86
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  // The builtin also checks that the operating system saves the wide registers.
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    usable.push_back(&kAvx512);
  }
  if (avx2) usable.push_back(&kAvx2);
#endif
  usable.push_back(&kPortable);
  return usable;
}

}  // namespace tokenleap
