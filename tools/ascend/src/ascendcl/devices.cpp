// Starting the runtime, choosing a device, and asking what it is.
#include <atomic>
#include <cstdio>
#include <cstring>

#include "core/call.h"
#include "core/device.h"
#include "core/settings.h"

using namespace standin;

static std::atomic<bool> initialized;

static void require_device(int32_t device) {
    REQUIRE(initialized, ACL_NOT_INITIALIZED, "aclInit has not been called");
    if (device < 0 || device >= settings().devices) {
        std::string reason = format("there is no device %d among %d", device, settings().devices);
        throw Refusal{RT_NO_SUCH_DEVICE, reason, false};
    }
}

extern "C" {

int aclInit(const char *) {
    bool again = false;
    int status = call(__func__, [&] { again = initialized.exchange(true); });
    return again ? ACL_ALREADY_INITIALIZED : status;
}

int aclFinalize() {
    return call(__func__, [] {
        REQUIRE(initialized.exchange(false), ACL_NOT_INITIALIZED, "aclInit has not been called");
    });
}

const char *aclrtGetSocName() {
    return call(__func__, [] {}) ? nullptr : settings().chip_name.c_str();
}

const char *aclGetRecentErrMsg() { return take_recent_error(); }

int aclrtGetDeviceCount(uint32_t *count) {
    return call(__func__, [&] { *count = settings().devices; });
}

int aclrtSetDevice(int32_t device) {
    return call(__func__, [&] {
        require_device(device);
        set_thread_device(device);
    });
}

int aclrtResetDevice(int32_t device) {
    return call(__func__, [&] {
        require_device(device);
        if (thread_device() == device) set_thread_device(NO_DEVICE);
    });
}

int aclsysGetCANNVersion(int package, void *version) {
    return call(__func__, [&] {
        constexpr int KERNELS = 6, DRIVER = 7, BYTES = 512;
        REQUIRE(package >= 0 && package <= DRIVER, ACL_INVALID_PARAMETER, "there is no package %d",
                package);
        if (package == KERNELS && !settings().has_kernels) {
            throw Refusal{100003, "the kernels package is not installed", false};
        }
        memset(version, 0, BYTES);
        snprintf(static_cast<char *>(version), 128, "%s", settings().version_name.c_str());
    });
}
}
