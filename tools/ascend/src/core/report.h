// The counts and logs that a test reads.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/status.h"

namespace standin {

void count(std::string_view name, uint64_t more = 1);
void set_count(std::string_view name, uint64_t value);
void raise_count(std::string_view name, uint64_t at_least);
uint64_t counted(std::string_view name);
void publish_counts();

// Prints the refusal, and logs it if it is the caller's fault.
void report(std::string_view call, const Refusal &refusal);

// Logs `line` unless a call with the same `identity` was logged before.
void log_call(const std::string &identity, const std::string &line);

}  // namespace standin
