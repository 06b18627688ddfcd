#include "core/faults.h"

#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <mutex>
#include <sstream>
#include <thread>
#include <vector>

#include "core/device.h"
#include "core/report.h"
#include "core/settings.h"

namespace standin {
namespace {

struct Fault {
    std::string call, effect;
    int device = NO_DEVICE;
    long nth = 0, seen = 0;
    bool onwards = false;

    bool is_due(std::string_view name) {
        bool named = name.starts_with(call) && (name == call || name[call.size()] == '.');
        if (!named || (device != NO_DEVICE && device != thread_device())) return false;
        return ++seen == nth || (onwards && seen > nth);
    }
};

Fault parse_fault(const std::string &text) {
    Fault fault;
    std::istringstream words(text);
    while (words.peek() != EOF && words.peek() != ':' && words.peek() != '@') {
        fault.call += words.get();
    }
    if (words.peek() == '@') words.ignore() >> fault.device;
    words.ignore() >> fault.nth;
    if ((fault.onwards = words.peek() == '+')) words.ignore();
    bool whole = words.get() == ':' && words >> fault.effect && fault.nth > 0;
    bool known = fault.effect == "hang" || fault.effect == "crash" || fault.effect == "wrong" ||
                 atoi(fault.effect.c_str()) > 0;
    if (!whole || !known) bad_setting("a fault", text);
    return fault;
}

std::vector<Fault> parse_faults(const std::string &text) {
    std::vector<Fault> faults;
    std::istringstream list(text);
    for (std::string item; std::getline(list >> std::ws, item, ',');) {
        faults.push_back(parse_fault(item));
    }
    return faults;
}

struct Faults {
    std::mutex lock;
    std::vector<Fault> list = parse_faults(settings().faults);
    std::tuple<ino_t, time_t, long, off_t> file_seen;

    void follow_file() {
        const std::string &path = settings().fault_file;
        struct stat file;
        if (path.empty() || stat(path.c_str(), &file) != 0) return;
        std::tuple now{file.st_ino, file.st_mtim.tv_sec, file.st_mtim.tv_nsec, file.st_size};
        if (now == file_seen) return;
        file_seen = now;
        std::string text;
        std::getline(std::ifstream(path), text, '\0');
        list = parse_faults(text);
    }

    // The effect of the first fault that is due, or nothing. Every fault counts the call.
    std::string due(std::string_view call) {
        std::lock_guard held(lock);
        follow_file();
        std::string effect;
        for (Fault &fault : list) {
            if (fault.is_due(call) && effect.empty()) effect = fault.effect;
        }
        return effect;
    }
};

Faults &faults() {
    static Faults &once = *new Faults;
    return once;
}

}  // namespace

void set_faults(const std::string &text) {
    std::lock_guard held(faults().lock);
    faults().list = parse_faults(text);
}

bool inject_fault(std::string_view call, int patience_ms) {
    std::string effect = faults().due(call);
    if (effect.empty() || effect == "wrong") return !effect.empty();
    publish_counts();
    if (effect == "crash") {
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
    int status = atoi(effect.c_str());
    if (effect == "hang") {
        while (patience_ms == FOREVER) pause();
        std::this_thread::sleep_for(std::chrono::milliseconds(patience_ms));
        status = RT_WAIT_TIMED_OUT;
    }
    const char *reason = "the fault was injected";
    if (status / 1000 == 507 && thread_device() != NO_DEVICE) lose(thread_device(), status, reason);
    throw Refusal{status, reason, false};
}

}  // namespace standin
