// HCCL's exported functions.
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <random>
#include <set>

#include "core/call.h"
#include "core/device.h"
#include "core/launch.h"
#include "core/report.h"
#include "core/stream.h"
#include "hccl/communicator.h"

using namespace standin;

namespace {

constexpr size_t ROOT_INFO_BYTES = 4108;
constexpr char NAME_PREFIX[] = "/ascend-standin-";

enum Kind { ALL_REDUCE, ALL_GATHER };

auto &communicators = *new Handles<Communicator>("communicator", HCCL_NULL_POINTER);

std::string new_name() { return format("%s%d-%x", NAME_PREFIX, getpid(), std::random_device()()); }

void *join(const std::string &name, int ranks, int rank) {
    auto communicator = std::make_shared<Communicator>(name, ranks, rank);
    communicator->wait_for_all_to_join();
    return communicators.add(communicator);
}

// HCCL numbers its types differently from the runtime.
Type type_of(int type) {
    if (type == 11 && !on_nz_chip()) return BF16;
    switch (type) {
        case 0: return I8;
        case 2: return I32;
        case 3: return F16;
        case 4: return F32;
        default: refuse(HCCL_NOT_SUPPORTED, "type %d is not available on this chip", type);
    }
}

// Adds from the last rank to the first, and rounds after each addition.
void sum(const std::vector<const uint8_t *> &pieces, const Tensor &to) {
    int64_t count = to.elements();
    uint8_t *total = to.data();
    memcpy(total, pieces.back(), to.bytes());
    for (int rank = pieces.size() - 2; rank >= 0; rank--) {
        if (to.type == I32) {
            auto *more = reinterpret_cast<const uint32_t *>(pieces[rank]);
            for (int64_t i = 0; i < count; i++) reinterpret_cast<uint32_t *>(total)[i] += more[i];
            continue;
        }
        Floats values = to.floats(), more(count);
        widen(to.type, pieces[rank], count, more.data());
        for (int64_t i = 0; i < count; i++) values[i] += more[i];
        to.store(values);
    }
}

void run_collective(Communicator &communicator, Kind kind, const Tensor &from, const Tensor &to) {
    check_range(from.address, from.bytes());
    check_range(to.address, to.bytes());
    Communicator::Signature signature{kind, from.type, uint64_t(from.elements())};
    if (only_shapes_matter()) {
        communicator.exchange(signature, from.address, 0);
        return fill(to.address, to.bytes(), 0);
    }
    for (int64_t done = 0; done < from.bytes(); done += Communicator::PIECE) {
        int64_t bytes = std::min(Communicator::PIECE, from.bytes() - done);
        auto pieces = communicator.exchange(signature, from.address + done, bytes);
        if (kind == ALL_REDUCE) {
            sum(pieces, {to.type, ND, {bytes / size_of(to.type)}, to.address + done});
            continue;
        }
        for (size_t rank = 0; rank < pieces.size(); rank++) {
            copy_to_device(to.address + rank * from.bytes() + done, pieces[rank], bytes);
        }
    }
}

void queue_collective(Kind kind, void *from, void *to, int64_t elements, int type, void *handle,
                      void *stream) {
    auto communicator = communicators.get(handle);
    REQUIRE(from && to, HCCL_NULL_POINTER, "a buffer is null");
    REQUIRE(communicator->device == current_device(), HCCL_INVALID_PARAMETER,
            "the communicator is of device %d", communicator->device);
    int64_t parts = kind == ALL_GATHER ? communicator->ranks : 1;
    Tensor source{type_of(type), ND, {elements}, address_of(from)};
    Tensor result{source.type, ND, {parts, elements}, address_of(to)};
    if (elements == 0) return;
    auto run = [=, weak = std::weak_ptr(communicator), wrong = current_call().gives_wrong_numbers] {
        auto live = weak.lock();
        REQUIRE(live, HCCL_NULL_POINTER, "its communicator was destroyed before it ran");
        run_collective(*live, kind, source, result);
        if (wrong) spoil(result);
    };
    auto is_awaited = [weak = std::weak_ptr(communicator)] {
        auto live = weak.lock();
        return !live || live->is_awaited();
    };
    own_stream(stream)->push({std::string(current_call().name), run, is_awaited});
    count("launches");
}

}  // namespace

