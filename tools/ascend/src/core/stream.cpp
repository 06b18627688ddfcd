#include "core/stream.h"

#include "core/device.h"
#include "core/faults.h"
#include "core/report.h"

namespace standin {

Handles<Stream> &streams = *new Handles<Stream>("stream", RT_INVALID_PARAMETER);

std::shared_ptr<Stream> own_stream(const void *handle) {
    auto stream = streams.get(handle);
    REQUIRE(stream->device == current_device(), RT_FOREIGN_STREAM,
            "the stream is of device %d, and the thread is on device %d", stream->device,
            current_device());
    return stream;
}

Stream::Stream(int device) : device(device), worker([this] { work(); }) {}

Stream::~Stream() {
    {
        std::lock_guard held(lock);
        closing = true;
    }
    work_is_due.notify_one();
    worker.join();
}

void Stream::push(Task task) {
    require_alive(device);
    std::lock_guard held(lock);
    if (capture) return capture->push_back(std::move(task));
    if (task.is_awaited) {
        collectives.push_back(pushed);
        if (collectives.size() == 1) work_is_due.notify_one();
    }
    queue.push_back(std::move(task));
    pushed++;
}

uint64_t Stream::end() {
    std::lock_guard held(lock);
    return pushed;
}

void Stream::wait(uint64_t position, int patience_ms) {
    std::unique_lock held(lock);
    REQUIRE(!capture, RT_STREAM_CAPTURED, "the stream is being captured");
    released = std::max(released, position);
    work_is_due.notify_one();
    auto is_done = [&] {
        if (finished < position) soonest_awaited = std::min(soonest_awaited, position);
        return finished >= position;
    };
    while (patience_ms != FOREVER && !is_done()) {
        uint64_t before = finished;
        work_is_done.wait_for(held, std::chrono::milliseconds(patience_ms), is_done);
        if (finished == before && in_collective) {
            lose(device, RT_WAIT_TIMED_OUT, "a rank did not come to a collective in time");
        }
    }
    work_is_done.wait(held, is_done);
    require_alive(device);
}

void Stream::work() {
    set_thread_device(device);
    std::unique_lock held(lock);
    while (!closing) {
        if (finished < released) {
            Task task = std::move(queue.front());
            queue.pop_front();
            if ((in_collective = bool(task.is_awaited))) collectives.pop_front();
            held.unlock();
            run(task);
            held.lock();
            in_collective = false;
            if (++finished >= soonest_awaited) {
                soonest_awaited = UINT64_MAX;
                work_is_done.notify_all();
            }
        } else if (collectives.empty()) {
            work_is_due.wait(held);
        } else if (queue[collectives.front() - finished].is_awaited()) {
            released = collectives.front() + 1;
        } else {
            work_is_due.wait_for(held, std::chrono::microseconds(200));
        }
    }
}

void Stream::run(const Task &task) {
    if (is_lost(device)) return;
    try {
        task.run();
    } catch (Refusal &refusal) {
        if (refusal.callers_fault) refusal.status = RT_KERNEL_FAULT;
        report(task.name, refusal);
        lose(device, refusal.status, task.name + ": " + refusal.reason);
    }
}

}  // namespace standin
