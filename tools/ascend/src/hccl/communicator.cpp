#include "hccl/communicator.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "core/device.h"
#include "core/status.h"

namespace standin {

Communicator::Communicator(const std::string &name, int ranks, int rank)
    : ranks(ranks), rank(rank), device(current_device()), name(name) {
    REQUIRE(rank >= 0 && rank < ranks && ranks <= 64, HCCL_INVALID_PARAMETER,
            "there is no rank %d among %d", rank, ranks);
    try {
        buffer = allocate(2 * MIB * std::max(1, atoi(variable("HCCL_BUFFSIZE", "200").c_str())));
    } catch (Refusal &refusal) {
        refusal.status = HCCL_OUT_OF_MEMORY;
        throw;
    }
    int file = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
    void *mapped = MAP_FAILED;
    if (ftruncate(file, ranks * sizeof(Seat)) == 0) {
        mapped = mmap(nullptr, ranks * sizeof(Seat), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    close(file);
    REQUIRE(mapped != MAP_FAILED, HCCL_SYSTEM_CALL, "%s cannot be shared", name.c_str());
    seats = static_cast<Seat *>(mapped);
    REQUIRE(seats[rank].process.exchange(getpid()) == 0, HCCL_INVALID_PARAMETER,
            "rank %d has joined twice", rank);
}

Communicator::~Communicator() {
    munmap(seats, ranks * sizeof(Seat));
    release(buffer);
}

void Communicator::wait_for_all_to_join() {
    using Clock = std::chrono::steady_clock;
    std::chrono::seconds patience(atoi(variable("HCCL_CONNECT_TIMEOUT", "120").c_str()));
    auto all_joined = [&] {
        return std::all_of(seats, seats + ranks, [](Seat &seat) { return seat.process != 0; });
    };
    for (auto start = Clock::now(); !all_joined() && Clock::now() - start < patience;) usleep(1000);
    shm_unlink(name.c_str());
    if (!all_joined()) throw Refusal{HCCL_TIMED_OUT, "not every rank joined in time", false};
}

std::vector<const uint8_t *> Communicator::exchange(Signature signature, Address from,
                                                    int64_t bytes) {
    uint64_t turn = seats[rank].exchanges;
    seats[rank].offers[turn % 2].signature = signature;
    if (bytes > 0) copy_to_host(seats[rank].offers[turn % 2].piece, from, bytes);
    seats[rank].exchanges++;
    std::vector<const uint8_t *> pieces;
    for (int other = 0; other < ranks; other++) {
        for (int tries = 0; seats[other].exchanges <= turn; tries++) {
            require_alive(device);
            usleep(tries < 200 ? 20 : 1000);
        }
        auto &offer = seats[other].offers[turn % 2];
        REQUIRE(offer.signature == signature, HCCL_INVALID_PARAMETER,
                "rank %d is in another collective, of %lu elements against %lu here", other,
                offer.signature.count, signature.count);
        pieces.push_back(offer.piece);
    }
    return pieces;
}

bool Communicator::is_awaited() const {
    auto is_ahead = [&](Seat &seat) { return seat.exchanges > seats[rank].exchanges; };
    return std::any_of(seats, seats + ranks, is_ahead);
}

bool Communicator::has_dead_rank() const {
    return std::any_of(seats, seats + ranks, [](Seat &seat) { return kill(seat.process, 0) != 0; });
}

}  // namespace standin
