// How a call is refused, and the runtime's and aclnn's statuses.
#pragma once

#include <string>

namespace standin {

enum : int {
    ACL_INVALID_PARAMETER = 100000,
    ACL_NOT_INITIALIZED = 100001,
    ACL_ALREADY_INITIALIZED = 100002,
    RT_INVALID_PARAMETER = 107000,
    RT_NO_SUCH_DEVICE = 107001,
    RT_NO_DEVICE_SET = 107002,
    RT_FOREIGN_STREAM = 107003,
    RT_STREAM_CAPTURED = 107027,
    ACLNN_NULL_ARGUMENT = 161001,
    ACLNN_INVALID_ARGUMENT = 161002,
    RT_NOT_SUPPORTED = 207000,
    RT_OUT_OF_MEMORY = 207001,
    RT_KERNEL_FAULT = 507015,
    RT_WAIT_TIMED_OUT = 507046,
};

// Thrown wherever a call cannot go on. The exported function returns its status.
struct Refusal {
    int status;
    std::string reason;
    // False where the caller did nothing wrong, as with an injected fault or a full device.
    bool callers_fault = true;
};

[[gnu::format(printf, 1, 2)]] std::string format(const char *pattern, ...);
[[noreturn, gnu::format(printf, 2, 3)]] void refuse(int status, const char *pattern, ...);

// A macro, so that the reason is put into words only when the condition fails.
#define REQUIRE(condition, status, ...) \
    ((condition) ? void() : ::standin::refuse(status, __VA_ARGS__))

}  // namespace standin