extern "C" {

int HcclCommInitAll(uint32_t ranks, int32_t *devices, void **handles) {
    return call(__func__, [&] {
        std::set<int32_t> distinct(devices, devices + ranks);
        REQUIRE(ranks > 0 && distinct.size() == ranks && *distinct.begin() >= 0 &&
                    *distinct.rbegin() < settings().devices,
                HCCL_INVALID_PARAMETER, "each rank needs a device of its own");
        struct KeepDevice {
            int device = thread_device();
            ~KeepDevice() { set_thread_device(device); }
        } kept;
        std::string name = new_name();
        std::vector<std::shared_ptr<Communicator>> made;
        for (uint32_t rank = 0; rank < ranks; rank++) {
            set_thread_device(devices[rank]);
            made.push_back(std::make_shared<Communicator>(name, ranks, rank));
        }
        made[0]->wait_for_all_to_join();
        for (uint32_t rank = 0; rank < ranks; rank++) handles[rank] = communicators.add(made[rank]);
    });
}

int HcclGetRootInfo(void *info) {
    return call(__func__, [&] {
        current_device();
        memset(info, 0, ROOT_INFO_BYTES);
        strcpy(static_cast<char *>(info), new_name().c_str());
        // A caller that passes on only a part of it loses this mark.
        static_cast<char *>(info)[ROOT_INFO_BYTES - 1] = 1;
    });
}

int HcclCommInitRootInfo(uint32_t ranks, const void *info, uint32_t rank, void **handle) {
    return call(__func__, [&] {
        auto *name = static_cast<const char *>(info);
        REQUIRE(!strncmp(name, NAME_PREFIX, strlen(NAME_PREFIX)) && name[ROOT_INFO_BYTES - 1] == 1,
                HCCL_INVALID_PARAMETER, "the root info is not from HcclGetRootInfo");
        *handle = join(name, ranks, rank);
    });
}

// Of the rank table, only the number of ranks is read.
int HcclCommInitClusterInfo(const char *path, uint32_t rank, void **handle) {
    return call(__func__, [&] {
        struct stat file;
        REQUIRE(stat(path, &file) == 0, HCCL_INVALID_PARAMETER, "%s cannot be read", path);
        std::string table;
        std::getline(std::ifstream(path), table, '\0');
        int ranks = 0;
        for (size_t at = 0; (at = table.find("\"rank_id\"", at)) != table.npos; at++) ranks++;
        *handle =
            join(format("%s%lx-%lx", NAME_PREFIX, file.st_ino, file.st_mtim.tv_nsec), ranks, rank);
    });
}

int HcclAllReduce(void *from, void *to, uint64_t count, int type, int op, void *communicator,
                  void *stream) {
    return call(__func__, [&] {
        REQUIRE(op == 0, HCCL_NOT_SUPPORTED, "the stand-in only sums");
        queue_collective(ALL_REDUCE, from, to, count, type, communicator, stream);
    });
}

int HcclAllGather(void *from, void *to, uint64_t count, int type, void *communicator,
                  void *stream) {
    return call(__func__,
                [&] { queue_collective(ALL_GATHER, from, to, count, type, communicator, stream); });
}

int HcclGetCommAsyncError(void *handle, int *error) {
    return call(__func__,
                [&] { *error = communicators.get(handle)->has_dead_rank() ? HCCL_REMOTE : 0; });
}

const char *HcclGetErrorString(int status) {
    switch (status) {
        case 0: return "no error";
        case HCCL_INVALID_PARAMETER: return "a parameter is wrong";
        case HCCL_NULL_POINTER: return "a pointer is null";
        case HCCL_OUT_OF_MEMORY: return "memory ran out";
        case HCCL_NOT_SUPPORTED: return "that is not supported";
        case HCCL_TIMED_OUT: return "the time ran out";
        case HCCL_REMOTE: return "another rank has failed";
        default: return "an unknown error";
    }
}

int HcclCommDestroy(void *handle) {
    return call(__func__, [&] { communicators.take(handle); });
}
}
