// Which device a thread uses, and which devices are lost.
#pragma once

#include <string>

namespace standin {

constexpr int NO_DEVICE = -1;

void set_thread_device(int device);
int thread_device();

// The thread's device. The call is refused if the thread has set none.
int current_device();

// Only the first loss of a device is kept.
void lose(int device, int status, const std::string &reason);
bool is_lost(int device);
void require_alive(int device);

}  // namespace standin
