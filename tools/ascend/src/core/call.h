// What every exported function does around its own work.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "core/faults.h"
#include "core/status.h"

namespace standin {

// Counts the call, injects its fault, runs `work`, and turns a refusal into a status.
int call(std::string_view name, const std::function<void()> &work, int patience_ms = FOREVER);

// The same for a call that waits for the device, which also goes by the name `wait`.
int waiting_call(std::string_view name, int patience_ms, const std::function<void()> &work);

struct CurrentCall {
    std::string_view name;
    bool gives_wrong_numbers;
};

const CurrentCall &current_call();

// The reason of this thread's last refusal. Reading clears it, as in the runtime.
const char *take_recent_error();

}  // namespace standin
