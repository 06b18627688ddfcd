#include "atb/context.h"

#include "core/call.h"
#include "core/device.h"
#include "core/memory.h"
#include "core/settings.h"
#include "core/stream.h"

namespace atb {
using namespace standin;

namespace {

struct DeviceContext final : Context {
    int device = current_device();
    Address tiling_buffers = allocate(32 * 3 * MIB);
    void *stream = nullptr;

    ~DeviceContext() override { release(tiling_buffers); }

    Status SetExecuteStream(void *handle) override {
        return call(__func__, [&] { stream = own_stream(handle).get(); });
    }

    void *GetExecuteStream() const override { return stream; }
};

auto &contexts = *new Handles<DeviceContext>("context", INVALID_CONTEXT);

}  // namespace

Status CreateContext(Context **context) {
    return call(__func__, [&] {
        try {
            *context = contexts.add(std::make_shared<DeviceContext>());
        } catch (Refusal &refusal) {
            if (refusal.status == RT_OUT_OF_MEMORY) refusal.status = OUT_OF_DEVICE_MEMORY;
            throw;
        }
    });
}

Status DestroyContext(Context *context) {
    return call(__func__, [&] { contexts.take(context); });
}

void *stream_of(const Context *handle) {
    auto context = contexts.get(handle);
    REQUIRE(context->device == current_device(), INVALID_CONTEXT, "the context is of device %d",
            context->device);
    REQUIRE(context->stream, INVALID_STREAM, "the context has no stream");
    return context->stream;
}

}  // namespace atb
