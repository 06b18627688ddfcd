// The faults that a test asks for.
#pragma once

#include <string>
#include <string_view>

namespace standin {

constexpr int FOREVER = -1;

void set_faults(const std::string &faults);

// Carries out any fault that is due at this call: it throws, hangs for `patience_ms` or crashes.
// The result says whether the call should go on to give wrong numbers.
bool inject_fault(std::string_view call, int patience_ms);

}  // namespace standin
