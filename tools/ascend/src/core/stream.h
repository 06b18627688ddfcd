// A queue of work that runs as late as it may.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <optional>
#include <thread>

#include "core/handles.h"

namespace standin {

struct Task {
    std::string name;
    // A refusal from here is a fault in a kernel, and loses the device.
    std::function<void()> run;
    // Only a collective has this. It says whether another rank is already waiting in it, which
    // counts as a wait for this stream: on a card, a rank takes part without its host waiting.
    std::function<bool()> is_awaited;
};

class Stream {
  public:
    explicit Stream(int device);
    ~Stream();

    void push(Task task);

    // How many tasks were ever pushed.
    uint64_t end();

    // Runs the tasks before `position`. Patience runs out only while a collective is blocked,
    // because the CPU's slowness is no fault of the device.
    void wait(uint64_t position, int patience_ms);

    const int device;
    // While this has a value, tasks are recorded in it and not queued.
    std::optional<std::vector<Task>> capture;

  private:
    void work();
    void run(const Task &task);

    std::mutex lock;
    std::condition_variable work_is_due, work_is_done;
    std::deque<Task> queue;
    std::deque<uint64_t> collectives;  // The positions of those in the queue.
    uint64_t pushed = 0, released = 0, finished = 0, soonest_awaited = UINT64_MAX;
    bool in_collective = false, closing = false;
    std::thread worker;
};

extern Handles<Stream> &streams;

// The stream behind a handle, which must be of the calling thread's device.
std::shared_ptr<Stream> own_stream(const void *handle);

}  // namespace standin
