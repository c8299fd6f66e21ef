/* Says which build of the kernels this processor can run, and what a build was made from. */
#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

/* `hatch_build.py` gives this a name that holds the checksum of the sources. */
EXPORT const bool STAMP = true;

/* `__builtin_cpu_supports` knows nothing in a library that Zig has linked. */
EXPORT bool has_avx2(void) {
#ifdef __x86_64__
    unsigned int a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) || !(c & bit_AVX))
        return false;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    bool system_saves_registers = (a & 6) == 6;
    return system_saves_registers && __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_AVX2;
#else
    return false;
#endif
}
