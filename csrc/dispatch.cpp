#include "dispatch.h"

#include "isa/isa.h"

#if defined(TOKENLEAP_X86)
#include <cpuid.h>
#elif defined(TOKENLEAP_ARM) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(TOKENLEAP_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace tokenleap {

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(TOKENLEAP_X86)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  // The builtin also checks that the operating system saves the wide registers.
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) usable.push_back(&kAvx512);
  if (avx512) usable.push_back(&kAvx512Bw);
#ifdef TOKENLEAP_AVX_VNNI
  if (avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI)) usable.push_back(&kAvxVnni);
#endif
  if (avx2) usable.push_back(&kAvx2);
#elif defined(TOKENLEAP_ARM) && defined(__linux__)
#ifdef TOKENLEAP_I8MM
  if (getauxval(AT_HWCAP2) & 1 << 13) usable.push_back(&kI8mm);  // Older headers lack HWCAP2_I8MM, which is this bit.
#endif
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&kNeon);
#elif defined(TOKENLEAP_ARM) && defined(__APPLE__)
#ifdef TOKENLEAP_I8MM
  int i8mm = 0;
  size_t size = sizeof i8mm;
  if (!sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0) && i8mm) usable.push_back(&kI8mm);
#endif
  usable.push_back(&kNeon);  // Every Arm Mac has the dot product.
#endif
  usable.push_back(&kPortable);
  return usable;
}

bool slow_broadcasts() {
#if defined(TOKENLEAP_X86)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace tokenleap
