// Capturing a stream's tasks, to run them again.
#include <utility>

#include "core/call.h"
#include "core/settings.h"
#include "core/stream.h"

using namespace standin;

static auto &models = *new Handles<std::vector<Task>>("captured model", RT_INVALID_PARAMETER);

extern "C" {

int aclmdlRICaptureBegin(void *handle, int mode) {
    return call(__func__, [&] {
        REQUIRE(!on(Chip::Ascend910), RT_NOT_SUPPORTED, "the first 910 cannot capture");
        REQUIRE(mode >= 0 && mode <= 2, RT_INVALID_PARAMETER, "there is no mode %d", mode);
        auto stream = own_stream(handle);
        REQUIRE(!stream->capture, RT_STREAM_CAPTURED, "the stream is already being captured");
        stream->capture.emplace();
    });
}

int aclmdlRICaptureEnd(void *handle, void **model) {
    return call(__func__, [&] {
        auto tasks = std::exchange(own_stream(handle)->capture, std::nullopt);
        REQUIRE(tasks, RT_INVALID_PARAMETER, "the stream is not being captured");
        *model = models.add(std::make_shared<std::vector<Task>>(std::move(*tasks)));
    });
}

int aclmdlRIExecuteAsync(void *model, void *handle) {
    return call(__func__, [&] {
        auto stream = own_stream(handle);
        auto tasks = models.get(model);
        for (const Task &task : *tasks) stream->push(task);
    });
}

int aclmdlRIDestroy(void *model) {
    return call(__func__, [&] { models.take(model); });
}
}
