#include "core/call.h"

#include "core/report.h"

namespace standin {

static thread_local CurrentCall call_of_thread;
static thread_local std::string recent_error, taken_error;

int call(std::string_view name, const std::function<void()> &work, int patience_ms) {
    // `Execute.Linear.int8` also counts as `Execute.Linear` and as `Execute`.
    for (size_t end = 0; end != name.npos;) {
        end = name.find('.', end + 1);
        count(name.substr(0, end));
    }
    try {
        call_of_thread = {name, inject_fault(name, patience_ms)};
        work();
        return 0;
    } catch (const Refusal &refusal) {
        recent_error = std::string(name) + ": " + refusal.reason;
        report(name, refusal);
        return refusal.status;
    }
}

int waiting_call(std::string_view name, int patience_ms, const std::function<void()> &work) {
    count("wait");
    count("waits");
    auto wait = [&] {
        inject_fault("wait", patience_ms);
        work();
        publish_counts();
    };
    return call(name, wait, patience_ms);
}

const CurrentCall &current_call() { return call_of_thread; }

const char *take_recent_error() {
    taken_error = std::move(recent_error);
    recent_error.clear();
    return taken_error.empty() ? nullptr : taken_error.c_str();
}

}  // namespace standin
