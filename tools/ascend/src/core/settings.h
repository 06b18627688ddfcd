// What the environment says about the imitated machine.
#pragma once

#include <cstdint>
#include <string>

namespace standin {

enum class Chip { Ascend910B, Ascend310P, Ascend910 };

constexpr int MAX_DEVICES = 16;
constexpr int64_t MIB = 1 << 20;

struct Settings {
    Chip chip;
    std::string chip_name;
    int devices;
    uint64_t capacity;
    std::string version_name;
    int version;                // 8.2.RC1 is 802.
    uint64_t shapes_only_from;  // Bytes allocated on a device. Zero means never.
    bool has_kernels;
    std::string faults, fault_file, report;
};

const Settings &settings();

inline bool on(Chip chip) { return settings().chip == chip; }

// The 310P and the first 910 keep their matrices in NZ form, and have no bf16.
inline bool on_nz_chip() { return !on(Chip::Ascend910B); }

std::string variable(const char *name, const char *otherwise = "");

// Ends the process, because a test that goes on without its setting would prove nothing.
[[noreturn]] void bad_setting(const char *name, const std::string &value);

}  // namespace standin
