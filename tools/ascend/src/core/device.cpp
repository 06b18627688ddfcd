#include "core/device.h"

#include <atomic>

#include "core/settings.h"
#include "core/status.h"

namespace standin {

static thread_local int device_of_thread = NO_DEVICE;
static std::atomic<const Refusal *> losses[MAX_DEVICES];

void set_thread_device(int device) { device_of_thread = device; }

int thread_device() { return device_of_thread; }

int current_device() {
    REQUIRE(device_of_thread != NO_DEVICE, RT_NO_DEVICE_SET,
            "this thread has not called aclrtSetDevice");
    return device_of_thread;
}

void lose(int device, int status, const std::string &reason) {
    const Refusal *none = nullptr;
    auto *loss = new Refusal{status, "the device is lost: " + reason, false};
    if (!losses[device].compare_exchange_strong(none, loss)) delete loss;
}

bool is_lost(int device) { return losses[device] != nullptr; }

void require_alive(int device) {
    if (const Refusal *loss = losses[device]) throw *loss;
}

}  // namespace standin
