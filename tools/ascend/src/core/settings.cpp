#include "core/settings.h"

#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace standin {

std::string variable(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

void bad_setting(const char *name, const std::string &value) {
    fprintf(stderr, "stand-in: %s cannot be \"%s\". See tools/ascend/README.md.\n", name,
            value.c_str());
    _Exit(2);
}

static uint64_t quantity(const char *name, const char *otherwise) {
    std::string text = variable(name, otherwise);
    char *end;
    uint64_t number = strtoull(text.c_str(), &end, 10);
    std::string unit = end;
    int shift = unit == "" ? 0 : unit == "K" ? 10 : unit == "M" ? 20 : unit == "G" ? 30 : -1;
    if (end == text.c_str() || shift < 0) bad_setting(name, text);
    return number << shift;
}

// The runtime takes the listed devices up to the first that does not exist.
static int visible_devices() {
    uint64_t installed = quantity("ASCEND_STANDIN_DEVICES", "2");
    if (installed > MAX_DEVICES) bad_setting("ASCEND_STANDIN_DEVICES", std::to_string(installed));
    const char *listed = getenv("ASCEND_RT_VISIBLE_DEVICES");
    if (!listed) return installed;
    std::istringstream list(listed);
    uint64_t visible = 0;
    for (uint64_t id; visible < installed && list >> id && id < installed; list.ignore()) visible++;
    return visible;
}

static Settings read_settings() {
    Settings read;
    read.chip_name = variable("ASCEND_STANDIN_CHIP");
    const char *capacity;
    if (read.chip_name == "Ascend910B3") {
        read.chip = Chip::Ascend910B, capacity = "64G";
    } else if (read.chip_name == "Ascend310P3") {
        read.chip = Chip::Ascend310P, capacity = "44G";
    } else if (read.chip_name == "Ascend910ProB") {
        read.chip = Chip::Ascend910, capacity = "32G";
    } else {
        bad_setting("ASCEND_STANDIN_CHIP", read.chip_name);
    }
    read.devices = visible_devices();
    read.capacity = quantity("ASCEND_STANDIN_MEMORY", capacity);
    read.version_name = variable("ASCEND_STANDIN_VERSION", "9.1.0");
    int major, minor;
    if (sscanf(read.version_name.c_str(), "%d.%d", &major, &minor) != 2) {
        bad_setting("ASCEND_STANDIN_VERSION", read.version_name);
    }
    read.version = major * 100 + minor;
    read.shapes_only_from = quantity("ASCEND_STANDIN_SHAPES_ONLY", "0");
    read.has_kernels = variable("ASCEND_STANDIN_WITHOUT").find("libopapi.so") == std::string::npos;
    read.faults = variable("ASCEND_STANDIN_FAULTS");
    read.fault_file = variable("ASCEND_STANDIN_FAULT_FILE");
    read.report = variable("ASCEND_STANDIN_REPORT");
    return read;
}

// Like all shared state here it is never destroyed, as other threads may outlive `main`.
const Settings &settings() {
    static const Settings &once = *new Settings(read_settings());
    return once;
}

}  // namespace standin
