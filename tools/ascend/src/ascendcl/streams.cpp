// Streams and events.
#include "core/call.h"
#include "core/device.h"
#include "core/stream.h"

using namespace standin;

namespace {

// A place in a stream. One that was never recorded has already passed.
struct Event {
    std::weak_ptr<Stream> stream;
    uint64_t position = 0;

    void wait(int patience_ms) const {
        if (auto live = stream.lock()) live->wait(position, patience_ms);
    }
};

auto &events = *new Handles<Event>("event", RT_INVALID_PARAMETER);

int wait_for_stream(const char *name, void *handle, int patience_ms) {
    return waiting_call(name, patience_ms, [&] {
        auto stream = own_stream(handle);
        stream->wait(stream->end(), patience_ms);
    });
}

int wait_for_event(const char *name, void *event, int patience_ms) {
    return waiting_call(name, patience_ms, [&] {
        events.get(event)->wait(patience_ms);
        require_alive(current_device());
    });
}

}  // namespace

extern "C" {

int aclrtCreateStream(void **stream) {
    return call(__func__,
                [&] { *stream = streams.add(std::make_shared<Stream>(current_device())); });
}

int aclrtDestroyStream(void *handle) {
    return call(__func__, [&] {
        auto stream = streams.take(handle);
        if (!is_lost(stream->device)) stream->wait(stream->end(), FOREVER);
    });
}

int aclrtSynchronizeStream(void *stream) { return wait_for_stream(__func__, stream, FOREVER); }

int aclrtSynchronizeStreamWithTimeout(void *stream, int32_t milliseconds) {
    return wait_for_stream(__func__, stream, milliseconds);
}

int aclrtSynchronizeDevice() {
    return waiting_call(__func__, FOREVER, [] {
        for (auto &stream : streams.all()) {
            if (stream->device == current_device()) stream->wait(stream->end(), FOREVER);
        }
        require_alive(current_device());
    });
}

int aclrtCreateEvent(void **event) {
    return call(__func__, [&] {
        current_device();
        *event = events.add(std::make_shared<Event>());
    });
}

int aclrtDestroyEvent(void *event) {
    return call(__func__, [&] { events.take(event); });
}

int aclrtRecordEvent(void *event, void *handle) {
    return call(__func__, [&] {
        auto stream = own_stream(handle);
        require_alive(stream->device);
        *events.get(event) = {stream, stream->end()};
    });
}

int aclrtSynchronizeEvent(void *event) { return wait_for_event(__func__, event, FOREVER); }

int aclrtSynchronizeEventWithTimeout(void *event, int32_t milliseconds) {
    return wait_for_event(__func__, event, milliseconds);
}

int aclrtStreamWaitEvent(void *stream, void *event) {
    return call(__func__, [&] {
        auto wait = [recorded = *events.get(event)] { recorded.wait(FOREVER); };
        own_stream(stream)->push({"aclrtStreamWaitEvent", wait});
    });
}
}
