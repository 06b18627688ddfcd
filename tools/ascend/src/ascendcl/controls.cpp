// The functions that only the stand-in has, for tests in the same process.
#include "core/faults.h"
#include "core/report.h"

extern "C" {

uint64_t standinCount(const char *name) { return standin::counted(name); }

void standinSetFaults(const char *faults) { standin::set_faults(faults); }
}
