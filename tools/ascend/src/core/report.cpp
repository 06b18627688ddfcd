#include "core/report.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <mutex>
#include <set>

#include "core/settings.h"

namespace standin {
namespace {

struct Records {
    std::mutex lock;
    std::map<std::string, uint64_t, std::less<>> counts{
        {"launches", 0},      {"copies", 0},        {"bytes_to_device", 0},
        {"bytes_to_host", 0}, {"waits", 0},         {"memory", 0},
        {"peak_memory", 0},   {"most_segments", 0}, {"refusals", 0}};
    std::set<std::string> calls;

    uint64_t &operator[](std::string_view name) {
        auto found = counts.find(name);
        return found != counts.end() ? found->second : counts[std::string(name)];
    }
};

Records &records = *new Records;

std::string report_file(const char *kind, const char *extension) {
    return format("%s/%s-%d.%s", settings().report.c_str(), kind, getpid(), extension);
}

// A test may remove its folder while the process is still ending, so a failure is ignored.
void write_line(const std::string &path, const char *mode, const std::string &line) {
    mkdir(settings().report.c_str(), 0777);
    if (FILE *file = fopen(path.c_str(), mode)) {
        fprintf(file, "%s\n", line.c_str());
        fclose(file);
    }
}

}  // namespace

void count(std::string_view name, uint64_t more) {
    std::lock_guard held(records.lock);
    records[name] += more;
}

void set_count(std::string_view name, uint64_t value) {
    std::lock_guard held(records.lock);
    records[name] = value;
}

void raise_count(std::string_view name, uint64_t at_least) {
    std::lock_guard held(records.lock);
    records[name] = std::max(records[name], at_least);
}

uint64_t counted(std::string_view name) {
    std::lock_guard held(records.lock);
    auto found = records.counts.find(name);
    return found == records.counts.end() ? 0 : found->second;
}

[[gnu::destructor]] void publish_counts() {
    if (settings().report.empty()) return;
    std::lock_guard held(records.lock);
    std::string json;
    for (auto &[name, value] : records.counts) {
        json += format("%c\"%s\":%lu", json.empty() ? '{' : ',', name.c_str(), value);
    }
    std::string draft = report_file(".counts", "draft");
    write_line(draft, "w", json + "}");
    rename(draft.c_str(), report_file("counts", "json").c_str());
}

void report(std::string_view call, const Refusal &refusal) {
    std::string line = format("stand-in: %s gives %d: %s", std::string(call).c_str(),
                              refusal.status, refusal.reason.c_str());
    fprintf(stderr, "%s\n", line.c_str());
    if (refusal.callers_fault) {
        count("refusals");
        if (!settings().report.empty()) write_line(report_file("refusals", "txt"), "a", line);
    }
    publish_counts();
}

void log_call(const std::string &identity, const std::string &line) {
    std::lock_guard held(records.lock);
    if (records.calls.insert(identity).second) write_line(report_file("calls", "jsonl"), "a", line);
}

}  // namespace standin
