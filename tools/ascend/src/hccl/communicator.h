// Ranks that meet in shared memory, whether they are threads or processes.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "core/memory.h"
#include "core/settings.h"

namespace standin {

enum : int {
    HCCL_INVALID_PARAMETER = 1,
    HCCL_NULL_POINTER = 2,
    HCCL_OUT_OF_MEMORY = 3,
    HCCL_NOT_SUPPORTED = 5,
    HCCL_TIMED_OUT = 9,
    HCCL_SYSTEM_CALL = 8,
    HCCL_REMOTE = 21,
};

class Communicator {
  public:
    static constexpr int64_t PIECE = MIB / 4;

    // What all ranks must agree on in one collective.
    struct Signature {
        int32_t kind, type;
        uint64_t count;
        bool operator==(const Signature &) const = default;
    };

    // Takes this rank's place in the meeting called `name`, on the thread's device.
    Communicator(const std::string &name, int ranks, int rank);
    ~Communicator();

    void wait_for_all_to_join();

    // Offers up to `PIECE` bytes, and blocks until every rank has. The result has each rank's
    // piece, and is good until the next exchange.
    std::vector<const uint8_t *> exchange(Signature signature, Address from, int64_t bytes);

    // Whether another rank has begun an exchange that this one has not.
    bool is_awaited() const;

    bool has_dead_rank() const;

    const int ranks, rank, device;

  private:
    // Exchanges use the two offers by turns, so that nobody overwrites one that is being read.
    struct Seat {
        std::atomic<int32_t> process;
        std::atomic<uint64_t> exchanges;
        struct {
            Signature signature;
            alignas(64) uint8_t piece[PIECE];
        } offers[2];
    };

    std::string name;
    Seat *seats;
    Address buffer;
};

}  // namespace standin
