// Device memory. Every access is to the calling thread's device, and within one allocation.
#pragma once

#include <cstdint>

#include "core/pages.h"

namespace standin {

using Address = uint64_t;

inline Address address_of(const void *pointer) { return reinterpret_cast<Address>(pointer); }

bool is_device_address(Address address);

Address allocate(uint64_t bytes);
void release(Address address);
uint64_t free_bytes();

// Whether the process has allocated enough that it no longer computes. It never goes back.
bool only_shapes_matter();

void check_range(Address address, uint64_t bytes);

// Where the host keeps these bytes. It is good until the range is next filled or released.
uint8_t *access(Address address, uint64_t bytes);

void fill(Address address, uint64_t bytes, uint16_t pattern);
void copy_to_device(Address to, const void *from, uint64_t bytes);
void copy_to_host(void *to, Address from, uint64_t bytes);
void copy_within_device(Address to, Address from, uint64_t bytes);

}  // namespace standin
