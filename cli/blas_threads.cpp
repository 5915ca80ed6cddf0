// Keeps OpenBLAS from starting its threads, which the engine never uses.
//
// When it is loaded, OpenBLAS starts one for each processor that the process may run on. Each spins for a
// while and maps 128 MiB, retrying forever under a memory cap. Its variable would have to be set before
// `main` and hidden from the user's program, so it is shown one processor instead.

#include <sched.h>

namespace {

cpu_set_t processors;
bool narrowed = false;

void narrow(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  const int current = sched_getcpu();
  if (current < 0 || sched_getaffinity(0, sizeof processors, &processors) != 0) return;
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(current, &one);
  narrowed = sched_setaffinity(0, sizeof one, &one) == 0;
}

// Runs before the constructors of all shared libraries.
[[gnu::section(".preinit_array"), gnu::used]] void (*const before_libraries)(int, char**, char**) = narrow;

// Runs after them, and before the program's own.
[[gnu::constructor(101)]] void widen() {
  if (narrowed) sched_setaffinity(0, sizeof processors, &processors);
}

}  // namespace
