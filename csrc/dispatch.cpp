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
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&kAvx2);
#endif
  usable.push_back(&kPortable);
  return usable;
}

}  // namespace tokenleap
